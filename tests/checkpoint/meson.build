test('safetensors', executable('test-safetensors', 'safetensors_test.cpp', dependencies: test_dep))
