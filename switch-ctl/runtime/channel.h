#pragma once

// A gRPC connection to a switch. It is apart from proto/control/rpc.h because P4Runtime gives
// gRPC's status codes and details meanings of its own, and a switch takes no keepalive pings.
// Calls block, and are safe on any thread.

#include <cstdint>
#include <functional>
#include <memory>
#include <string>

#include "base/result.h"
#include "switch-ctl/runtime/reconciler.h"

namespace google::protobuf {
class MessageLite;
}

namespace ark {

// gRPC's numbers, which P4Runtime also uses inside its messages.
enum class SwitchCode : std::int32_t {
  kOk = 0,
  kUnknown = 2,
  kDeadlineExceeded = 4,
  kNotFound = 5,
  kAlreadyExists = 6,
  kPermissionDenied = 7,
  kFailedPrecondition = 9,
  kUnavailable = 14,
};

struct SwitchAnswer {
  SwitchCode code = SwitchCode::kOk;
  std::string message;
  std::string details;

  bool ok() const { return code == SwitchCode::kOk; }
  // With the code's name. Never kBusy, kNoSpace or kInvalid, which a Reconciler's caller acts on.
  Error ToError() const;
};

class SwitchChannel {
 public:
  using Message = google::protobuf::MessageLite;

  // One thread may read while another writes.
  class Stream {
   public:
    virtual ~Stream() = default;
    virtual bool Read(Message& message) = 0;
    virtual bool Write(const Message& message) = 0;
    virtual void Cancel() = 0;
    // Once, after Read() returned false.
    virtual SwitchAnswer Finish() = 0;
  };

  // Reads the TLS files. It connects at the first call.
  static Result<std::unique_ptr<SwitchChannel>> To(const SwitchOptions& options);
  virtual ~SwitchChannel() = default;

  virtual SwitchAnswer Call(const char* method, const Message& request, Message& response,
                            Duration limit) = 0;
  // Calls `each` whenever `response` has been filled anew, until it returns false.
  virtual SwitchAnswer CallForMany(const char* method, const Message& request, Message& response,
                                   Duration limit, const std::function<bool()>& each) = 0;
  virtual std::unique_ptr<Stream> Open(const char* method) = 0;
};

// A certificate, a key or a program.
Result<std::string> ReadSwitchFile(const std::string& path);

}  // namespace ark
