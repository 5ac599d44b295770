#!/usr/bin/env bash
# Builds and runs the tests that need a GPU, and then the benchmark. It downloads nothing.
set -euo pipefail
cd "$(dirname "$0")/../.."

usage='usage: ./dev gpu [MESON_OPTION...]   build in build-gpu, test and benchmark; status 77 with no GPU
       ./dev gpu --prepare           put the dependencies into subprojects/, for an offline machine'
carried=$PWD/subprojects/installed

# carry PACKAGE LIBS FILE...: copies files of an installed package, and describes them to pkg-config.
carry() {
  local package=$1 libs=$2 version
  shift 2
  version=$(pkg-config --modversion "$package")
  mkdir -p "$carried"
  cp -RL "$@" "$carried"
  printf '%s\n' "Name: $package" "Description: a copy" "Version: $version" \
    "Cflags: -I\${pcfiledir}" "Libs: -L\${pcfiledir} $libs" >"$carried/$package.pc"
}

prepare() {
  meson subprojects download xxhash eigen nlohmann_json range-v3 hana dlpack catch2 cli11 && return
  echo "Not everything could be downloaded, so this machine's installed packages are copied."
  tests/consume/copy_system_headers.sh
  compgen -G 'subprojects/Catch2-*' >/dev/null ||
    carry catch2 '' "$(pkg-config --variable=includedir catch2)/catch2"
}

case ${1:-} in
  --prepare)
    prepare
    exit
    ;;
  -h | --help)
    echo "$usage"
    exit
    ;;
esac

build='build-gpu'
export PATH=$PATH:/usr/local/cuda/bin
# The carried Catch2 is only for a machine that has none, whose headers and library would mix with it.
if [[ -d $carried ]] && ! pkg-config --exists catch2; then
  export PKG_CONFIG_PATH=${PKG_CONFIG_PATH:+$PKG_CONFIG_PATH:}$carried
fi
[[ -f $build/build.ninja ]] && set -- --reconfigure "$@"
meson setup "$build" --wrap-mode=nodownload -Dcuda=enabled -Dgpu_only=true -Dexamples=false "$@"

status=0
ninja -C "$build" tests/test-gpu tests/cuda/with-gpu tests/cuda/test-gpu-kernels tests/spillway-cuda
meson test -C "$build" --no-rebuild --suite gpu --print-errorlogs || status=$?
"$build/tests/cuda/with-gpu" true || exit

timeout 60 "$build/tests/spillway-cuda" --rounds 3 || status=$?
model=$build/model.safetensors
trap 'rm -f "$model"' EXIT
timeout 120 "$build/tests/cuda/test-gpu-kernels" bench "$model" || status=$?
if python3 -c 'import safetensors, torch' 2>/dev/null; then
  timeout 40 python3 tests/bench/gpu/load_file.py "$model" || status=$?
else
  echo "SKIPPED: safetensors' load_file, which needs PyTorch"
fi
echo "Finished in $SECONDS s."
exit "$status"
