spillway_tune = executable('spillway-tune', 'main.cpp', dependencies: examples_dep, install: true)
