#!/bin/sh
# Usage: dead_rank.sh TEST_PROGRAM MPIRUN [FLAGS...]
# One of three ranks is killed in a collective. Nothing may hang: meson's timeout judges that.
program=$1
shift

output=$("$@" -n 3 "$program" '[dies]' 2>&1) && echo "the job should have failed" && exit 1
echo "$output"
echo "$output" | grep -q 'this rank dies now' || exit 1

# Where the launcher lets the others live, each must get an error of its own.
if ! "$@" --help all 2>&1 | grep -q enable-recovery; then
  echo "SKIPPED: survivors of a dead rank: this mpirun has no --enable-recovery"
  exit 0
fi
output=$("$@" --enable-recovery -n 3 "$program" '[dies]' 2>&1)
echo "$output"
echo "$output" | grep -q 'this rank dies now' && [ "$(echo "$output" | grep -c 'survivor: ')" -eq 2 ]
