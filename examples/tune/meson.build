example_sources += files('main.cpp')
executable('spillway-tune', 'main.cpp', dependencies: examples_dep, kwargs: tool)
