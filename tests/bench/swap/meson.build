executable('bench-swap', 'bench_swap.cpp', dependencies: bench_dep)
executable('deepspeed-files', 'deepspeed_files.cpp', dependencies: bench_dep)
