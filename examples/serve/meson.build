example_sources += files('main.cpp')
executable('spillway-serve', 'main.cpp', dependencies: examples_dep, kwargs: example)
