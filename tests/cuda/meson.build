cuda_headers_dep = cuda_dep.partial_dependency(compile_args: true, includes: true)
cuda_test_dep = declare_dependency(dependencies: [test_dep, cuda_headers_dep])

support = '..' / 'support'
with_nccl = nccl_dep.found()

# The doubles' controls define no symbol of CUDA or NCCL, so they link beside the real ones too.
controls = [support / 'gpu.cpp', with_nccl ? support / 'fake_nccl/control.cpp' : []]
machine = []
foreach name : ['control', 'memory', 'queues']
  machine += support / 'fake_cuda' / name + '.cpp'
endforeach
fake_machine = static_library('fake-cuda-machine', machine, dependencies: cuda_test_dep)
fake_cuda_dep = declare_dependency(
  include_directories: '..',
  link_with: static_library(
    'fake-cuda',
    [support / 'fake_cuda/api_memory.cpp', support / 'fake_cuda/api_streams.cpp'],
    link_with: fake_machine,
    dependencies: cuda_test_dep,
  ),
  dependencies: [cuda_headers_dep, dependency('threads')],
)

gpu_support = static_library('gpu-support', controls, dependencies: cuda_test_dep)
doubles_dep = declare_dependency(
  link_whole: [
    gpu_support,
    static_library(
      'gpu-double',
      [support / 'gpu_double.cpp', with_nccl ? support / 'fake_nccl/api.cpp' : []],
      dependencies: cuda_test_dep,
    ),
  ],
  dependencies: [fake_cuda_dep, meson.get_compiler('cpp').find_library('rt', required: false)],
)
if threads_only
  subdir_done()
endif
real_gpu_dep = declare_dependency(
  link_whole: [
    gpu_support,
    static_library('gpu-real', support / 'gpu_real.cpp', dependencies: cuda_test_dep),
  ],
  link_with: fake_machine,
  dependencies: [cuda_dep, nccl_dep],
)

with_gpu = executable('with-gpu', 'with_gpu.cpp', dependencies: [spillway_dep, cuda_dep])
test('cuda-runtime', with_gpu, suite: 'gpu')

# By hand, since meson's own CUDA support would pass nvcc the sanitizers' and clang's flags. So a
# sanitized build would only repeat this.
nvcc = find_program('nvcc', '/usr/local/cuda/bin/nvcc', required: false)
if nvcc.found() and get_option('b_sanitize') == 'none'
  nvcc_flags = ['-std=c++20', '--expt-relaxed-constexpr', '-Werror=all-warnings']
  nvcc_flags += gpu_only ? ['-O2'] : []
  nvcc_flags += cublas_dep.found() ? ['-DSPILLWAY_TEST_WITH_CUBLAS'] : []
  nvcc_flags += ['-I', meson.project_source_root() / 'include', '-I', meson.current_source_dir() / '..']
  nvcc_flags += liburing_dep.type_name() == 'pkgconfig' ? ['-DSPILLWAY_WITH_LIBURING'] : []
  foreach dep : liburing_dep.type_name() == 'pkgconfig' ? [liburing_dep, xxhash_library] : [xxhash_library]
    folder = dep.get_variable(pkgconfig: 'includedir', internal: 'folder', default_value: '/usr/include')
    nvcc_flags += folder != '/usr/include' ? ['-isystem', folder] : []
  endforeach
  kernels = custom_target(
    'kernels',
    input: 'kernels_test.cu',
    output: 'kernels_test.o',
    depfile: 'kernels_test.d',
    command: [nvcc, nvcc_flags, '-MD', '-MF', '@DEPFILE@', '-c', '@INPUT@', '-o', '@OUTPUT@'],
  )
  kernels_test = executable(
    'test-gpu-kernels',
    kernels,
    link_language: 'cpp',
    dependencies: [spillway_dep, cuda_dep, cublas_dep],
  )
  test('kernel-arithmetic', kernels_test, args: 'arithmetic', timeout: 120)
  test('gpu-kernels', with_gpu, args: kernels_test, suite: 'gpu', timeout: 120)
endif
