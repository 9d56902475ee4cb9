#include "proto/control/rpc.h"

#include <absl/synchronization/mutex.h>
#include <fmt/core.h>
#include <google/protobuf/message_lite.h>
#include <grpc/support/log.h>
#include <grpcpp/channel.h>
#include <grpcpp/client_context.h>
#include <grpcpp/create_channel.h>
#include <grpcpp/impl/codegen/client_unary_call.h>
#include <grpcpp/impl/codegen/proto_utils.h>
#include <grpcpp/security/credentials.h>
#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>
#include <grpcpp/server_context.h>
#include <grpcpp/support/method_handler.h>
#include <grpcpp/support/sync_stream.h>

#include <atomic>
#include <charconv>
#include <cstdlib>
#include <mutex>
#include <optional>

#include "base/log.h"
#include "proto/versions.h"

namespace ark {
namespace {

using grpc::internal::RpcMethod;

constexpr int kMessageBytesMax = 64 << 20;
// Every call has a thread, so this bounds what a flood of calls can take.
constexpr int kServerThreadsMax = 16384;
// A peer that vanishes without a reset is given up after twice this.
constexpr int kKeepaliveMs = 20'000;
constexpr int kConnectLimitMs = 3000;
// Our error code travels in the status details, after this.
constexpr std::string_view kCodePrefix = "ark:";
// Metadata. A call has "OLDEST-NEWEST", which etcd ignores, and its answer the version agreed on.
constexpr const char* kVersionsKey = "ark-versions";
constexpr const char* kVersionKey = "ark-version";

void OfferVersions(grpc::ClientContext& context) {
  context.AddMetadata(kVersionsKey,
                      fmt::format("{}-{}", kControlVersions.oldest, kControlVersions.newest));
}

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

void PrepareGrpc() {
  static std::once_flag once;
  std::call_once(once, [] {
    gpr_set_log_function(
        [](gpr_log_func_args* line) { Log(LogLevel::kDebug, "grpc: {}", line->message); });
    // Debian builds this debugging aid in, and it makes each of gRPC's locks dear.
    absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
    // Never undone: shutting gRPC down with its last channel costs every command time.
    grpc_init();
  });
}

grpc::Status ToGrpc(const Status& status) {
  if (status) return grpc::Status::OK;
  return {grpc::StatusCode::ABORTED, status.error().message().substr(0, 2000),
          fmt::format("{}{}", kCodePrefix, static_cast<int>(status.error().code()))};
}

ErrorCode NearestCode(grpc::StatusCode code) {
  switch (code) {
    case grpc::StatusCode::DEADLINE_EXCEEDED:
      return ErrorCode::kTimedOut;
    case grpc::StatusCode::UNIMPLEMENTED:
      return ErrorCode::kUnsupported;
    case grpc::StatusCode::INVALID_ARGUMENT:
      return ErrorCode::kInvalid;
    case grpc::StatusCode::NOT_FOUND:
      return ErrorCode::kNotFound;
    case grpc::StatusCode::OUT_OF_RANGE:
      return ErrorCode::kOutOfRange;
    case grpc::StatusCode::RESOURCE_EXHAUSTED:
      return ErrorCode::kNoSpace;
    case grpc::StatusCode::PERMISSION_DENIED:
    case grpc::StatusCode::UNAUTHENTICATED:
      return ErrorCode::kDenied;
    default:
      return ErrorCode::kUnavailable;
  }
}

Status FromGrpc(const grpc::Status& status, const std::string& address) {
  if (status.ok()) return {};
  const std::string details = status.error_details();
  if (details.starts_with(kCodePrefix)) {
    std::uint16_t code = 0;
    std::from_chars(details.data() + kCodePrefix.size(), details.data() + details.size(), code);
    if (code != 0) return Error(static_cast<ErrorCode>(code), status.error_message());
  }
  std::string cause = status.error_message();
  if (cause.find("Connection refused") != std::string::npos) cause = "connection refused";
  if (status.error_code() == grpc::StatusCode::UNIMPLEMENTED) {
    cause = "it does not know this request, so it is of an older release or another kind";
  }
  if (status.error_code() == grpc::StatusCode::DEADLINE_EXCEEDED) cause = "no answer in time";
  return Error(NearestCode(status.error_code()), fmt::format("{}: {}", address, cause));
}

class ClientStream final : public RpcClientStream {
 public:
  ClientStream(std::shared_ptr<grpc::Channel> channel, std::string address, const char* method)
      : channel_(std::move(channel)), address_(std::move(address)) {
    OfferVersions(context_);
    stream_.reset(grpc::internal::ClientReaderWriterFactory<RpcMessage, RpcMessage>::Create(
        channel_.get(), RpcMethod(method, RpcMethod::BIDI_STREAMING), &context_));
  }
  ~ClientStream() override {
    if (outcome_) return;
    context_.TryCancel();
    (void)stream_->Finish();
  }

  bool Read(RpcMessage& message) override { return stream_->Read(&message); }
  bool Write(const RpcMessage& message) override { return stream_->Write(message); }
  void Cancel() override {
    cancelled_ = true;
    context_.TryCancel();
  }
  bool cancelled() const override { return cancelled_; }
  void WritesDone() override { stream_->WritesDone(); }
  Status Finish() override {
    if (!outcome_) outcome_ = FromGrpc(stream_->Finish(), address_);
    return *outcome_;
  }

 private:
  std::shared_ptr<grpc::Channel> channel_;
  std::string address_;
  grpc::ClientContext context_;
  std::unique_ptr<grpc::ClientReaderWriter<RpcMessage, RpcMessage>> stream_;
  std::atomic<bool> cancelled_ = false;
  std::optional<Status> outcome_;
};

class Channel final : public RpcChannel {
 public:
  Channel(std::string address, const ChannelOptions& options)
      : address_(std::move(address)), bulk_(!options.standing) {}

  Status Call(const char* method, const RpcMessage& request, RpcMessage& response,
              Duration limit) override {
    grpc::ClientContext context;
    OfferVersions(context);
    context.set_deadline(std::chrono::system_clock::now() + limit);
    const std::shared_ptr<grpc::Channel> channel = Usable();
    return FromGrpc(
        grpc::internal::BlockingUnaryCall(channel.get(), RpcMethod(method, RpcMethod::NORMAL_RPC),
                                          &context, request, &response),
        address_);
  }

  std::unique_ptr<RpcClientStream> Open(const char* method) override {
    return std::make_unique<ClientStream>(Usable(), address_, method);
  }

 private:
  // A channel that has failed refuses calls until its own retry succeeds, which nothing drives
  // between blocking calls. A new one connects at once.
  std::shared_ptr<grpc::Channel> Usable() {
    const std::lock_guard lock(mutex_);
    if (channel_ && channel_->GetState(false) != GRPC_CHANNEL_TRANSIENT_FAILURE) return channel_;
    grpc::ChannelArguments arguments;
    arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
    arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
    arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
    arguments.SetInt(GRPC_ARG_HTTP2_BDP_PROBE, bulk_ ? 1 : 0);
    arguments.SetInt(GRPC_ARG_ENABLE_CHANNELZ, 0);
    arguments.SetInt(GRPC_ARG_SERVICE_CONFIG_DISABLE_RESOLUTION, 1);
    // Despite its name, the limit for connecting, and so for how long Open() can block.
    arguments.SetInt(GRPC_ARG_MIN_RECONNECT_BACKOFF_MS, kConnectLimitMs);
    arguments.SetInt(GRPC_ARG_KEEPALIVE_TIME_MS, kKeepaliveMs);
    arguments.SetInt(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, kKeepaliveMs);
    arguments.SetMaxReceiveMessageSize(kMessageBytesMax);
    channel_ = grpc::CreateCustomChannel(address_, grpc::InsecureChannelCredentials(), arguments);
    return channel_;
  }

  const std::string address_;
  const bool bulk_;
  std::mutex mutex_;
  std::shared_ptr<grpc::Channel> channel_;
};

using RawServerStream = grpc::ServerReaderWriter<RpcMessage, RpcMessage>;

class ServerStream final : public RpcCall {
 public:
  ServerStream(grpc::ServerContext& context, RawServerStream& stream)
      : context_(context), stream_(stream) {}
  bool Read(RpcMessage& message) override { return stream_.Read(&message); }
  bool Write(const RpcMessage& message) override { return stream_.Write(message); }
  void Cancel() override { context_.TryCancel(); }
  bool cancelled() const override { return context_.IsCancelled(); }
  const Identity& caller() const override { return caller_; }
  void Audit(std::string act) override { Log(LogLevel::kInfo, "audit: {}", act); }

 private:
  const Identity caller_{.role = Role::kAnyMember};
  grpc::ServerContext& context_;
  RawServerStream& stream_;
};

class Server final : public RpcServer, private grpc::Service {
 public:
  explicit Server(bool bulk) : bulk_(bulk) {}
  ~Server() override {
    if (server_) server_->Shutdown(std::chrono::system_clock::now());
  }

  void AddStream(const char* method, Role /*callers*/,
                 std::function<Status(RpcCall&)> handler) override {
    auto run = [handler = std::move(handler)](Server* /*self*/, grpc::ServerContext* context,
                                              RawServerStream* raw) {
      if (const Status agreed = AnswerVersions(*context); !agreed) return ToGrpc(agreed);
      ServerStream stream(*context, *raw);
      return ToGrpc(handler(stream));
    };
    AddMethod(new grpc::internal::RpcServiceMethod(
        method, RpcMethod::BIDI_STREAMING,
        new grpc::internal::BidiStreamingHandler<Server, RpcMessage, RpcMessage>(run, this)));
  }

  Result<std::string> Start(const std::string& address) override {
    const std::size_t colon = address.rfind(':');
    if (colon == std::string::npos) {
      return Error(ErrorCode::kInvalid, fmt::format("address '{}' is not HOST:PORT", address));
    }
    grpc::ResourceQuota quota;
    quota.SetMaxThreads(kServerThreadsMax);
    grpc::ServerBuilder builder;
    int port = 0;
    builder.AddListeningPort(address, grpc::InsecureServerCredentials(), &port)
        .SetResourceQuota(quota)
        .SetMaxReceiveMessageSize(kMessageBytesMax)
        .AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0)
        .AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS, kKeepaliveMs)
        .AddChannelArgument(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, kKeepaliveMs)
        .AddChannelArgument(GRPC_ARG_HTTP2_MAX_PING_STRIKES, 0)
        .AddChannelArgument(GRPC_ARG_HTTP2_BDP_PROBE, bulk_ ? 1 : 0)
        .RegisterService(this);
    server_ = builder.BuildAndStart();
    if (!server_ || port == 0) {
      return Error(ErrorCode::kUnavailable,
                   fmt::format("cannot listen on {}: it is in use, or not an address of this host",
                               address));
    }
    return fmt::format("{}:{}", address.substr(0, colon), port);
  }

 private:
  const bool bulk_;
  std::unique_ptr<grpc::Server> server_;
};

}  // namespace

std::shared_ptr<RpcChannel> RpcChannel::To(const std::string& address, ChannelOptions options) {
  PrepareGrpc();
  return std::make_shared<Channel>(address, options);
}

std::unique_ptr<RpcServer> RpcServer::Create(ServerOptions options) {
  PrepareGrpc();
  return std::make_unique<Server>(!options.standing);
}

}  // namespace ark
