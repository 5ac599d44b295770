test('safetensors', executable('test-safetensors', 'safetensors_test.cpp', dependencies: test_dep))
test(
  'checkpoint',
  executable(
    'test-checkpoint',
    'save_test.cpp',
    cpp_args: '-DSPILLWAY_STORED_CHECKPOINTS="@0@"'.format(meson.current_source_dir() / 'stored'),
    dependencies: test_dep,
  ),
  timeout: 300,
)

sharded_test = executable('test-sharded', 'sharded_test.cpp', dependencies: ranks_test_dep)
rank_tests += [['sharded-checkpoint', sharded_test, 8]]
if mpi_dep.found()
  test(
    'checkpoint-dead-rank',
    find_program('dead_rank.sh'),
    args: [sharded_test, mpirun.full_path(), mpirun_flags],
    kwargs: mpi_test_kwargs,
  )
endif
