gpt2_dep = declare_dependency(dependencies: [examples_dep, dependency('libpcre2-8')])
spillway_gpt2 = executable(
  'spillway-gpt2',
  ['main.cpp', 'train.cpp'],
  dependencies: gpt2_dep,
  install: true,
)
