catch2_dep = dependency('catch2-with-main', required: false, include_type: 'system')
if not catch2_dep.found()
  catch2_v2_dep = dependency('catch2', include_type: 'system')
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
  compile_args: '-DSPILLWAY_DEFAULT_TEST_DATA="@0@"'.format(meson.current_source_dir() / 'data'),
  dependencies: [examples_dep, catch2_dep],
)

subdir('core')
subdir('accel')
subdir('io')
subdir('plan')
subdir('swap')
subdir('store')
subdir('checkpoint')
subdir('gpt2')
subdir('bench')
