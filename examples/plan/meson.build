example_sources += files('main.cpp')
executable('spillway-plan', 'main.cpp', dependencies: examples_dep, kwargs: tool)
