if mpi_dep.found()
  example_sources += files('main.cpp')
  executable('spillway-fsdp-tp', 'main.cpp', dependencies: [examples_dep, mpi_dep], kwargs: example)
endif
