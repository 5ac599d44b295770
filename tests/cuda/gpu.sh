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
[[ -d $carried ]] && export PKG_CONFIG_PATH=${PKG_CONFIG_PATH:+$PKG_CONFIG_PATH:}$carried
[[ -f $build/build.ninja ]] && set -- --reconfigure "$@"
meson setup "$build" --wrap-mode=nodownload -Dcuda=enabled -Dgpu_only=true -Dexamples=false "$@"

# meson builds only what the suite runs, and that includes the benchmark.
status=0
meson test -C "$build" --suite gpu --print-errorlogs || status=$?
benchmark=0
timeout 180 "$build/tests/cuda/with-gpu" "$build/tests/spillway-cuda" || benchmark=$?
echo "Finished in $SECONDS s."
exit $((status != 0 ? status : benchmark))
