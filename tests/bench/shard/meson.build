benchmark('layouts', executable('bench-layouts', 'layouts.cpp', dependencies: spillway_dep))

if mpi_dep.found()
  benchmark(
    'collectives',
    mpirun,
    args: [
      mpirun_flags,
      '-n',
      '2',
      executable('bench-collectives', 'collectives.cpp', dependencies: [spillway_dep, mpi_dep]),
    ],
    kwargs: mpi_test_kwargs,
  )
  benchmark(
    'sharded-store',
    mpirun,
    args: [
      mpirun_flags,
      '-n',
      '2',
      executable('bench-sharded-store', 'store.cpp', dependencies: [spillway_dep, mpi_dep]),
    ],
    kwargs: mpi_test_kwargs,
  )
endif
