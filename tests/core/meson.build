test('core', executable('test-core', 'core_test.cpp', dependencies: test_dep))
