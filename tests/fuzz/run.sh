#!/usr/bin/env bash
# Usage: run.sh [SECONDS [TARGET...]]
# Fuzzes each reader under ASan and UBSan. An input fails if it takes 10 s or asks for 64 MiB at
# once, or if the process passes 1 GiB. The corpus and any failing input stay in build-fuzz/.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
root=${here%/tests/fuzz}
seconds=${1:-60}
[[ $seconds =~ ^[1-9][0-9]*$ ]] || { echo "usage: ./dev fuzz [SECONDS [TARGET...]]" >&2 && exit 2; }
targets=("${@:2}")
((${#targets[@]})) || targets=(safetensors gguf index manifest trace plan)

mkdir -p "$root/build-fuzz"
cd "$root/build-fuzz"
# Optimizing takes longer than a short run.
level=$((seconds >= 60 ? 1 : 0))
if [[ ! -x readers-O$level || -n $(find "$root/include" "$here/readers.cpp" -newer "readers-O$level") ]]; then
  clang++-19 -std=c++20 "-O$level" -gline-tables-only -Wall -Wextra -Werror -D_GLIBCXX_ASSERTIONS \
    -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all \
    -DSPILLWAY_TESTS_DIR="\"$root/tests\"" -I "$root/include" "$here/readers.cpp" -o "readers-O$level"
fi

# Catching use after return makes each exception very slow.
export ASAN_OPTIONS=quarantine_size_mb=32:detect_stack_use_after_return=0
for target in "${targets[@]}"; do
  mkdir -p "$target/corpus"
  (
    cd "$target"
    SPILLWAY_FUZZ_TARGET=$target "../readers-O$level" -print_funcs=0 \
      -max_total_time="$seconds" -timeout=10 -rss_limit_mb=1024 -malloc_limit_mb=64 -max_len=4096 \
      -dict="$here/words.dict" corpus "$here/seeds/$target" >log 2>&1 ||
      { tail -n 60 log && echo "FAILED $target: the input is in build-fuzz/$target" && exit 1; }
    echo "ok $target: $(tail -n 1 log)"
  )
done
