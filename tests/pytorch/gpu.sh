#!/usr/bin/env bash
# Builds the package in BUILD and runs its CUDA tests. It downloads and installs nothing, so python3
# needs torch, transformers, accelerate, wrapt, nanobind and pytest.
set -euo pipefail
cd "$(dirname "$0")/../.."
build=$PWD/${1:-build-gpu}/pytorch
export PATH=$PATH:/usr/local/cuda/bin

[[ -f $build/build.ninja ]] || {
  mkdir -p "$build"
  printf "[binaries]\npython = '%s'\n" "$(type -P python3)" >"$build/python.ini"
  meson setup "$build" examples/pytorch --native-file "$build/python.ini" --wrap-mode=nodownload \
    -Dcuda=enabled -Dpython.platlibdir="$build/site" -Dpython.purelibdir="$build/site"
}
meson install -C "$build" --quiet --skip-subprojects
PYTHONPATH=$build/site${PYTHONPATH:+:$PYTHONPATH} \
  python3 -m pytest -q --basetemp "$build/scratch" tests/pytorch/test_cuda.py
