gpt2_dep = declare_dependency(dependencies: [examples_dep, dependency('libpcre2-8')])
spillway_gpt2 = executable(
  'spillway-gpt2',
  ['main.cpp', 'train.cpp'],
  cpp_args: mpi_dep.found() ? ['-DSPILLWAY_GPT2_WITH_MPI'] : [],
  dependencies: [gpt2_dep, mpi_dep],
  install: true,
)
