executable('bench-swap', 'bench_swap.cpp', dependencies: bench_dep)
