#include "base/result.h"

#include <array>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <system_error>

namespace ark {
namespace {

// Read in both directions; the first match wins.
constexpr std::array<std::pair<ErrorCode, int>, 16> kErrnos{{
    {ErrorCode::kInvalid, EINVAL},
    {ErrorCode::kNotFound, ENOENT},
    {ErrorCode::kExists, EEXIST},
    {ErrorCode::kBusy, EBUSY},
    {ErrorCode::kFenced, ESTALE},
    {ErrorCode::kNoSpace, ENOSPC},
    {ErrorCode::kNoSpace, EDQUOT},
    {ErrorCode::kUnavailable, ENOTCONN},
    {ErrorCode::kUnavailable, ECONNREFUSED},
    {ErrorCode::kUnavailable, ECONNRESET},
    {ErrorCode::kTimedOut, ETIMEDOUT},
    {ErrorCode::kUnsupported, ENOTSUP},
    {ErrorCode::kDenied, EACCES},
    {ErrorCode::kDenied, EPERM},
    {ErrorCode::kReadOnly, EROFS},
    {ErrorCode::kOutOfRange, ERANGE},
}};

}  // namespace

Error Error::FromErrno(int number, std::string_view what) {
  const std::string cause = std::generic_category().message(number);
  for (const auto& [code, known] : kErrnos) {
    if (known == number) return Error(code, cause).While(what);
  }
  return Error(ErrorCode::kIo, cause).While(what);
}

Error Error::While(std::string_view doing) const {
  return {code_, std::string(doing) + ": " + message_};
}

int Error::ToErrno() const {
  for (const auto& [code, number] : kErrnos) {
    if (code == code_) return number;
  }
  return EIO;
}

void CheckFailed(const char* condition, const char* file, int line) {
  (void)std::fprintf(stderr, "ark: internal check failed at %s:%d: %s\n", file, line, condition);
  std::abort();
}

}  // namespace ark
