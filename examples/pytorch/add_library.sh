#!/bin/sh
# Puts what the package takes from the rest of the repository into its sdist.
set -eu
repository=$MESON_PROJECT_SOURCE_ROOT/../..
cd "$MESON_PROJECT_DIST_ROOT"
rm -f subprojects
mkdir include subprojects
cp -R "$repository/include/spillway" include
cp -R "$repository"/subprojects/*.wrap "$repository/subprojects/packagefiles" subprojects
cp "$repository/LICENSE" .
