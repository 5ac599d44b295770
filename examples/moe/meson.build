spillway_moe = executable('spillway-moe', 'main.cpp', dependencies: examples_dep)
