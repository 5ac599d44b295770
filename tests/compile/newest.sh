#!/usr/bin/env bash
# Usage: newest.sh TOOLS_DIR
# Checks the tests and examples with conda-forge's newest g++, meson and libraries, among them
# Eigen 5, Catch2 3 and DLPack 1. It leaves out MPI and CUDA, and so also shows that they are
# optional. It runs only what those libraries change: the rest has run in the other builds.
set -euo pipefail
cd "$(dirname "$0")/../.."
tools=$1

export PATH=$tools/bin:$PATH CXX=x86_64-conda-linux-gnu-g++
export CMAKE_PREFIX_PATH=$tools PKG_CONFIG_PATH=$tools/lib/pkgconfig:$tools/share/pkgconfig
export CPPFLAGS="-isystem $tools/include" LDFLAGS="-Wl,-rpath,$tools/lib"
[[ -f build-newest/build.ninja ]] || meson setup build-newest --wrap-mode=nodownload \
  -Doptimization=0 -Dwerror=true -Dexamples=false -Dmpi=disabled -Dcuda=disabled -Dnccl=disabled
ninja -C build-newest tests/all_tests.cpp tests/all_examples.cpp
PYTHONPATH=tests python3 -m compile.newest build-newest
