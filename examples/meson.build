cli11_dep = dependency('CLI11', include_type: 'system')
examples_dep = declare_dependency(include_directories: '.', dependencies: [full_dep, cli11_dep])

# The tests build these sources in a way of their own.
example_sources = []
example = {'build_by_default': get_option('examples')}
tool = example + {'install': get_option('examples')}

cublas_dep = dependency('', required: false)
if cuda_dep.found()
  subdir('cuda')
endif
if get_option('gpu_only')
  subdir_done()
endif
subdir('engine')
subdir('fsdp_tp')
subdir('gpt2')
subdir('moe')
subdir('plan')
subdir('serve')
subdir('stream')
subdir('tune')
