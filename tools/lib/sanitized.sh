# shellcheck shell=bash
# What tools/sanitize and tools/fuzz share. Each has a folder inside the usual build folder.

# shellcheck source=tools/lib/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

export ASAN_SYMBOLIZER_PATH=/usr/bin/llvm-symbolizer-19
export UBSAN_OPTIONS=print_stacktrace=1

# prepare_sanitized FOLDER OPTIMIZATION [FLAG...]: AddressSanitizer, UndefinedBehaviorSanitizer and
# the standard library's own bounds checks, each fatal. Sets $build.
prepare_sanitized() {
  build=$build/$1
  "$root/tools/install-packages" build sanitize
  if [[ -f $build/build.ninja ]]; then
    quietly ninja -C "$build" build.ninja
    return
  fi
  say "Configuring $build"
  # The checks of dynamic types add to every virtual call, and the project casts none.
  local flags="-gline-tables-only -fno-sanitize=vptr,function -fno-sanitize-recover=all"
  CC='ccache clang-19' CXX='ccache clang++-19' CC_LD=mold CXX_LD=mold quietly meson setup \
    "$build" "$root" -Db_sanitize=address,undefined -Db_lundef=false -Doptimization="$2" \
    -Ddebug=false -Dwerror=false -Dwarning_level=0 -Dqemu=disabled -Dfio=disabled \
    -Dcpp_args="$flags -D_GLIBCXX_ASSERTIONS ${*:3}"
}
