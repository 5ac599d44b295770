test(
  'plan',
  executable('test-plan', 'scheduler_test.cpp', 'formats_test.cpp', dependencies: test_dep),
  timeout: 300,
)
test(
  'plan-program',
  find_program('python3'),
  args: ['-B', files('program_test.py'), spillway_plan, meson.current_source_dir() / '..' / 'data'],
  timeout: 600,
)
