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

fully_shard_test = executable('test-fully-shard', 'fully_shard_test.cpp', dependencies: ranks_test_dep)
rank_tests += [['fully-shard', fully_shard_test, 4]]
