project(
  'spillway-llama',
  'cpp',
  version: '0.2.0',
  license: 'Apache-2.0',
  meson_version: '>=0.61',
  default_options: ['cpp_std=c++20', 'warning_level=3', 'buildtype=release', 'libdir=lib'],
)

add_project_arguments('-Wconversion', '-Wsign-conversion', '-Wshadow', language: 'cpp')
compiler = meson.get_compiler('cpp')
if compiler.get_id() == 'gcc'
  # g++ 12 reports this falsely inside std::string's operator+.
  add_project_arguments('-Wno-restrict', language: 'cpp')
endif

# The checkout that this folder is in, or else an installed spillway.
if import('fs').is_dir('../../include/spillway')
  liburing_dep = dependency('liburing', required: false)
  spillway_dep = declare_dependency(
    include_directories: '../../include',
    compile_args: liburing_dep.found() ? ['-DSPILLWAY_WITH_LIBURING'] : [],
    dependencies: [dependency('threads'), liburing_dep],
  )
else
  spillway_dep = dependency('spillway')
endif

# Only llama.cpp's headers: its functions are found in whichever copy the program has.
llama_args = get_option('llama_include') == '' ? [] : ['-idirafter', get_option('llama_include')]
foreach header : ['llama.h', 'ggml-cpu.h']
  if not compiler.has_header(header, args: llama_args)
    error('@0@ is missing; give the folder of llama.cpp\'s headers as -Dllama_include=DIR'.format(header))
  endif
endforeach

shared = static_library(
  'shared',
  'shared/ledger.cpp',
  dependencies: spillway_dep,
  pic: true,
)

exports = meson.current_source_dir() / 'library' / 'exports.map'
preloaded = shared_library(
  'spillway-llama',
  'library/batch.cpp',
  'library/budget_keeper.cpp',
  'library/experts.cpp',
  'library/graph_run.cpp',
  'library/hooks.cpp',
  'library/host.cpp',
  'library/loader_hooks.cpp',
  'library/mapping.cpp',
  'library/runtime.cpp',
  'library/shares.cpp',
  'library/store.cpp',
  'library/tasks.cpp',
  'library/weights.cpp',
  # With 64-bit offsets spelt out, a definition of mmap would be one of mmap64.
  cpp_args: [llama_args, '-U_FILE_OFFSET_BITS'],
  include_directories: 'include',
  dependencies: [spillway_dep, compiler.find_library('dl', required: false)],
  link_with: shared,
  # Its own C++ library, so that it does not choose one for a program that needs a newer.
  link_args: ['-static-libstdc++', '-Wl,-z,nodelete', '-Wl,--version-script=' + exports],
  link_depends: exports,
  install: true,
)
install_headers('include/spillway-llama.h')
import('pkgconfig').generate(
  name: 'spillway-llama',
  description: 'Streams llama.cpp\'s weights within a budget. Link it before libllama.',
  libraries: ['-L${libdir}', '-lspillway-llama'],
)

executable(
  'spillway-llama',
  'launcher/command.cpp',
  'launcher/main.cpp',
  'launcher/report.cpp',
  'launcher/supervisor.cpp',
  cpp_args: '-DSPILLWAY_LLAMA_LIBDIR="@0@"'.format(get_option('libdir')),
  dependencies: [
    spillway_dep,
    dependency('CLI11', include_type: 'system'),
    dependency('nlohmann_json', include_type: 'system'),
  ],
  link_with: shared,
  override_options: ['optimization=0'],
  install: true,
)
