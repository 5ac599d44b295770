test(
  'trainer',
  executable('test-trainer', 'trainer_test.cpp', dependencies: [test_dep, gpt2_dep]),
  timeout: 300,
)
test(
  'train-program',
  find_program('python3'),
  args: ['-B', files('program_test.py'), spillway_gpt2, meson.current_source_dir() / '../../data'],
  timeout: 600,
)
if mpi_dep.found()
  test(
    'programs-on-ranks',
    find_program('python3'),
    args: [
      '-B',
      files('ranks_test.py'),
      spillway_gpt2,
      spillway_fsdp_tp,
      meson.current_source_dir() / '../../data',
      mpirun.full_path(),
      mpirun_flags,
    ],
    is_parallel: false,
    kwargs: mpi_test_kwargs + {'timeout': 900},
  )
endif
