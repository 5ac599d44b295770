executable('bench-gpt2', 'bench_gpt2.cpp', link_with: gpt2_kernels, dependencies: bench_dep)
executable('bench-lease', 'bench_lease.cpp', dependencies: bench_dep)
executable('bench-calls', 'bench_calls.cpp', dependencies: bench_dep)
