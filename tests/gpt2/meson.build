test(
  'tokenizer',
  executable(
    'test-tokenizer',
    'tokenizer_test.cpp',
    dependencies: [test_dep, dependency('libpcre2-8')],
  ),
)
subdir('train')
