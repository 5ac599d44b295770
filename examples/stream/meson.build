spillway_stream = executable('spillway-stream', 'main.cpp', dependencies: examples_dep)
