example_sources += files('main.cpp')
executable('spillway-engine', 'main.cpp', dependencies: spillway_dep, kwargs: example)
