#!/bin/sh
# Usage: must_not_compile.sh SOURCE COMPILER [FLAGS...]
# Each line of SOURCE that ends in "// error: TEXT" is a misuse, which must fail with that text.
source=$1
shift
if output=$("$@" -std=c++20 -fsyntax-only -x c++ "$source" 2>&1); then
  echo "$source compiled"
  exit 1
fi
sed -n 's|.*// error: ||p' "$source" | while read -r text; do
  # The compiler also quotes the source, which does not count.
  if ! echo "$output" | grep -E 'error: .*(static assertion|static_assert) failed' | grep -qF "$text"; then
    echo "$output"
    echo "no error says: $text"
    exit 1
  fi
done
