benchmark(
  'planning',
  executable(
    'bench-planning',
    'planning_bench.cpp',
    include_directories: '../..',
    dependencies: spillway_dep,
    build_by_default: false,
  ),
  timeout: 300,
)
