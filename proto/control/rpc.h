#pragma once

// gRPC without its headers, which dominate compile time: rpc.cc alone includes them, and no service
// stubs are generated. A method is named by its path, such as "/ark.v1.Manager/CreateVolume". An
// Error keeps its code and message across a call. All calls block, and are safe on any thread.

#include <functional>
#include <memory>
#include <string>

#include "base/clock.h"
#include "base/result.h"

namespace google::protobuf {
class MessageLite;
}

namespace ark {

using RpcMessage = google::protobuf::MessageLite;

// Either end of a streaming call. One thread may read while another writes.
class RpcStream {
 public:
  virtual ~RpcStream() = default;
  // Both return false once the call has ended.
  virtual bool Read(RpcMessage& message) = 0;
  virtual bool Write(const RpcMessage& message) = 0;
  // From any thread: ends the call, and wakes its reader and writer.
  virtual void Cancel() = 0;
  virtual bool cancelled() const = 0;
};

// Destroying it cancels the call.
class RpcClientStream : public RpcStream {
 public:
  virtual void WritesDone() = 0;
  // How the call ended, after Read() returned false.
  virtual Status Finish() = 0;
};

class RpcChannel {
 public:
  // Connects when needed, and reconnects promptly. Never uses a proxy.
  static std::shared_ptr<RpcChannel> To(const std::string& address);
  virtual ~RpcChannel() = default;

  // kUnavailable at once if nothing listens.
  virtual Status Call(const char* method, const RpcMessage& request, RpcMessage& response,
                      Duration limit) = 0;
  virtual std::unique_ptr<RpcClientStream> Open(const char* method) = 0;
};

// Each call has a thread. Destroying the server cancels the calls, and waits for their handlers.
class RpcServer {
 public:
  static std::unique_ptr<RpcServer> Create();
  virtual ~RpcServer() = default;

  virtual void AddStream(const char* method, std::function<Status(RpcStream&)> handler) = 0;
  // `handler` is Result<Response>(const Request&).
  template <typename Request, typename Handler>
  void AddUnary(const char* method, Handler handler) {
    AddStream(method, [handler = std::move(handler)](RpcStream& call) -> Status {
      Request request;
      if (!call.Read(request)) return Error(ErrorCode::kInvalid, "the request is malformed");
      ARK_ASSIGN(const auto response, handler(request));
      call.Write(response);
      return {};
    });
  }
  // Returns the address, with the port that was chosen if 0 was asked for.
  virtual Result<std::string> Start(const std::string& address) = 0;
};

}  // namespace ark
