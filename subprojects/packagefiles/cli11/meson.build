project('cli11', version: '2.4.2')

dep = declare_dependency(include_directories: include_directories('include', is_system: true))
meson.override_dependency('CLI11', dep)
