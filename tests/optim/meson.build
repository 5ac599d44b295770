test(
  'optim',
  executable('test-optim', 'optimizer_test.cpp', dependencies: test_dep),
  suite: 'threads',
  timeout: 300,
)
