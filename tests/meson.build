if mpi_dep.found()
  mpirun = find_program('mpirun')
  mpirun_flags = []
  if run_command(mpirun, '--version', check: false).stdout().contains('Open MPI')
    mpirun_flags = '--oversubscribe --allow-run-as-root --mca pml ob1 --mca btl self,vader'.split()
    mpirun_flags += '--mca oob_tcp_if_include lo --mca odls_base_sigkill_timeout 0'.split()
  endif
  launcher = [mpirun.full_path(), mpirun_flags]
  mpi_test_kwargs = {'suite': 'mpi', 'timeout': 900, 'env': {'LSAN_OPTIONS': 'detect_leaks=0'}}
endif

if get_option('benchmarks')
  subdir('bench')
endif
if not get_option('tests')
  subdir_done()
endif

# Each test is some files. These keys are optional:
#   ranks    its cases tagged [ranks] run under mpirun, as NAME-ranks, on this many
#   alone    false if it has no other cases
#   threads  it runs under ThreadSanitizer too
#   hooked   it needs support/allocations.cpp
host_tests = {
  'core': {'files': ['core/core']},
  'dlpack': {'files': ['dlpack/dlpack']},
  'accel': {'files': ['accel/accel']},
  'io': {'files': ['io/backend'], 'threads': true},
  'comm': {'files': ['comm/comm'], 'ranks': 5},
  'plan': {'files': ['plan/scheduler', 'plan/formats']},
  'swap': {'files': ['swap/swapper', 'swap/swapper_model'], 'threads': true},
  'real-faults': {'files': ['swap/real_faults', 'io/surroundings']},
  'out-of-memory': {'files': ['swap/out_of_memory'], 'hooked': true},
  'shard': {'files': ['shard/shard'], 'ranks': 8},
  'tree': {'files': ['tree/tree'], 'ranks': 8},
  'store-parts': {'files': ['store/plan_cursor', 'store/pool']},
  'store': {'files': ['store/store', 'store/steps', 'store/store_model'], 'threads': true},
  'store-calls': {'files': ['store/attach', 'store/engine_calls', 'store/surprises'], 'threads': true},
  'store-allocations': {'files': ['store/allocation', 'store/flat'], 'hooked': true},
  'fully-shard': {'files': ['store/fully_shard'], 'ranks': 4, 'alone': false},
  'optim': {'files': ['optim/optimizer', 'optim/safety', 'optim/optimizer_model'], 'threads': true},
  'optim-sharded': {'files': ['optim/optimizer_ranks'], 'ranks': 4, 'alone': false},
  'safetensors': {'files': ['checkpoint/safetensors', 'checkpoint/folder']},
  'gguf': {'files': ['checkpoint/gguf']},
  'checkpoint': {'files': ['checkpoint/save', 'checkpoint/series', 'checkpoint/crash', 'checkpoint/live_store']},
  'sharded-checkpoint': {'files': ['checkpoint/sharded'], 'ranks': 8, 'alone': false},
  'tokenizer': {'files': ['gpt2/tokenizer']},
  'trainer': {'files': ['gpt2/train/trainer']},
}
cuda_tests = {
  'cuda-accel': {'files': ['cuda/accelerator', 'cuda/double', 'cuda/transfer'], 'threads': true},
  'cuda-store': {
    'files': [
      'cuda/store/device_bus',
      'cuda/store/device_engine',
      'cuda/store/device_fault',
      'cuda/store/device_kernels',
      'cuda/store/device_lease',
      'cuda/store/device_model',
      'cuda/store/device_step',
      'cuda/store/device_training',
    ],
    'threads': true,
  },
}
nccl_tests = {
  'cuda-nccl': {
    'files': ['cuda/nccl/nccl', 'cuda/nccl/nccl_double', 'cuda/nccl/nccl_failure'],
    'ranks': 3,
    'alone': false,
  },
  'cuda-sharded': {'files': ['cuda/sharded/device_sharded'], 'ranks': 3, 'alone': false},
}

# The system's Catch2 3, or else its Catch2 2, or else the wrap.
catch2_options = {'include_type': 'system', 'default_options': ['tests=false', 'werror=false']}
catch2_dep = dependency('catch2-with-main', required: false, kwargs: catch2_options)
catch2_v2_dep = dependency('catch2', version: '<3', required: false, include_type: 'system')
if not catch2_dep.found() and not catch2_v2_dep.found()
  catch2_dep = dependency('catch2-with-main', kwargs: catch2_options)
elif not catch2_dep.found()
  catch2_dep = declare_dependency(
    dependencies: catch2_v2_dep,
    link_with: static_library(
      'catch2-main',
      'support/catch2_main.cpp',
      dependencies: catch2_v2_dep,
      override_options: ['optimization=0', 'debug=false'],
    ),
  )
endif

test_dep = declare_dependency(
  include_directories: '.',
  compile_args: [
    '-DSPILLWAY_TESTS_DIR="@0@"'.format(meson.current_source_dir()),
    mpi_dep.found() ? ['-DSPILLWAY_TEST_WITH_MPI'] : [],
  ],
  dependencies: [examples_dep, catch2_dep, mpi_dep],
)

gpu_only = get_option('gpu_only')
threads_only = get_option('b_sanitize') == 'thread'
all_tests = gpu_only ? {} : host_tests
compile_deps = gpu_only ? [test_dep] : [test_dep, gpt2_dep, dependency('libcrypto')]
wrapped = 'open64 preadv64 pwritev64 pwrite64 fsync fdatasync ftruncate64 fallocate64 rename linkat'
wrapped += ' mkdir unlink rmdir flock io_uring_queue_init sysconf'
double_deps = [
  declare_dependency(
    link_args: '-Wl,--wrap=' + ',--wrap='.join(wrapped.split()),
    link_whole: static_library(
      'system-calls',
      'support/system_calls.cpp',
      # ThreadSanitizer makes some of these calls itself, before it has started.
      cpp_args: threads_only ? ['-fno-sanitize=thread'] : [],
      include_directories: '.',
      dependencies: spillway_dep,
    ),
  ),
]
system_calls_dep = double_deps[0]
if cuda_dep.found()
  subdir('cuda')
  all_tests += cuda_tests + (nccl_dep.found() ? nccl_tests : {})
  compile_deps += cuda_headers_dep
  double_deps += doubles_dep
endif

tests = {}
sources = []
foreach name, how : all_tests
  if how.get('threads', false) or not threads_only
    own = []
    filters = []
    foreach stem : how['files']
      own += files(stem + '_test.cpp')
      filters += '[#@0@_test]~[.]@RANKS@'.format(stem.split('/')[-1])
    endforeach
    tests += {name: how + {'sources': own, 'filter': ','.join(filters)}}
    sources += own
  endif
endforeach

# Nearly all of a file's compile time is the library's, so they are all compiled as one unit.
cases = static_library(
  'cases',
  custom_target(
    input: ['support/unite.py', sources],
    output: 'all_tests.cpp',
    command: [python, '@INPUT0@', '@OUTPUT@', sources],
  ),
  dependencies: compile_deps,
  # The tests that drop a wait need one in the source to be one in the program.
  override_options: threads_only ? [] : ['optimization=0'],
)
linked = {'link_whole': cases, 'dependencies': [compile_deps, double_deps]}
test_all = executable('test-all', kwargs: linked)
test_hooked = executable('test-hooked', 'support/allocations.cpp', kwargs: linked)
if cuda_dep.found() and not threads_only
  test_gpu = executable('test-gpu', link_whole: cases, dependencies: [compile_deps, system_calls_dep, real_gpu_dep])
endif

# The cases of over 2 GiB spend their time in the kernel, so they run once, without sanitizers.
large = get_option('b_sanitize') == 'none' ? '' : '~[large]'
foreach name, how : tests
  hooked = how.get('hooked', false)
  binary = hooked ? test_hooked : test_all
  # For work on one test: ninja tests/test-NAME
  executable(
    'test-' + name,
    [how['sources'], hooked ? 'support/allocations.cpp' : []],
    dependencies: [compile_deps, double_deps],
    build_by_default: false,
  )
  # -# tags each case with its file's name.
  if how.get('alone', true)
    test(name, binary, args: ['-#', how['filter'].replace('@RANKS@', '~[ranks]' + large)], timeout: 900)
  endif
  if 'ranks' in how
    args = ['-#', how['filter'].replace('@RANKS@', '[ranks]' + large)]
    if mpi_dep.found()
      args = [mpirun_flags, '-n', how['ranks'].to_string(), binary, args]
      test(name + '-ranks', mpirun, args: args, priority: -1, kwargs: mpi_test_kwargs)
    else
      test(name + '-ranks', binary, args: args, timeout: 900)
    endif
  endif
  if name.startswith('cuda-') and not threads_only
    on_ranks = 'ranks' in how and mpi_dep.found() ? [launcher, '-n', '3', files('cuda/as_own_host.sh')] : []
    test(
      name.replace('cuda-', 'gpu-'),
      with_gpu,
      args: [on_ranks, test_gpu, '-#', how['filter'].replace('@RANKS@', '~[double]')],
      suite: 'gpu',
      is_parallel: on_ranks.length() == 0,
      timeout: 120,
    )
  endif
endforeach
if threads_only
  subdir_done()
endif

# The examples are one unit too. Each program is a link to it.
in_one = {
  'link_whole': static_library(
    'examples',
    custom_target(
      input: ['support/unite.py', example_sources],
      output: 'all_examples.cpp',
      command: [python, '@INPUT0@', '@OUTPUT@', example_sources],
    ),
    dependencies: compile_deps,
  ),
}
all_examples = executable(
  'all-examples',
  cublas_dep.found() ? ['support/fake_cuda/cublas.cpp', 'support/fake_cuda/whole_program.cpp'] : [],
  dependencies: [compile_deps, cublas_dep.found() ? fake_cuda_dep : []],
  kwargs: in_one,
)
program = {}
foreach name : ['cuda-on-double', 'engine', 'fsdp-tp', 'gpt2', 'moe', 'plan', 'serve', 'stream', 'tune']
  program += {
    name: custom_target(
      input: all_examples,
      output: 'spillway-' + name,
      command: ['ln', '-sfr', '@INPUT@', '@OUTPUT@'],
      build_by_default: true,
    ),
  }
endforeach

if cublas_dep.found()
  on_gpu = executable('spillway-cuda', dependencies: [compile_deps, cublas_dep], kwargs: in_one)
  small = '--layers 48 --width 256 --batch 1,2 --rounds 1 --device-budget 2MiB'.split()
  foreach name, args : {'host': small, 'disk': small + ['--budget', '8MiB', '--swap-dir', '.']}
    test('cuda-example-' + name, find_program('env'), args: [program['cuda-on-double'], args], timeout: 900)
    test('gpu-example-' + name, with_gpu, args: [on_gpu, args], suite: 'gpu')
  endforeach
endif
if gpu_only
  subdir_done()
endif

subdir('compile')

# A program of its own, since a linker would mix its inline functions with those of the others.
if get_option('b_sanitize') == 'none'
  test(
    'optim-fast-math',
    executable(
      'optim-fast-math',
      'optim/fast_math.cpp',
      cpp_args: meson.get_compiler('cpp').get_supported_arguments(
        '-ffast-math',
        '-march=native',
        '-Wno-nan-infinity-disabled',
      ),
      include_directories: '.',
      dependencies: spillway_dep,
      override_options: ['optimization=2'],
    ),
  )
endif

# Scripts, which run programs as a user would. Under sanitizers, these leave out the cases that only
# repeat the same code on more numbers.
only = get_option('b_sanitize') == 'none' ? {} : {
  'plan-program': 'CommandLine',
  'programs-on-ranks': '-k resum -k fewer -k sigusr1 -k error',
}
data = meson.current_source_dir() / 'data'
examples = [program['stream'], program['engine'], program['moe'], program['serve'], program['tune'], program['plan']]
foreach name, args : {
  'examples': [files('examples_test.py'), meson.project_source_root(), examples],
  'plan-program': [files('plan/program_test.py'), program['plan'], data],
  'generate': [files('gpt2/generate_test.py'), program['gpt2'], data],
  'gpt2-files': [files('gpt2/files_test.py'), program['gpt2'], data],
  'train-program': [files('gpt2/train/program_test.py'), program['gpt2'], data],
}
  env = {'SPILLWAY_ONLY': only.get(name, '')}
  test(name, python, args: ['-B', args], env: env, priority: 1, timeout: 900)
endforeach

foreach folder : ['shard', 'tree']
  test(
    folder + '-misuse',
    find_program('support/must_not_compile.sh'),
    args: [
      files(folder / 'misuse.cpp.in'),
      meson.get_compiler('cpp').cmd_array(),
      '-I' + meson.project_source_root() / 'include',
    ],
    suite: 'compile',
    timeout: 900,
  )
endforeach

if mpi_dep.found()
  test(
    'programs-on-ranks',
    python,
    args: ['-B', files('gpt2/train/ranks_test.py'), program['gpt2'], program['fsdp-tp'], data, launcher],
    priority: 2,
    kwargs: mpi_test_kwargs + {
      'env': mpi_test_kwargs['env'] + {'SPILLWAY_ONLY': only.get('programs-on-ranks', '')},
    },
  )
  if get_option('b_sanitize') == 'none'
    args = ['-B', files('gpt2/train/hosts_test.py'), program['gpt2'], data, mpirun.full_path()]
    test('several-hosts', python, args: args, priority: 1, kwargs: mpi_test_kwargs)
  endif
  test(
    'comm-absent-rank',
    mpirun,
    args: [mpirun_flags, '-n', '2', test_all, '[absent]'],
    kwargs: mpi_test_kwargs,
  )
  foreach folder : ['comm', 'checkpoint']
    test(
      folder + '-dead-rank',
      find_program(folder / 'dead_rank.sh'),
      args: [test_all, launcher],
      kwargs: mpi_test_kwargs,
    )
  endforeach
endif
