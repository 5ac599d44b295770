# The slower checks of this folder are `./dev compile`.
test(
  'compile-time',
  python,
  args: ['-B', files('quick_checks.py'), meson.project_build_root()],
  env: {'PYTHONPATH': meson.current_source_dir() / '..'},
  depends: cases,
  suite: 'compile',
  timeout: 900,
)
