test('safetensors', executable('test-safetensors', 'safetensors_test.cpp', dependencies: test_dep))
test(
  'checkpoint',
  executable(
    'test-checkpoint',
    'save_test.cpp',
    cpp_args: '-DSPILLWAY_STORED_CHECKPOINTS="@0@"'.format(meson.current_source_dir() / 'stored'),
    dependencies: test_dep,
  ),
  timeout: 300,
)
