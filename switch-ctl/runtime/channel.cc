#include "switch-ctl/runtime/channel.h"

#include <absl/synchronization/mutex.h>
#include <fcntl.h>
#include <fmt/core.h>
#include <google/protobuf/message_lite.h>
#include <grpcpp/channel.h>
#include <grpcpp/client_context.h>
#include <grpcpp/create_channel.h>
#include <grpcpp/impl/codegen/client_unary_call.h>
#include <grpcpp/impl/codegen/proto_utils.h>
#include <grpcpp/security/credentials.h>
#include <grpcpp/support/sync_stream.h>

#include <array>
#include <cerrno>
#include <mutex>

#include "base/fd.h"
#include "proto/access/credentials.h"

namespace ark {
namespace {

using grpc::internal::RpcMethod;
using Message = SwitchChannel::Message;

// Stratum answers a Read with a whole table in one message.
constexpr int kMessageBytesMax = 256 << 20;
// A failed Write reports on every update of its batch, in the call's metadata.
constexpr int kMetadataBytesMax = 16 << 20;
// Stratum takes no larger request, and a program goes in one.
constexpr std::size_t kFileBytesMax = 256 << 20;
constexpr int kConnectLimitMs = 5000;
constexpr std::size_t kQuotedBytesMax = 500;

constexpr std::array<std::string_view, 17> kCodeNames = {
    "OK",        "CANCELLED",      "UNKNOWN",           "INVALID_ARGUMENT",   "DEADLINE_EXCEEDED",
    "NOT_FOUND", "ALREADY_EXISTS", "PERMISSION_DENIED", "RESOURCE_EXHAUSTED", "FAILED_PRECONDITION",
    "ABORTED",   "OUT_OF_RANGE",   "UNIMPLEMENTED",     "INTERNAL",           "UNAVAILABLE",
    "DATA_LOSS", "UNAUTHENTICATED"};

SwitchAnswer ToAnswer(const grpc::Status& status) {
  return {static_cast<SwitchCode>(status.error_code()), status.error_message(),
          status.error_details()};
}

bool IsOfThisHost(const std::string& address) {
  return address.starts_with("unix:") || address.starts_with("localhost:") || IsLoopback(address);
}

Result<std::string> ReadPem(const std::string& path) {
  if (path.empty()) return std::string();
  ARK_ASSIGN(std::string text, ReadSwitchFile(path));
  if (text.find("-----BEGIN ") == std::string::npos) {
    return Error(ErrorCode::kCorrupt, fmt::format("{} is not a PEM file", path));
  }
  return text;
}

Result<std::shared_ptr<grpc::ChannelCredentials>> Credentials(const SwitchOptions& options) {
  if (options.certificate_file.empty() != options.key_file.empty()) {
    return Error(ErrorCode::kInvalid, "a certificate for the switch and its key go together");
  }
  if (options.ca_file.empty()) {
    if (!options.certificate_file.empty()) {
      return Error(ErrorCode::kInvalid, "TLS needs the authority of the switch's certificate");
    }
    if (options.plaintext || IsOfThisHost(options.address)) {
      return grpc::InsecureChannelCredentials();
    }
    return Error(ErrorCode::kInvalid,
                 fmt::format("the switch at {} is not on this host, so it needs TLS: name the "
                             "authority of its certificate, or allow plain text",
                             options.address));
  }
  grpc::SslCredentialsOptions tls;
  ARK_ASSIGN(tls.pem_root_certs, ReadPem(options.ca_file));
  ARK_ASSIGN(tls.pem_cert_chain, ReadPem(options.certificate_file));
  ARK_ASSIGN(tls.pem_private_key, ReadPem(options.key_file));
  return grpc::SslCredentials(tls);
}

class GrpcStream final : public SwitchChannel::Stream {
 public:
  GrpcStream(grpc::Channel& channel, const char* method) {
    stream_.reset(grpc::internal::ClientReaderWriterFactory<Message, Message>::Create(
        &channel, RpcMethod(method, RpcMethod::BIDI_STREAMING), &context_));
  }
  bool Read(Message& message) override { return stream_->Read(&message); }
  bool Write(const Message& message) override { return stream_->Write(message); }
  void Cancel() override { context_.TryCancel(); }
  SwitchAnswer Finish() override { return ToAnswer(stream_->Finish()); }

 private:
  grpc::ClientContext context_;
  std::unique_ptr<grpc::ClientReaderWriter<Message, Message>> stream_;
};

class GrpcChannel final : public SwitchChannel {
 public:
  explicit GrpcChannel(std::shared_ptr<grpc::Channel> channel) : channel_(std::move(channel)) {}

  SwitchAnswer Call(const char* method, const Message& request, Message& response,
                    Duration limit) override {
    grpc::ClientContext context;
    context.set_deadline(std::chrono::system_clock::now() + limit);
    return ToAnswer(grpc::internal::BlockingUnaryCall(
        channel_.get(), RpcMethod(method, RpcMethod::NORMAL_RPC), &context, request, &response));
  }

  SwitchAnswer CallForMany(const char* method, const Message& request, Message& response,
                           Duration limit, const std::function<bool()>& each) override {
    grpc::ClientContext context;
    context.set_deadline(std::chrono::system_clock::now() + limit);
    const std::unique_ptr<grpc::ClientReader<Message>> reader(
        grpc::internal::ClientReaderFactory<Message>::Create(
            channel_.get(), RpcMethod(method, RpcMethod::SERVER_STREAMING), &context, request));
    bool wanted = true;
    while (reader->Read(&response)) {
      wanted = wanted && each();
      if (!wanted) context.TryCancel();
    }
    return ToAnswer(reader->Finish());
  }

  std::unique_ptr<Stream> Open(const char* method) override {
    return std::make_unique<GrpcStream>(*channel_, method);
  }

 private:
  const std::shared_ptr<grpc::Channel> channel_;
};

}  // namespace

Error SwitchAnswer::ToError() const {
  const auto number = static_cast<std::size_t>(code);
  const ErrorCode nearest = code == SwitchCode::kUnavailable        ? ErrorCode::kUnavailable
                            : code == SwitchCode::kDeadlineExceeded ? ErrorCode::kTimedOut
                            : code == SwitchCode::kPermissionDenied ? ErrorCode::kDenied
                                                                    : ErrorCode::kIo;
  return {nearest, fmt::format("{} ({})", message.substr(0, kQuotedBytesMax),
                               number < kCodeNames.size() ? kCodeNames.at(number) : "UNKNOWN")};
}

Result<std::unique_ptr<SwitchChannel>> SwitchChannel::To(const SwitchOptions& options) {
  static std::once_flag once;
  std::call_once(once, [] {
    // As for the cluster's channels: Debian builds in a debugging aid that makes locks dear, and
    // gRPC must not shut down with each connection.
    absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
    grpc_init();
  });
  if (options.address.find(':') == std::string::npos) {
    return Error(ErrorCode::kInvalid,
                 fmt::format("the switch's address '{}' is neither HOST:PORT nor unix:PATH",
                             options.address));
  }
  ARK_ASSIGN(const auto credentials, Credentials(options));
  // No keepalive: by default, a gRPC server hangs up on a client that pings more often than every
  // five minutes. The limit on the next call finds a dead switch.
  grpc::ChannelArguments arguments;
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  arguments.SetInt(GRPC_ARG_SERVICE_CONFIG_DISABLE_RESOLUTION, 1);
  arguments.SetInt(GRPC_ARG_MIN_RECONNECT_BACKOFF_MS, kConnectLimitMs);
  arguments.SetInt(GRPC_ARG_MAX_METADATA_SIZE, kMetadataBytesMax);
  arguments.SetMaxReceiveMessageSize(kMessageBytesMax);
  if (!options.server_name.empty()) arguments.SetSslTargetNameOverride(options.server_name);
  return std::unique_ptr<SwitchChannel>(std::make_unique<GrpcChannel>(
      grpc::CreateCustomChannel(options.address, credentials, arguments)));
}

Result<std::string> ReadSwitchFile(const std::string& path) {
  const Fd file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  if (!file.valid()) return Error::FromErrno(errno, path);
  std::string contents;
  std::array<char, 65536> piece{};
  while (contents.size() <= kFileBytesMax) {
    const ssize_t got = read(file.get(), piece.data(), piece.size());
    if (got == 0) return contents;
    if (got < 0 && errno != EINTR) return Error::FromErrno(errno, path);
    if (got > 0) contents.append(piece.data(), static_cast<std::size_t>(got));
  }
  return Error(ErrorCode::kOutOfRange,
               fmt::format("{} is larger than {} MiB", path, kFileBytesMax >> 20));
}

}  // namespace ark
