#include "client/rados/library.h"

#include <dlfcn.h>
#include <fmt/core.h>

#include <cerrno>
#include <mutex>

namespace ark::ceph {
namespace {

Library& Loaded() {
  static Library library;
  return library;
}

template <typename Function>
void Find(void* handle, const char* name, Function& function, const char*& missing) {
  function = reinterpret_cast<Function>(dlsym(handle, name));
  if (function == nullptr) missing = name;
}

}  // namespace

Status LoadRados() {
  static std::mutex mutex;
  static bool loaded = false;
  const std::scoped_lock lock(mutex);
  if (loaded) return {};
  void* handle = dlopen("librados.so.2", RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE);
  if (handle == nullptr) {
    return Error(ErrorCode::kUnsupported,
                 fmt::format("a pool in Ceph needs librados; install librados2 ({})", dlerror()));
  }
  const char* missing = nullptr;
#define ARK_RADOS_FIND(name) Find(handle, "rados_" #name, Loaded().name, missing);
  ARK_RADOS_FUNCTIONS(ARK_RADOS_FIND)
#undef ARK_RADOS_FIND
  if (missing != nullptr) {
    return Error(ErrorCode::kUnsupported,
                 fmt::format("this librados lacks {}; install that of Ceph 16 or later", missing));
  }
  loaded = true;
  return {};
}

const Library& Rados() { return Loaded(); }

Error RadosError(int result, std::string_view what) {
  switch (-result) {
    case ESHUTDOWN:
      return {ErrorCode::kFenced,
              fmt::format("{}: Ceph has shut this client out; the volume has been taken over by "
                          "another writer, or removed",
                          what)};
    case EPERM:
    case EACCES:
      return {ErrorCode::kDenied,
              fmt::format("{}: Ceph denies it; check this host's key and its capabilities with "
                          "`ceph auth get`",
                          what)};
    case ENOSPC:
    case EDQUOT:
      return {ErrorCode::kNoSpace, fmt::format("{}: the Ceph pool is full", what)};
    case ETIMEDOUT:
      return {ErrorCode::kTimedOut,
              fmt::format("{}: Ceph does not answer; see `ceph status`", what)};
    default:
      return {ErrorCode::kIo, Error::FromErrno(-result, what).message()};
  }
}

}  // namespace ark::ceph
