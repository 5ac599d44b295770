# What `meson install` installs of the library: its headers, the single header, and the files by
# which pkg-config and CMake find them.
includedir = get_option('includedir')
install_subdir('spillway', install_dir: includedir)
install_data('../LICENSE', install_dir: get_option('datadir') / 'licenses' / 'spillway')

single_header = custom_target(
  'single-header',
  output: 'spillway.hpp',
  command: [python, '-B', files('../tests/compile/single_header.py'), '@OUTPUT@'],
  build_always_stale: true,
  install: true,
  install_dir: includedir,
)

# Headers that came from a wrap are not on the system, so they are installed with the library's.
bundled = []
foreach name, dep : heavy_deps + {'libxxhash': xxhash_library}
  if dep.type_name() == 'internal'
    bundled += name
    foreach entry : dep.get_variable(internal: 'headers').split()
      install_subdir(
        dep.get_variable(internal: 'folder') / entry,
        install_dir: includedir / 'spillway-bundled' / entry,
        strip_directory: true,
      )
    endforeach
  endif
endforeach
# The wrap's liburing is a static library of this build alone.
with_liburing = liburing_dep.found() and liburing_dep.type_name() != 'internal'

requires = {}
foreach name : ['libxxhash', 'eigen3', 'nlohmann_json']
  requires += {name: name in bundled ? [] : [name]}
endforeach
pkgconfig = import('pkgconfig')
pkgconfig.generate(
  name: 'spillway',
  description: 'Runs or trains a model larger than memory: the swapper and the store',
  subdirs: bundled.length() > 0 ? ['.', 'spillway-bundled'] : ['.'],
  extra_cflags: with_liburing ? ['-pthread', '-DSPILLWAY_WITH_LIBURING'] : ['-pthread'],
  libraries: '-pthread',
  requires: with_liburing ? ['liburing'] : [],
  requires_private: requires['libxxhash'],
)
pkgconfig.generate(
  name: 'spillway-full',
  description: 'spillway, with what spillway.hpp needs',
  requires: ['spillway'] + requires['eigen3'] + requires['nlohmann_json'],
)

cmake_dir = get_option('libdir') / 'cmake' / 'spillway'
install_data('spillway-targets.cmake', install_dir: cmake_dir)
foreach name : ['spillway-config.cmake', 'spillway-config-version.cmake']
  configure_file(
    input: name + '.in',
    output: name,
    format: 'cmake@',
    configuration: {
      'VERSION': meson.project_version(),
      'INCLUDE_DIR': get_option('prefix') / includedir,
      'CMAKE_DIR': get_option('prefix') / cmake_dir,
      'WITH_LIBURING': with_liburing ? 'ON' : 'OFF',
    },
    install_dir: cmake_dir,
  )
endforeach
