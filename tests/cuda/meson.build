cuda_headers_dep = cuda_dep.partial_dependency(compile_args: true, includes: true)
cuda_test_dep = declare_dependency(dependencies: [test_dep, cuda_headers_dep])

# The double's machinery defines no CUDA symbol, so it links beside the real runtime too, unused.
fake_cuda_dir = '..' / 'support' / 'fake_cuda'
fake_machine = static_library(
  'fake-cuda-machine',
  [fake_cuda_dir / 'control.cpp', fake_cuda_dir / 'memory.cpp', fake_cuda_dir / 'queues.cpp'],
  dependencies: cuda_test_dep,
)
fake_cuda_dep = declare_dependency(
  include_directories: '..',
  link_with: static_library(
    'fake-cuda',
    [fake_cuda_dir / 'api_memory.cpp', fake_cuda_dir / 'api_streams.cpp'],
    link_with: fake_machine,
    dependencies: cuda_test_dep,
  ),
  dependencies: [cuda_headers_dep, dependency('threads')],
)

gpu_support = static_library('gpu-support', '../support/gpu.cpp', dependencies: cuda_test_dep)
gpu_double_dep = declare_dependency(
  link_whole: [
    gpu_support,
    static_library('gpu-double', '../support/gpu_double.cpp', dependencies: cuda_test_dep),
  ],
  dependencies: [test_dep, fake_cuda_dep],
)
gpu_real_dep = declare_dependency(
  link_whole: [
    gpu_support,
    static_library('gpu-real', '../support/gpu_real.cpp', dependencies: cuda_test_dep),
  ],
  link_with: fake_machine,
  dependencies: [test_dep, cuda_dep],
)

with_gpu = executable('with-gpu', 'with_gpu.cpp', dependencies: [spillway_dep, cuda_dep])
test('cuda-runtime', with_gpu, suite: 'gpu')

# Each entry is compiled once, and linked both to the double and to the real runtime. 'dependencies',
# 'double' and 'gpu' are optional lists, for compiling and for those two links.
cuda_tests = [{'name': 'accel', 'sources': files('accelerator_test.cpp', 'double_test.cpp', 'transfer_test.cpp')}]

subdir('store')
if nccl_dep.found()
  subdir('nccl')
endif

foreach entry : cuda_tests
  name = entry['name']
  needs = entry.get('dependencies', [])
  cases = static_library(
    'cuda-' + name,
    entry['sources'],
    dependencies: [cuda_test_dep, needs],
    override_options: ['optimization=0'],  # Keeps one wait in the source one wait in the program.
  )
  on_double = executable(
    'test-cuda-' + name,
    link_whole: cases,
    dependencies: [needs, entry.get('double', []), gpu_double_dep],
  )
  on_gpu = executable(
    'test-gpu-' + name,
    link_whole: cases,
    dependencies: [needs, entry.get('gpu', []), gpu_real_dep],
  )
  test('cuda-' + name, on_double, suite: 'threads', timeout: 240)
  test('gpu-' + name, with_gpu, args: [on_gpu, '~[double]'], suite: 'gpu', timeout: 120)
endforeach

if cublas_dep.found()
  example_on_double = executable(
    'spillway-cuda-on-double',
    [fake_cuda_dir / 'cublas.cpp', fake_cuda_dir / 'whole_program.cpp'],
    objects: spillway_cuda.extract_all_objects(recursive: false),
    dependencies: [spillway_dep, fake_cuda_dep],
  )
  small = '--layers 48 --width 256 --batch 1,2 --rounds 1 --device-budget 2MiB'.split()
  foreach name, args : {'host': small, 'disk': small + ['--budget', '8MiB', '--swap-dir', '.']}
    test('cuda-example-' + name, example_on_double, args: args, timeout: 120)
    test('gpu-example-' + name, with_gpu, args: [spillway_cuda, args], suite: 'gpu')
  endforeach
endif

# By hand, since meson's own CUDA support would pass nvcc the sanitizers' and clang's flags. So a
# sanitized build would only repeat this.
nvcc = find_program('nvcc', '/usr/local/cuda/bin/nvcc', required: false)
if nvcc.found() and get_option('b_sanitize') == 'none'
  nvcc_flags = ['-std=c++20', '-Werror=all-warnings']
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
    dependencies: [spillway_dep, cuda_dep],
  )
  test('gpu-kernels', with_gpu, args: kernels_test, suite: 'gpu', timeout: 120)
endif
