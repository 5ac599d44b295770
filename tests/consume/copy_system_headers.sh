#!/usr/bin/env bash
# Fills subprojects/ with the header-only dependencies as this machine has them installed, so that
# the checkout can be carried to one that lacks them. For when the wraps cannot be downloaded.
set -euo pipefail
cd "$(dirname "$0")/../../subprojects"

# copy WRAP FOLDER HEADER ENTRY...: the entries lie in the include folder that holds HEADER.
copy() {
  local wrap=$1 folder=$2 header=$3 target found flags
  shift 3
  target=$(sed -n 's/^directory = //p' "$wrap.wrap")
  target=${target:-$wrap}
  [[ -d $target ]] && return
  read -ra flags < <(pkg-config --cflags eigen3)
  found=$(c++ -x c++ -std=c++20 "${flags[@]}" -M -include "$header" /dev/null | grep -o "[^ ]*/$header")
  found=${found%%$'\n'*}
  mkdir -p "$target/$folder"
  target=$PWD/$target
  (cd "${found%"$header"}" && cp -RL --parents "$@" "$target/$folder")
  cp "packagefiles/$wrap/meson.build" "$target"
}

copy xxhash . xxhash.h xxhash.h
copy eigen . Eigen/Core Eigen
copy nlohmann_json include nlohmann/json.hpp nlohmann
copy range-v3 include range/v3/version.hpp range meta concepts std
copy hana include boost/hana/version.hpp boost/hana boost/hana.hpp
copy cli11 include CLI/CLI.hpp CLI
copy dlpack include dlpack/dlpack.h dlpack
