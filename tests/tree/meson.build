tree_test = executable('test-tree', 'tree_test.cpp', dependencies: ranks_test_dep)
test('tree', tree_test, args: '~[ranks]')
rank_tests += [['tree', tree_test, 8]]

test(
  'tree-misuse',
  find_program('../support/must_not_compile.sh'),
  args: [
    files('misuse.cpp.in'),
    meson.get_compiler('cpp').cmd_array(),
    '-I' + meson.project_source_root() / 'include',
  ],
  timeout: 120,
)
