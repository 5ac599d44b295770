bench_dep = declare_dependency(include_directories: '..', dependencies: examples_dep)

subdir('checkpoint')
subdir('plan')
subdir('shard')
subdir('store')
subdir('swap')
subdir('train')
