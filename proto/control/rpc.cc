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
#include <grpcpp/security/tls_credentials_options.h>
#include <grpcpp/support/sync_stream.h>

#include <atomic>
#include <charconv>
#include <cstdlib>
#include <mutex>
#include <optional>

#include "base/log.h"
#include "proto/control/credential.h"
#include "proto/control/rpc_internal.h"
#include "proto/versions.h"

namespace ark {
namespace {

using grpc::internal::RpcMethod;

using rpc_internal::kCodePrefix;
using rpc_internal::kKeepaliveMs;
using rpc_internal::kVersionsKey;
namespace tls = grpc::experimental;

constexpr int kAnswerBytesMax = 64 << 20;
constexpr int kConnectLimitMs = 3000;

void AddMetadata(grpc::ClientContext& context, const ChannelOptions& options) {
  for (const auto& [key, value] : options.metadata) context.AddMetadata(key, value);
  context.AddMetadata(kVersionsKey,
                      fmt::format("{}-{}", kControlVersions.oldest, kControlVersions.newest));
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
  if (const auto own = OwnCredential(); own && own->identity.expires < SystemClock().WallNow()) {
    cause = fmt::format("the credential of '{}' has expired; it takes a new token or credential",
                        own->identity.name);
  } else if (cause.find("CERTIFICATE_VERIFY_FAILED") != std::string::npos) {
    cause = "its certificate has expired, or is another cluster's";
  }
  if (status.error_code() == grpc::StatusCode::UNIMPLEMENTED) {
    cause = "it does not know this request, so it is of an older release or another kind";
  }
  if (status.error_code() == grpc::StatusCode::DEADLINE_EXCEEDED) cause = "no answer in time";
  return Error(NearestCode(status.error_code()), fmt::format("{}: {}", address, cause));
}

class ClientStream final : public RpcClientStream {
 public:
  ClientStream(std::shared_ptr<grpc::Channel> channel, std::string address, const char* method,
               const ChannelOptions& options)
      : channel_(std::move(channel)), address_(std::move(address)) {
    AddMetadata(context_, options);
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

// Stands in for the check of the host's name, since addresses change and roles do not.
class RoleVerifier final : public tls::ExternalCertificateVerifier {
 public:
  explicit RoleVerifier(Role wanted) : wanted_(wanted) {}

  bool Verify(tls::TlsCustomVerificationCheckRequest* request,
              std::function<void(grpc::Status)> /*later*/, grpc::Status* outcome) override {
    const grpc::string_ref certificate = request->peer_cert();
    const Identity server =
        ReadIdentity({certificate.data(), certificate.size()}).value_or(Identity());
    if (!server.Is(wanted_)) {
      *outcome = {grpc::StatusCode::UNAUTHENTICATED,
                  fmt::format("'{}' answers there, which is no {}", server.name, NameOf(wanted_))};
    } else if (OwnCredential()->Revokes(server.serial)) {
      *outcome = {grpc::StatusCode::UNAUTHENTICATED,
                  fmt::format("'{}' answers there, which has been revoked", server.name)};
    }
    return true;
  }
  void Cancel(tls::TlsCustomVerificationCheckRequest* /*request*/) override {}

 private:
  const Role wanted_;
};

using Security = std::shared_ptr<grpc::ChannelCredentials>;

Security MemberSecurity(const Credential* own, Role server) {
  if (own == nullptr) return grpc::InsecureChannelCredentials();
  tls::TlsChannelCredentialsOptions options;
  options.set_certificate_provider(std::make_shared<tls::StaticDataCertificateProvider>(
      own->authority, std::vector<tls::IdentityKeyCertPair>{{own->key, own->certificate}}));
  options.watch_root_certs();
  options.watch_identity_key_cert_pairs();
  options.set_check_call_host(false);
  options.set_certificate_verifier(tls::ExternalCertificateVerifier::Create<RoleVerifier>(server));
  return tls::TlsCredentials(options);
}

Result<Security> ForeignSecurity(const TlsFiles& files) {
  if (files.authority.empty()) return grpc::InsecureChannelCredentials();
  grpc::SslCredentialsOptions options;
  ARK_ASSIGN(options.pem_root_certs, ReadSmallFile(files.authority));
  if (!files.certificate.empty() || !files.key.empty()) {
    ARK_ASSIGN(options.pem_cert_chain, ReadSmallFile(files.certificate));
    ARK_ASSIGN(options.pem_private_key, ReadSmallFile(files.key));
  }
  // gRPC would trust the system's authorities, or abort.
  if (options.pem_root_certs.empty() ||
      options.pem_cert_chain.empty() != options.pem_private_key.empty()) {
    return Error(ErrorCode::kInvalid, "one of the files for TLS is empty");
  }
  return grpc::SslCredentials(options);
}

class FailedStream final : public RpcClientStream {
 public:
  explicit FailedStream(Error error) : error_(std::move(error)) {}
  bool Read(RpcMessage& /*message*/) override { return false; }
  bool Write(const RpcMessage& /*message*/) override { return false; }
  void Cancel() override {}
  bool cancelled() const override { return false; }
  void WritesDone() override {}
  Status Finish() override { return error_; }

 private:
  const Error error_;
};

class Channel final : public RpcChannel {
 public:
  Channel(std::string address, ChannelOptions options)
      : address_(std::move(address)), options_(std::move(options)) {}

  Status Call(const char* method, const RpcMessage& request, RpcMessage& response,
              Duration limit) override {
    ARK_ASSIGN(const std::shared_ptr<grpc::Channel> channel, Usable());
    grpc::ClientContext context;
    AddMetadata(context, options_);
    context.set_deadline(std::chrono::system_clock::now() + limit);
    const grpc::Status status = grpc::internal::BlockingUnaryCall(
        channel.get(), RpcMethod(method, RpcMethod::NORMAL_RPC), &context, request, &response);
    if (status.ok() && options_.server == Role::kManager) NoteRevision(context);
    return FromGrpc(status, address_);
  }

  std::unique_ptr<RpcClientStream> Open(const char* method) override {
    const auto channel = Usable();
    if (!channel) return std::make_unique<FailedStream>(channel.error());
    return std::make_unique<ClientStream>(*channel, address_, method, options_);
  }

 private:
  static void NoteRevision(const grpc::ClientContext& context) {
    const auto& metadata = context.GetServerInitialMetadata();
    const auto found = metadata.find(rpc_internal::kRevisionKey);
    if (found == metadata.end()) return;
    std::uint64_t revision = 0;
    std::from_chars(found->second.begin(), found->second.end(), revision);
    NoteRevisionHeard(revision);
  }

  // A channel that has failed refuses calls until its own retry succeeds, which nothing drives
  // between blocking calls. A new one connects at once. So does a new credential, which may have
  // revoked the server; calls in progress keep the old connection.
  Result<std::shared_ptr<grpc::Channel>> Usable() {
    const std::lock_guard lock(mutex_);
    const auto own = options_.foreign ? nullptr : OwnCredential();
    if (channel_ && own == made_with_ &&
        channel_->GetState(false) != GRPC_CHANNEL_TRANSIENT_FAILURE) {
      return channel_;
    }
    grpc::ChannelArguments arguments;
    Security security;
    if (options_.foreign) {
      ARK_ASSIGN(security, ForeignSecurity(*options_.foreign));
      const std::string& name = options_.foreign->server_name;
      if (!name.empty()) arguments.SetSslTargetNameOverride(name);
    } else {
      ARK_TRY(CredentialLack());
      security = MemberSecurity(own.get(), options_.server);
    }
    arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
    arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
    arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
    arguments.SetInt(GRPC_ARG_HTTP2_BDP_PROBE, options_.standing ? 0 : 1);
    arguments.SetInt(GRPC_ARG_ENABLE_CHANNELZ, 0);
    // xDS gives its routes as such a configuration.
    arguments.SetInt(GRPC_ARG_SERVICE_CONFIG_DISABLE_RESOLUTION, !address_.starts_with("xds:"));
    // Despite its name, the limit for connecting, and so for how long Open() can block.
    arguments.SetInt(GRPC_ARG_MIN_RECONNECT_BACKOFF_MS, kConnectLimitMs);
    arguments.SetInt(GRPC_ARG_KEEPALIVE_TIME_MS, kKeepaliveMs);
    arguments.SetInt(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, kKeepaliveMs);
    arguments.SetMaxReceiveMessageSize(kAnswerBytesMax);
    channel_ = grpc::CreateCustomChannel(address_, security, arguments);
    made_with_ = own;
    return channel_;
  }

  const std::string address_;
  const ChannelOptions options_;
  std::mutex mutex_;
  std::shared_ptr<grpc::Channel> channel_;
  std::shared_ptr<const Credential> made_with_;
};

}  // namespace

void rpc_internal::PrepareGrpc() {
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

std::shared_ptr<RpcChannel> RpcChannel::To(const std::string& address, ChannelOptions options) {
  rpc_internal::PrepareGrpc();
  return std::make_shared<Channel>(address, std::move(options));
}

}  // namespace ark
