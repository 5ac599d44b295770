#!/bin/sh
# Usage: dead_rank.sh TEST_PROGRAM MPIRUN [FLAGS...]
# One of three ranks is killed in a save. The job must end, and the checkpoint before must load.
program=$(realpath "$1")
shift
scratch=$(mktemp -d "$PWD/spillway-test-XXXXXX") || exit 1
trap 'rm -rf "$scratch"' EXIT
cd "$scratch" || exit 1

output=$("$@" -n 3 "$program" '[dies-in-save]' 2>&1) && echo "the job should have failed" && exit 1
echo "$output"
echo "$output" | grep -q 'this rank dies now' || exit 1
"$@" -n 2 "$program" '[after-death]'
