test('io', executable('test-io', 'backend_test.cpp', dependencies: test_dep), suite: 'threads')
