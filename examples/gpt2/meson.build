# Unoptimized, Eigen is a hundred times slower, so even a debug build optimizes the kernels.
gpt2_kernels = static_library(
  'gpt2-kernels',
  'kernels.cpp',
  dependencies: examples_dep,
  build_by_default: false,
  override_options: get_option('optimization') in ['0', 'g'] ? ['optimization=1'] : [],
)
gpt2_dep = declare_dependency(
  compile_args: mpi_dep.found() ? ['-DSPILLWAY_GPT2_WITH_MPI'] : [],
  link_with: gpt2_kernels,
  dependencies: [examples_dep, dependency('libpcre2-8'), dependency('icu-uc')],
)
example_sources += files('main.cpp', 'train.cpp')
gpt2_main = static_library('gpt2-main', 'main.cpp', dependencies: gpt2_dep, build_by_default: false)

executable(
  'spillway-gpt2',
  'train.cpp',
  link_whole: gpt2_main,
  dependencies: [gpt2_dep, mpi_dep],
  kwargs: tool,
)
executable(
  'demo',
  'without_train.cpp',
  link_whole: gpt2_main,
  dependencies: gpt2_dep,
  build_by_default: false,
)
