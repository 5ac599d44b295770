spillway_plan = executable('spillway-plan', 'main.cpp', dependencies: examples_dep, install: true)
