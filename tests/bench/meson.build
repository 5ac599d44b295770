bench_dep = declare_dependency(include_directories: '..', dependencies: examples_dep)

subdir('plan')
subdir('shard')
subdir('store')
subdir('swap')
subdir('train')
