# shellcheck shell=bash
# What the scripts in tools/ share. They use one build folder, so nothing is compiled twice.
#
# The folder is build/, unless ARK_BUILD_DIR names one, which then keeps the options that it has.

set -euo pipefail

root=$(realpath "$(dirname "${BASH_SOURCE[0]}")/../..")
build=$(realpath -m "${ARK_BUILD_DIR:-$root/build}")

# Debian's programs match Debian's libraries; a Python or protoc from elsewhere may not.
export PATH=/usr/sbin:/usr/bin:/sbin:/bin:$PATH
export PYTHONDONTWRITEBYTECODE=1
# Lets every checkout hit the same ccache entries.
export CCACHE_BASEDIR=$root CCACHE_NOHASHDIR=1

say() { echo "== $*" >&2; }

fail() {
  echo "error: $*" >&2
  exit 1
}

# Prints the comment that opens the calling script, and exits with the given status.
usage() {
  sed -n '2,/^[^#]/s/^# \{0,1\}//p' "$0" >&"$(($1 ? 2 : 1))"
  exit "$1"
}

as_root() {
  if ((EUID == 0)); then
    "$@"
  elif command -v sudo >/dev/null; then
    sudo -- "$@"
  else
    fail "this needs root, and sudo is not installed. As root, run: $*"
  fi
}

# Runs a command, and shows its output only if it fails.
quietly() {
  local output
  output=$("$@" 2>&1) && return
  echo "$output" >&2
  fail "'$*' failed; its output is above."
}

build_option() {
  meson introspect --buildoptions "$build" | python3 -c '
import json, sys
print(*(o["value"] for o in json.load(sys.stdin) if o["name"] in sys.argv[1:]))' "$@"
}

# Installs the build set of packages and the sets given, and configures the build folder.
prepare() {
  "$root/tools/install-packages" build "$@"
  local items=(qemu fio)
  # The guest's packages are no use without its kernel.
  [[ " $* " != *" guest "* ]] || items+=(kernel)
  "$root/tools/fetch-deps" "${items[@]}"
  # Left to themselves these would be left out silently where their headers are missing.
  local features=(qemu fio rados rdma switch ublk vhost-user) feature required=()
  for feature in "${features[@]}"; do required+=("-D$feature=enabled"); done
  if [[ ! -f $build/build.ninja ]]; then
    say "Configuring $build"
    # Line tables give usable backtraces, and compile much faster than full debug information.
    CC='ccache gcc' CXX='ccache g++' CC_LD=mold CXX_LD=mold quietly meson setup "$build" "$root" \
      -Doptimization=2 -Ddebug=false -Dc_args=-g1 -Dcpp_args=-g1 "${required[@]}"
  fi
  # First, since a folder from an older checkout may not know the options yet.
  quietly ninja -C "$build" build.ninja
  if [[ $(build_option "${features[@]}") =~ auto|disabled ]]; then
    quietly meson configure "$build" "${required[@]}"
    quietly ninja -C "$build" build.ninja
  fi
}

# Like prepare, for scripts that must not use a developer's debug or sanitizer build.
prepare_optimised() {
  if [[ -z ${ARK_BUILD_DIR:-} && -f $build/build.ninja ]] &&
    [[ $(build_option optimization) != [23] || $(build_option b_sanitize) != none ]]; then
    build=$root/build-release
  fi
  prepare "$@"
}

compile() { ninja -C "$build" -j "$(nproc)" "$@" >&2; }

# Compiles what gets installed, and no tests.
compile_product() {
  local targets
  mapfile -t targets < <(meson introspect --targets "$build" | python3 -c '
import json, os, sys
for target in json.load(sys.stdin):
    if target["installed"]:
        print(os.path.relpath(target["filename"][0], sys.argv[1]))' "$build")
  say "Building"
  compile "${targets[@]}"
}
