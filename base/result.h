#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <tl/expected.hpp>
#include <utility>

namespace ark {

// The numbers travel on the wire: add at the end and never renumber.
enum class ErrorCode : std::uint16_t {
  kInvalid = 1,       // The request or input is malformed.
  kNotFound = 2,      // The named object does not exist.
  kExists = 3,        // The name or device is taken.
  kBusy = 4,          // Someone else holds the object.
  kFenced = 5,        // A newer writer holds the volume.
  kStale = 6,         // The sender's map, epoch or revision is out of date.
  kBehind = 7,        // The receiver's is; the same request may succeed shortly.
  kNoSpace = 8,       // Nothing was changed.
  kCorrupt = 9,       // Stored or received bytes fail their checksum.
  kIo = 10,           // A device or system call failed.
  kUnavailable = 11,  // A peer cannot be reached or cannot serve yet.
  kTimedOut = 12,
  kUnsupported = 13,  // Unknown format version, protocol version or operation.
  kDenied = 14,
  kReadOnly = 15,
  kOutOfRange = 16,  // Past the end of a volume, or outside its history.
};

// Callers branch on the code; the message is for people.
class Error {
 public:
  Error(ErrorCode code, std::string message) : code_(code), message_(std::move(message)) {}
  // "WHAT: description of errno", with the nearest code.
  static Error FromErrno(int number, std::string_view what);

  ErrorCode code() const { return code_; }
  const std::string& message() const { return message_; }
  // The same error, prefixed with what the caller was doing.
  Error While(std::string_view doing) const;
  // The nearest positive errno.
  int ToErrno() const;

 private:
  ErrorCode code_;
  std::string message_;
};

template <typename T>
class [[nodiscard]] Result : public tl::expected<T, Error> {
 public:
  using tl::expected<T, Error>::expected;
  Result() = default;
  Result(Error error) : tl::expected<T, Error>(tl::unexpect, std::move(error)) {}

  bool Is(ErrorCode code) const { return !this->has_value() && this->error().code() == code; }
};

using Status = Result<void>;

[[noreturn]] void CheckFailed(const char* condition, const char* file, int line);

}  // namespace ark

// For our own bugs only: nothing read from a disk or a peer may trip one. On in every build.
#define ARK_CHECK(condition) \
  (__builtin_expect(!!(condition), 1) ? void() : ::ark::CheckFailed(#condition, __FILE__, __LINE__))

#define ARK_JOIN_INNER(a, b) a##b
#define ARK_JOIN(a, b) ARK_JOIN_INNER(a, b)
#define ARK_TRY_WITH(leave, name, ...) \
  if (auto name = (__VA_ARGS__); !name) leave std::move(name.error())
#define ARK_ASSIGN_WITH(leave, name, target, ...) \
  auto name = (__VA_ARGS__);                      \
  if (!name) leave std::move(name.error());       \
  target = std::move(*name)

// Pass a failed Result to the caller. The CO forms are for coroutines.
#define ARK_TRY(...) ARK_TRY_WITH(return, ARK_JOIN(outcome, __LINE__), __VA_ARGS__)
#define ARK_CO_TRY(...) ARK_TRY_WITH(co_return, ARK_JOIN(outcome, __LINE__), __VA_ARGS__)
#define ARK_ASSIGN(target, ...) \
  ARK_ASSIGN_WITH(return, ARK_JOIN(outcome, __LINE__), target, __VA_ARGS__)
#define ARK_CO_ASSIGN(target, ...) \
  ARK_ASSIGN_WITH(co_return, ARK_JOIN(outcome, __LINE__), target, __VA_ARGS__)
