cublas_dep = dependency('cuda', modules: ['cudart', 'cublas'], required: false, include_type: 'system')
if cublas_dep.found()
  example_sources += files('main.cpp')
  executable('spillway-cuda', 'main.cpp', dependencies: [examples_dep, cublas_dep], kwargs: example)
endif
