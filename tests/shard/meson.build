shard_test = executable('test-shard', 'shard_test.cpp', dependencies: ranks_test_dep)
test('shard', shard_test, args: '~[ranks]')
rank_tests += [['shard', shard_test, 8]]

test(
  'shard-misuse',
  find_program('../support/must_not_compile.sh'),
  args: [
    files('misuse.cpp.in'),
    meson.get_compiler('cpp').cmd_array(),
    '-I' + meson.project_source_root() / 'include',
  ],
  timeout: 120,
)
