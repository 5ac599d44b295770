#!/usr/bin/env bash
# The work of `./dev llama` and `./dev bench llama`, which source this file for its functions.
# shellcheck disable=SC2154

llama_cache=$cache/llama
llama_versions=(9222 8646)

# llama_host VERSION: conda-forge's build of that version.
llama_host() {
  local dir=$llama_cache/$1
  [[ -f $dir/complete ]] && return
  type -P micromamba >/dev/null || return
  say "installing llama.cpp $1 into $dir"
  micromamba create -y -q -p "$dir" -c conda-forge --override-channels "llama.cpp=$1=cpu_mkl*" >&2 &&
    touch "$dir/complete"
}

llama_debian_host() {
  [[ -x $llama_cache/debian/run ]] && return
  has_apt && [[ $(uname -m) == x86_64 ]] || return
  say "unpacking Debian's llama.cpp into $llama_cache/debian"
  tests/llama/debian_host.sh "$llama_cache/debian" >&2
}

llama_need_host() {
  llama_host "$1" && return
  say "this needs llama.cpp $1 from conda-forge, which micromamba installs"
  exit 1
}

# Any version's headers will do: $LLAMA_INCLUDE, or the system's, or those of a package.
llama_headers() {
  need g++:c++ meson:meson ninja-build:ninja pkg-config:pkg-config libcli11-dev:pc/CLI11 \
    nlohmann-json3-dev:pc/nlohmann_json
  want liburing-dev:pc/liburing
  if [[ -n ${LLAMA_INCLUDE:-} ]]; then
    llama_include=$(realpath "$LLAMA_INCLUDE")
  elif is_present llama.h; then
    llama_include=
  elif llama_host "${llama_versions[0]}"; then
    llama_include=$llama_cache/${llama_versions[0]}/include
  elif llama_debian_host; then
    llama_include=$llama_cache/debian/root/usr/include
  else
    say "this needs llama.cpp's headers: set LLAMA_INCLUDE to the folder of llama.h and ggml.h"
    exit 1
  fi
}

llama_build() {
  llama_headers
  configure build/llama examples/llama-cpp "-Dllama_include=$llama_include" \
    -Dwerror="$([[ -n ${CI:-} ]] && echo true || echo false)"
  ninja -C build/llama -j "$(nproc)" >&2
  ln -sf llama/spillway-llama build/spillway-llama
}

llama_python() {
  need python3-venv:python3
  python_env llama-python gguf sentencepiece pytest huggingface_hub
}

# Sets `model` to SmolLM2 as a GGUF file, or fails.
llama_smollm2() {
  model=$llama_cache/smollm2-q8_0.gguf
  [[ -f $model ]] && return
  llama_python || exit
  say "fetching HuggingFaceTB/SmolLM2-135M-Instruct (260 MiB) into $llama_cache"
  "$cache/llama-python/bin/python" - "$llama_cache/smollm2" >&2 <<'PYTHON' || return
import sys
from huggingface_hub import hf_hub_download

try:
    for name in "config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors":
        hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", name, local_dir=sys.argv[1])
except Exception as error:
    sys.exit(f"dev: {type(error).__name__}: {error}")
PYTHON
  llama_need_host 8646
  need_peers
  # The converter has the peers' torch and transformers, and only then these packages.
  "$python" -c 'import glob, runpy, sys
sys.path += glob.glob(sys.argv.pop(1) + "/lib/*/site-packages")
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")' "$cache/llama-python" \
    "$llama_cache/8646/bin/convert_hf_to_gguf.py" "$llama_cache/smollm2" --outtype q8_0 \
    --outfile "$model.part" >"$llama_cache/convert.log" 2>&1 ||
    { tail "$llama_cache/convert.log" >&2 && exit 1; }
  mv "$model.part" "$model"
}

llama_set_up() {
  local version
  for version in "${llama_versions[@]}"; do llama_need_host "$version"; done
  llama_python
  need util-linux-extra:fincore
  want mesa-vulkan-drivers:vulkaninfo
  # It changes daily, so CI does not depend on it.
  llama_debian_host || say "going on without Debian's llama.cpp"
  llama_smollm2 || true
}

llama_test() {
  llama_set_up
  llama_build
  make_scratch
  "$cache/llama-python/bin/python" -m pytest -q -p no:cacheprovider --basetemp "$scratch/tests" \
    tests/llama "$@"
}

llama_lint() {
  llama_headers
  need clang-tidy-19:clang-tidy-19
  make_scratch
  local folder
  for folder in library launcher; do
    printf '#include "%s"\n' "$PWD"/examples/llama-cpp/{"$folder",shared}/*.cpp >"$scratch/$folder.cpp"
  done
  clang-tidy-19 --quiet --config-file=.clang-tidy --header-filter='examples/llama-cpp/.*pp$' \
    "$scratch"/{library,launcher}.cpp tests/llama/*.cpp \
    -- -std=c++20 -Iinclude -Iexamples/llama-cpp -Iexamples/llama-cpp/include \
    -idirafter "${llama_include:-/usr/include}" -DSPILLWAY_LLAMA_LIBDIR='""'
}

llama_demo() {
  llama_need_host "${llama_versions[0]}"
  llama_build
  llama_smollm2 || { say "SmolLM2 cannot be fetched" && exit 1; }
  local words=(--budget "$(($(stat -c %s "$model") / 4))" "$llama_cache/${llama_versions[0]}/bin/llama-cli"
    -m "$model" -c 2048 --temp 0.3)
  [[ -t 0 && $# == 0 ]] || words+=(--single-turn -n 128 -p "${1:-What is the spillway of a dam for?}")
  say "build/spillway-llama ${words[*]}"
  build/spillway-llama "${words[@]}"
}

llama_bench() {
  llama_build
  need fio:fio python3-venv:python3
  llama_debian_host || { echo "SKIPPED: bench llama needs Debian's llama.cpp" && return; }
  python_env llama-bench gguf matplotlib
  make_scratch
  PYTHONPATH=tests/bench:tests/llama "$cache/llama-bench/bin/python" tests/bench/llama/bench_llama.py \
    --build build --dir "$scratch" "$@"
}
