project(
  'spillway',
  'cpp',
  version: '0.2.0',
  license: 'Apache-2.0',
  meson_version: '>=0.61',
  default_options: ['cpp_std=c++20', 'warning_level=3', 'buildtype=release'],
)

liburing_dep = dependency('liburing', required: get_option('liburing'))
xxhash_library = dependency('libxxhash')
xxhash_dep = xxhash_library.partial_dependency(compile_args: true, includes: true)

spillway_dep = declare_dependency(
  include_directories: include_directories('include'),
  compile_args: liburing_dep.found() ? ['-DSPILLWAY_WITH_LIBURING'] : [],
  dependencies: [dependency('threads'), liburing_dep, xxhash_dep],
)
meson.override_dependency('spillway', spillway_dep)

checks = get_option('tests') or get_option('benchmarks')
programs = not meson.is_subproject() and (get_option('examples') or checks)

# What spillway.hpp needs. Nobody else is asked for it.
heavy_deps = {}
if get_option('full') or programs
  foreach name : ['eigen3', 'nlohmann_json']
    heavy_deps += {name: dependency(name, include_type: 'system')}
  endforeach
  # These have no pkg-config file, so a header on the compiler's own path will do.
  foreach name, how : {
    'range-v3': ['range/v3/version.hpp', 'range-v3'],
    'dlpack': ['dlpack/dlpack.h', 'dlpack'],
    'boost': ['boost/hana.hpp', 'hana'],
  }
    forced = get_option('wrap_mode') == 'forcefallback' or how[1] in get_option('force_fallback_for')
    if forced or not meson.get_compiler('cpp').has_header(how[0])
      heavy_deps += {name: dependency(name, include_type: 'system', fallback: [how[1], 'dep'])}
    endif
  endforeach
  parts = [spillway_dep]
  foreach name, dep : heavy_deps
    parts += dep
  endforeach
  full_dep = declare_dependency(dependencies: parts)
  meson.override_dependency('spillway-full', full_dep)
endif

if meson.is_subproject()
  subdir_done()
endif

python = find_program('python3')
subdir('include')

if programs
  add_project_arguments('-Wconversion', '-Wsign-conversion', '-Wshadow', language: 'cpp')
  if meson.get_compiler('cpp').get_id() == 'gcc'
    # g++ 12 reports these falsely inside Eigen's AVX-512 kernels and std::string's operator+.
    add_project_arguments('-Wno-maybe-uninitialized', '-Wno-restrict', language: 'cpp')
  endif

  # The C API only. meson's own 'mpi' would link the old C++ bindings, so it comes last.
  mpi_dep = dependency('', required: false)
  if not get_option('mpi').disabled()
    mpi_dep = dependency('mpi-c', 'ompi-c', 'mpich', required: false, include_type: 'system')
  endif
  if not mpi_dep.found()
    mpi_dep = dependency('mpi', language: 'cpp', required: get_option('mpi'), include_type: 'system')
  endif

  cuda_dep = dependency('cuda', modules: ['cudart'], required: get_option('cuda'), include_type: 'system')
  # NCCL lies in the toolkit, or else on the compiler's own paths, where NVIDIA's packages put it.
  nccl = get_option('nccl').require(cuda_dep.found())
  nccl_dep = dependency('', required: false)
  if not nccl.disabled()
    nccl_dep = dependency('cuda', modules: ['cudart', 'nccl'], required: false, include_type: 'system')
  endif
  if not nccl_dep.found()
    found = meson.get_compiler('cpp').find_library('nccl', has_headers: 'nccl.h', header_dependencies: cuda_dep, required: nccl)
    nccl_dep = found.found() ? declare_dependency(dependencies: [found, cuda_dep]) : found
  endif
  subdir('examples')
endif
if checks
  subdir('tests')
endif
