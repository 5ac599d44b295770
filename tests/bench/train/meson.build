# Built as a user's plain -O2 would build it, whatever flags the rest gets.
executable(
  'bench-adamw',
  'bench_adamw.cpp',
  cpp_args: host_machine.cpu_family() == 'x86_64' ? ['-march=x86-64', '-mtune=generic'] : [],
  override_options: ['optimization=2'],
  dependencies: bench_dep,
)
