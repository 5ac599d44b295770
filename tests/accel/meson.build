test('accel', executable('test-accel', 'accel_test.cpp', dependencies: test_dep))
