#!/usr/bin/env bash
# Usage: debian_host.sh DIR
# Unpacks the llama.cpp of Debian unstable, which has AVX kernels, into DIR/root. Nothing is
# installed on the system. DIR/run PROGRAM... runs a program on those libraries.
set -euo pipefail
dir=$1
mkdir -p "$dir"/{root,none,lists/partial,cache/archives/partial}
# shellcheck disable=SC2016
mirror=$(apt-get indextargets --no-release-info --format '$(REPO_URI)' 'Created-By: Packages' |
  awk '/\/debian\/$/ && !seen++')
[[ -n $mirror ]] || { echo "apt has no source for Debian itself" >&2 && exit 1; }
echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror sid main" >"$dir/sources.list"
: >"$dir/status"

private_apt() {
  apt-get -qq -o Dir::Etc::SourceList="$dir/sources.list" -o Dir::Etc::SourceParts="$dir/none" \
    -o Dir::State::Lists="$dir/lists" -o Dir::State::status="$dir/status" -o Dir::Cache="$dir/cache" \
    -o Acquire::Languages=none "$@"
}
private_apt update
private_apt install -y --download-only --no-install-recommends \
  llama.cpp-tools llama.cpp-tests libllama-dev libggml-dev
for package in "$dir"/cache/archives/*.deb; do dpkg-deb -x "$package" "$dir/root"; done

# They need their own C library, and ggml looks for its backends in the current folder.
cat >"$dir/run" <<'SCRIPT'
#!/bin/sh
lib=${0%/*}/root/usr/lib/x86_64-linux-gnu
cd "$lib"/ggml/backends0 && exec "$lib/ld-linux-x86-64.so.2" --library-path "$lib:$lib/llama" "$@"
SCRIPT
chmod +x "$dir/run"
