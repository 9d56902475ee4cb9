#pragma once

// gRPC without its headers, which dominate compile time: only rpc*.cc include them, and no service
// stubs are generated. A method is named by its path, such as "/ark.v1.Manager/CreateVolume". An
// Error keeps its code and message across a call. All calls block, and are safe on any thread.
//
// In a process that has a credential, every channel and server speaks mutual TLS with it. One that
// has none listens only on loopback or a unix socket, and takes each caller for every member.

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "base/clock.h"
#include "base/result.h"
#include "proto/control/roles.h"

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

// Paths of PEM files, read at each reconnection.
struct TlsFiles {
  std::string authority{};    // Empty for no TLS.
  std::string certificate{};  // With `key`; both empty if the server asks for none.
  std::string key{};
  std::string server_name{};  // If its certificate does not name the address.
};

struct ChannelOptions {
  Role server = Role::kNobody;  // It must have one of these.
  // For a server outside the cluster, instead of `server` and this process's credential.
  std::optional<TlsFiles> foreign{};
  // A trickle of small messages for ever. It does without gRPC's probing for bandwidth, whose pings
  // cost an idle cluster more than the heartbeats themselves.
  bool standing = false;
  std::vector<std::pair<std::string, std::string>> metadata{};  // Sent with each call.
};

class RpcChannel {
 public:
  // Connects when needed, and reconnects promptly. Never uses a proxy. `address` is HOST:PORT,
  // unix:PATH or xds:///NAME.
  static std::shared_ptr<RpcChannel> To(const std::string& address, ChannelOptions options);
  static std::shared_ptr<RpcChannel> To(const std::string& address, Role server) {
    return To(address, ChannelOptions{.server = server});
  }
  virtual ~RpcChannel() = default;

  // kUnavailable at once if nothing listens.
  virtual Status Call(const char* method, const RpcMessage& request, RpcMessage& response,
                      Duration limit) = 0;
  virtual std::unique_ptr<RpcClientStream> Open(const char* method) = 0;
};

// The server's end of a call.
class RpcCall : public RpcStream {
 public:
  virtual const Identity& caller() const = 0;
  // Puts the call in the audit log, with its caller and outcome, once the handler has returned.
  // `act` is such as "remove volume 'db'". A call that ends with kDenied goes there unasked.
  virtual void Audit(std::string act) = 0;
};

struct ServerOptions {
  bool standing = false;  // As for a channel.
  int request_bytes_max = 4 << 20;
  // A certificate in PEM. Whoever has its key is Role::kStoreAdministrator here.
  std::string store_administrator{};
  // No TLS, and so only on loopback or a unix socket. Every caller is Role::kReadOnly.
  bool anonymous = false;
};

// Each call has a thread. Destroying the server cancels the calls, and waits for their handlers.
class RpcServer {
 public:
  static std::unique_ptr<RpcServer> Create(ServerOptions options = {});
  virtual ~RpcServer() = default;

  // A caller that has none of `callers` is refused before `handler` runs.
  virtual void AddStream(const char* method, Role callers,
                         std::function<Status(RpcCall&)> handler) = 0;
  // `handler` is Result<Response>(const Request&), and may take the RpcCall& too.
  template <typename Request, typename Handler>
  void AddUnary(const char* method, Role callers, Handler handler) {
    AddStream(method, callers, [handler = std::move(handler)](RpcCall& call) -> Status {
      Request request;
      if (!call.Read(request)) return Error(ErrorCode::kInvalid, "the request is malformed");
      const auto response = [&] {
        if constexpr (requires { handler(request, call); }) {
          return handler(request, call);
        } else {
          return handler(request);
        }
      }();
      if (!response) return response.error();
      call.Write(*response);
      return {};
    });
  }
  // Returns the address, with the port that was chosen if 0 was asked for.
  virtual Result<std::string> Start(const std::string& address) = 0;
};

}  // namespace ark
