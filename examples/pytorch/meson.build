project(
  'spillway',
  'cpp',
  version: '0.2.0',
  license: 'Apache-2.0',
  meson_version: '>=1.1',
  default_options: ['cpp_std=c++20', 'warning_level=3', 'optimization=2', 'default_library=static'],
)

python = import('python').find_installation(pure: false)

# An sdist has its own copy of the library's headers.
in_sdist = import('fs').is_dir('include')
if not in_sdist
  meson.add_dist_script('add_library.sh')
endif

liburing_dep = dependency('liburing', required: get_option('liburing'))
parts = [
  dependency('threads'),
  liburing_dep,
  dependency('libxxhash').partial_dependency(compile_args: true, includes: true),
  dependency('nlohmann_json', include_type: 'system'),
]
if not meson.get_compiler('cpp').has_header('dlpack/dlpack.h')
  parts += dependency('dlpack', include_type: 'system', fallback: ['dlpack', 'dep'])
endif
spillway_dep = declare_dependency(
  include_directories: in_sdist ? 'include' : '../../include',
  compile_args: liburing_dep.found() ? ['-DSPILLWAY_WITH_LIBURING'] : [],
  dependencies: parts,
)

# Flags rather than include_directories, which refuses an environment inside the source tree.
nanobind = run_command(python, '-c', 'import nanobind; print(nanobind.__path__[0])', check: true).stdout().strip()
nanobind_args = ['-isystem', nanobind / 'include', '-isystem', nanobind / 'ext/robin_map/include']
nanobind_dep = declare_dependency(
  compile_args: nanobind_args,
  link_with: static_library(
    'nanobind',
    nanobind / 'src/nb_combined.cpp',
    cpp_args: nanobind_args + ['-fno-strict-aliasing'],
    dependencies: python.dependency(),
    gnu_symbol_visibility: 'hidden',
    override_options: ['warning_level=0'],
  ),
)

devices = {'cpu': []}
cuda_dep = dependency('cuda', modules: ['cudart_static'], static: true, required: get_option('cuda'), include_type: 'system')
if cuda_dep.found()
  devices += {'cuda': [cuda_dep, declare_dependency(compile_args: '-DSPILLWAY_FOR_CUDA')]}
endif
foreach device, device_deps : devices
  python.extension_module(
    '_' + device,
    'native/module.cpp',
    cpp_args: '-DNB_DOMAIN=spillway_' + device,
    dependencies: [spillway_dep, nanobind_dep] + device_deps,
    subdir: 'spillway',
    install: true,
  )
endforeach

install_subdir('spillway', install_dir: python.get_install_dir(), exclude_directories: '__pycache__')
