#!/usr/bin/env bash
# What `./dev pytorch [test [ARGS]]` does, once the environment that it made is on the PATH.
set -euo pipefail
build=$PWD/build-pytorch

rm -rf "$build/dist"
python -m build --wheel --no-isolation -Cbuild-dir="$build/meson" -Ccompile-args=-j"$(nproc)" \
  -Csetup-args=-Dwerror="$([[ -n ${CI:-} ]] && echo true || echo false)" \
  -o "$build/dist" examples/pytorch >&2
python -m pip install -q --force-reinstall --no-deps "$build"/dist/*.whl
echo "dev: the wheel is in $build/dist, and $(type -P python) can import spillway" >&2
(($#)) || exit 0

export SPILLWAY_WHEELS=$build/dist
pytest=(python -m pytest -q --basetemp)
if (($# > 1)); then
  exec "${pytest[@]}" "$build/scratch" tests/pytorch "${@:2}"
fi

# The tests use one core, and these the other.
(
  mypy --strict --cache-dir "$build/mypy" examples/pytorch/spillway
  python -m pytest -q tests/pytorch/test_install.py
) >"$build/log" 2>&1 &
status=0
"${pytest[@]}" "$build/scratch" tests/pytorch --ignore tests/pytorch/test_install.py || status=$?
wait $! || status=$?
cat "$build/log"
rm -rf "$build/scratch"
exit "$status"
