test(
  'trainer',
  executable('test-trainer', 'trainer_test.cpp', dependencies: [test_dep, gpt2_dep]),
  timeout: 300,
)
test(
  'train-program',
  find_program('python3'),
  args: ['-B', files('program_test.py'), spillway_gpt2, meson.current_source_dir() / '../../data'],
  timeout: 600,
)
