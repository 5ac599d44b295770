benchmark('layouts', executable('bench-layouts', 'layouts.cpp', dependencies: spillway_dep))

if mpi_dep.found()
  foreach name, source : {'collectives': 'collectives', 'growth': 'growth', 'sharded-store': 'store'}
    benchmark(
      name,
      mpirun,
      args: [
        mpirun_flags,
        '-n',
        '2',
        executable('bench-' + name, source + '.cpp', dependencies: [spillway_dep, mpi_dep]),
      ],
      kwargs: mpi_test_kwargs,
    )
  endforeach
  executable('bench-tensors', 'tensors.cpp', dependencies: [bench_dep, mpi_dep])
endif
