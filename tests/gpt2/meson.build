test(
  'tokenizer',
  executable(
    'test-tokenizer',
    'tokenizer_test.cpp',
    dependencies: [test_dep, dependency('libpcre2-8')],
  ),
)
test(
  'generate',
  find_program('python3'),
  args: ['-B', files('generate_test.py'), spillway_gpt2, meson.current_source_dir() / '..' / 'data'],
  timeout: 120,
)
subdir('train')
