#include <fmt/core.h>
#include <google/protobuf/message_lite.h>
#include <grpc/grpc_security.h>
#include <grpcpp/impl/codegen/proto_utils.h>
#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>
#include <grpcpp/server_context.h>
#include <grpcpp/support/method_handler.h>
#include <grpcpp/support/sync_stream.h>

#include <charconv>
#include <mutex>

#include "proto/access/credentials.h"
#include "proto/control/audit_log.h"
#include "proto/control/gatekeeper.h"
#include "proto/control/rpc.h"
#include "proto/control/rpc_internal.h"
#include "proto/versions.h"

namespace ark {
namespace {

using rpc_internal::kCodePrefix;
using rpc_internal::kKeepaliveMs;
using rpc_internal::kVersionKey;
using rpc_internal::kVersionsKey;

// Every call has a thread, so this bounds what a flood of calls can take.
constexpr int kServerThreadsMax = 16384;
// Past this, gRPC turns new connections away and cancels calls.
constexpr std::size_t kBufferBytesMax = std::size_t{2} << 30;
constexpr int kHandshakeLimitMs = 10'000;

// A caller that names none, such as a general gRPC tool, is taken to speak the first.
Status AnswerVersions(grpc::ServerContext& context) {
  VersionRange offered;
  const auto& metadata = context.client_metadata();
  if (const auto found = metadata.find(kVersionsKey); found != metadata.end()) {
    const char* end = found->second.end();
    auto parsed = std::from_chars(found->second.begin(), end, offered.oldest);
    const bool dash = parsed.ec == std::errc() && parsed.ptr != end && *parsed.ptr == '-';
    if (dash) parsed = std::from_chars(parsed.ptr + 1, end, offered.newest);
    if (!dash || parsed.ec != std::errc() || parsed.ptr != end || offered.oldest > offered.newest) {
      return Error(ErrorCode::kInvalid, fmt::format("{} is not OLDEST-NEWEST", kVersionsKey));
    }
  }
  ARK_ASSIGN(const std::uint64_t version,
             AgreeOnVersion("the control protocol", offered, kControlVersions));
  context.AddInitialMetadata(kVersionKey, std::to_string(version));
  return {};
}

grpc::Status ToGrpc(const Status& status) {
  if (status) return grpc::Status::OK;
  return {grpc::StatusCode::ABORTED, status.error().message().substr(0, 2000),
          fmt::format("{}{}", kCodePrefix, static_cast<int>(status.error().code()))};
}

// Mutual TLS with whatever credential the process has at each handshake. gRPC's own reloading would
// read the files every second.
class MemberSecurity final : public grpc::ServerCredentials {
 public:
  explicit MemberSecurity(std::string extra_root) : extra_root_(std::move(extra_root)) {}
  void SetAuthMetadataProcessor(
      const std::shared_ptr<grpc::AuthMetadataProcessor>& /*processor*/) override {}

 private:
  static grpc_ssl_certificate_config_reload_status Fetch(
      void* context, grpc_ssl_server_certificate_config** config) {
    auto& self = *static_cast<MemberSecurity*>(context);
    const std::scoped_lock lock(self.mutex_);
    const auto own = OwnCredential();
    if (own->key == self.key_) return GRPC_SSL_CERTIFICATE_CONFIG_RELOAD_UNCHANGED;
    self.key_ = own->key;
    const grpc_ssl_pem_key_cert_pair pair{own->key.c_str(), own->certificate.c_str()};
    *config = grpc_ssl_server_certificate_config_create((own->authority + self.extra_root_).c_str(),
                                                        &pair, 1);
    return GRPC_SSL_CERTIFICATE_CONFIG_RELOAD_NEW;
  }

  int AddPortToServer(const std::string& address, grpc_server* server) override {
    grpc_server_credentials* credentials = grpc_ssl_server_credentials_create_with_options(
        grpc_ssl_server_credentials_create_options_using_config_fetcher(
            GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY, Fetch, this));
    const int port = grpc_server_add_http2_port(server, address.c_str(), credentials);
    grpc_server_credentials_release(credentials);
    return port;
  }

  const std::string extra_root_;
  std::mutex mutex_;
  std::string key_;  // Of the certificate that gRPC has.
};

using RawStream = grpc::ServerReaderWriter<RpcMessage, RpcMessage>;

class ServerCall final : public RpcCall {
 public:
  ServerCall(grpc::ServerContext& context, RawStream& stream, Identity caller)
      : context_(context), stream_(stream), caller_(std::move(caller)) {}
  bool Read(RpcMessage& message) override { return stream_.Read(&message); }
  bool Write(const RpcMessage& message) override { return stream_.Write(message); }
  void Cancel() override { context_.TryCancel(); }
  bool cancelled() const override { return context_.IsCancelled(); }
  const Identity& caller() const override { return caller_; }
  void Audit(std::string act) override { act_ = std::move(act); }

  void Conclude(const char* method, const Status& outcome, bool refused) const {
    // At kBehind nothing was done, and the caller asks again.
    if (!refused && (act_.empty() || outcome.Is(ErrorCode::kBehind))) return;
    apb::AuditEntry entry;
    entry.set_time_ns(SystemClock().WallNow().time_since_epoch().count());
    entry.set_caller(caller_.name);
    entry.set_role(NameOf(caller_.role, ","));
    entry.set_serial(fmt::format("{:016x}", caller_.serial));
    entry.set_address(context_.peer());
    entry.set_act(act_.empty() ? method : act_);
    entry.set_outcome(refused ? "refused" : (outcome ? "done" : "failed"));
    if (!outcome) entry.set_error(outcome.error().message());
    WriteAudit(entry);
  }

 private:
  grpc::ServerContext& context_;
  RawStream& stream_;
  const Identity caller_;
  std::string act_;
};

class GrpcServer final : public RpcServer, private grpc::Service {
 public:
  explicit GrpcServer(ServerOptions options)
      : options_(std::move(options)), gatekeeper_(options_.store_administrator) {}
  ~GrpcServer() override {
    if (server_) server_->Shutdown(std::chrono::system_clock::now());
  }

  void AddStream(const char* method, Role callers,
                 std::function<Status(RpcCall&)> handler) override {
    auto run = [method, callers, handler = std::move(handler)](
                   GrpcServer* self, grpc::ServerContext* context, RawStream* raw) {
      return ToGrpc(self->Serve(method, callers, handler, *context, *raw));
    };
    AddMethod(new grpc::internal::RpcServiceMethod(
        method, grpc::internal::RpcMethod::BIDI_STREAMING,
        new grpc::internal::BidiStreamingHandler<GrpcServer, RpcMessage, RpcMessage>(run, this)));
  }

  Result<std::string> Start(const std::string& address) override {
    const std::size_t colon = address.rfind(':');
    if (colon == std::string::npos) {
      return Error(ErrorCode::kInvalid, fmt::format("address '{}' is not HOST:PORT", address));
    }
    const bool on_path = address.starts_with("unix:");
    secure_ = !options_.anonymous && OwnCredential() != nullptr;
    if (!secure_ && !on_path && !IsLoopback(address)) {
      return Error(ErrorCode::kInvalid,
                   fmt::format("cannot listen on {}: {}", address,
                               options_.anonymous
                                   ? "this port checks no callers, and so must be on loopback"
                                   : "this host has no credentials with which to check its "
                                     "callers; run 'ark cluster init' or 'ark node join' first"));
    }
    if (!options_.anonymous) {
      AddUnary<apb::AuditRequest>(
          kReadAuditMethod, Role::kAdministrator | Role::kReadOnly | Role::kStoreAdministrator,
          [](const apb::AuditRequest& request) -> Result<apb::AuditReply> {
            return ReadAudit(request);
          });
    }
    security_ = secure_ ? std::make_shared<MemberSecurity>(options_.store_administrator)
                        : grpc::InsecureServerCredentials();
    grpc::ResourceQuota quota;
    quota.SetMaxThreads(kServerThreadsMax).Resize(kBufferBytesMax);
    grpc::ServerBuilder builder;
    int port = 0;
    builder.AddListeningPort(address, security_, &port)
        .SetResourceQuota(quota)
        .SetMaxReceiveMessageSize(options_.request_bytes_max)
        .AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0)
        .AddChannelArgument(GRPC_ARG_SERVER_HANDSHAKE_TIMEOUT_MS, kHandshakeLimitMs)
        // Above the limit for a holder, whose refusal says more than a stalled stream.
        .AddChannelArgument(GRPC_ARG_MAX_CONCURRENT_STREAMS,
                            static_cast<int>(2 * Gatekeeper::kCallsPerHolderMax))
        .AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS, kKeepaliveMs)
        .AddChannelArgument(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, kKeepaliveMs)
        .AddChannelArgument(GRPC_ARG_HTTP2_MAX_PING_STRIKES, 0)
        .AddChannelArgument(GRPC_ARG_HTTP2_BDP_PROBE, options_.standing ? 0 : 1)
        .RegisterService(this);
    server_ = builder.BuildAndStart();
    if (!server_ || port == 0) {
      return Error(ErrorCode::kUnavailable,
                   fmt::format("cannot listen on {}: it is in use, or not an address of this host",
                               address));
    }
    return on_path ? address : fmt::format("{}:{}", address.substr(0, colon), port);
  }

 private:
  Result<Identity> CallerOf(const grpc::ServerContext& context) {
    if (!secure_) {
      return Identity{"anonymous", options_.anonymous ? Role::kReadOnly : Role::kAnyMember};
    }
    const auto found = context.auth_context()->FindPropertyValues(GRPC_X509_PEM_CERT_PROPERTY_NAME);
    if (found.empty()) return Error(ErrorCode::kDenied, "the caller has no certificate");
    return gatekeeper_.Identify({found[0].data(), found[0].size()});
  }

  Status Serve(const char* method, Role callers, const std::function<Status(RpcCall&)>& handler,
               grpc::ServerContext& context, RawStream& raw) {
    ARK_ASSIGN(Identity caller, CallerOf(context));
    ARK_TRY(AnswerVersions(context));
    if (secure_ && options_.standing) {
      context.AddInitialMetadata(rpc_internal::kRevisionKey,
                                 std::to_string(OwnCredential()->revision()));
    }
    ServerCall call(context, raw, std::move(caller));
    Status outcome = gatekeeper_.Enter(call, callers);
    const bool entered = outcome.has_value();
    if (entered) {
      outcome = handler(call);
      gatekeeper_.Leave(call);
    }
    call.Conclude(method, outcome, !entered || outcome.Is(ErrorCode::kDenied));
    return outcome;
  }

  const ServerOptions options_;
  Gatekeeper gatekeeper_;
  bool secure_ = false;
  std::shared_ptr<grpc::ServerCredentials> security_;
  std::unique_ptr<grpc::Server> server_;
};

}  // namespace

std::unique_ptr<RpcServer> RpcServer::Create(ServerOptions options) {
  rpc_internal::PrepareGrpc();
  return std::make_unique<GrpcServer>(std::move(options));
}

}  // namespace ark
