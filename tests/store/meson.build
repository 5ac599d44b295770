test(
  'store',
  executable(
    'test-store',
    ['store_test.cpp', 'steps_test.cpp', 'model_test.cpp'],
    dependencies: test_dep,
  ),
  suite: 'threads',
  timeout: 300,
)
test('lease-allocation', executable('test-allocation', 'allocation_test.cpp', dependencies: test_dep))
