example_sources += files('main.cpp')
executable('spillway-moe', 'main.cpp', dependencies: examples_dep, kwargs: example)
