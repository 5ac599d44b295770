comm_test = executable('test-comm', 'comm_test.cpp', dependencies: ranks_test_dep)
test('comm', comm_test, args: '~[ranks]~[.]')
rank_tests += [['comm', comm_test, 5]]

if mpi_dep.found()
  test(
    'comm-absent-rank',
    mpirun,
    args: [mpirun_flags, '-n', '2', comm_test, '[absent]'],
    kwargs: mpi_test_kwargs,
  )
  test(
    'comm-dead-rank',
    find_program('dead_rank.sh'),
    args: [comm_test, mpirun.full_path(), mpirun_flags],
    kwargs: mpi_test_kwargs,
  )
endif
