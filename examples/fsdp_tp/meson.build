if mpi_dep.found()
  spillway_fsdp_tp = executable('spillway-fsdp-tp', 'main.cpp', dependencies: [examples_dep, mpi_dep])
endif
