example_sources += files('main.cpp')
executable('spillway-stream', 'main.cpp', dependencies: examples_dep, kwargs: example)
