project('app', 'cpp', default_options: ['cpp_std=c++20', 'buildtype=plain'])

if get_option('full')
  spillway = dependency('spillway-full', default_options: ['full=true'])
  add_project_arguments('-DFULL', language: 'cpp')
else
  spillway = dependency('spillway')
endif
executable('app', 'tiny.cpp', dependencies: spillway, install: true)
