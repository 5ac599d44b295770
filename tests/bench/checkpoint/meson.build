executable('bench-checkpoint', 'bench_checkpoint.cpp', dependencies: bench_dep)
