#include "proto/access/tls_stream.h"

#include <fmt/core.h>
#include <gnutls/gnutls.h>

#include <algorithm>
#include <cerrno>
#include <vector>

#include "base/codec.h"
#include "base/copy.h"
#include "base/units.h"

namespace ark {
namespace {

constexpr const char* kPriorities =
    "NONE:+VERS-TLS1.3:+AES-128-GCM:+CHACHA20-POLY1305:+AEAD:+ECDHE-PSK:+GROUP-X25519:+SIGN-ALL";
// As ALPN names they are part of the handshake, so nobody between can switch encryption off.
constexpr std::string_view kEncrypted = "ark";
constexpr std::string_view kPlain = "ark-plain";
constexpr std::byte kHandshakeRecord{22};
// With its header and tag, a record then fills a pooled buffer exactly.
constexpr std::size_t kRecordBytes = 16 * kKiB - 22;
constexpr std::size_t kReadBytes = 64 * kKiB;
// Ours takes about 500.
constexpr std::size_t kHandshakeBytesMax = 4 * kKiB;

gnutls_datum_t DatumOf(Bytes bytes) {
  // NOLINTNEXTLINE(cppcoreguidelines-pro-type-const-cast): GnuTLS only reads it.
  return {reinterpret_cast<unsigned char*>(const_cast<std::byte*>(bytes.data())),
          static_cast<unsigned>(bytes.size())};
}

Bytes BytesIn(const gnutls_datum_t& datum) {
  return std::as_bytes(std::span(datum.data, datum.size));
}

// GnuTLS frees the result.
gnutls_datum_t CopyForGnutls(Bytes bytes) {
  auto* copy = static_cast<std::byte*>(gnutls_malloc(bytes.size()));
  ARK_CHECK(copy != nullptr);
  CopyBytes(bytes, copy);
  return DatumOf({copy, bytes.size()});
}

class TlsStream final : public Stream, private Stream::Receiver {
 public:
  // A server has `done`, and a client has a ticket.
  TlsStream(Loop& loop, std::unique_ptr<Stream> inner, const Pass& pass,
            std::function<void(Result<Pass>)> done)
      : pass_(pass),
        done_(std::move(done)),
        serving_(done_ != nullptr),
        flush_(loop, [this] { Flush(); }),
        resume_(loop, [this] { Resume(); }),
        inner_(std::move(inner)) {
    Configure();
    inner_->Start(*this);
    if (!serving_) resume_.Schedule();
  }

  void Start(Stream::Receiver& receiver) override {
    receiver_ = &receiver;
    resume_.Schedule();
  }

  void SendCopy(Bytes bytes) override {
    if (state_ == State::kPlain) return inner_->SendCopy(bytes);
    if (state_ == State::kShaking) return Send(Buffer::CopyOf(bytes));
    if (state_ == State::kEncrypted) Gather(bytes);
  }

  void Send(Buffer buffer) override {
    if (state_ == State::kPlain) return inner_->Send(std::move(buffer));
    if (state_ != State::kShaking) return SendCopy(buffer.bytes());
    early_bytes_ += buffer.size();
    early_.push_back(std::move(buffer));
  }

  std::size_t unsent_bytes() const override {
    if (state_ == State::kShaking) return early_bytes_;
    if (state_ == State::kPlain) return inner_->unsent_bytes();
    // Records are a little longer than what they carry.
    return std::min<std::uint64_t>(inner_->unsent_bytes() + gathered_, taken_bytes_);
  }

  void ResumeReceiving() override { resume_.Schedule(); }

 private:
  enum class State : std::uint8_t { kShaking, kEncrypted, kPlain, kClosed };
  using Session =
      std::unique_ptr<gnutls_session_int,
                      decltype([](gnutls_session_t session) { gnutls_deinit(session); })>;

  static TlsStream& Of(gnutls_session_t session) {
    return *static_cast<TlsStream*>(gnutls_transport_get_ptr(session));
  }

  static int OfferKey(gnutls_session_t session, gnutls_datum_t* identity, gnutls_datum_t* key) {
    const Ticket& ticket = *Of(session).pass_.ticket;
    *identity = CopyForGnutls(BytesOf(ticket.claim));
    *key = CopyForGnutls(ticket.secret);
    return 0;
  }

  // A peer may name several keys, of which GnuTLS proves only one. So it gets one try.
  static int FindKey(gnutls_session_t session, const gnutls_datum_t* identity,
                     gnutls_datum_t* key) {
    std::optional<Ticket>& ticket = Of(session).pass_.ticket;
    const Result<Claim> claim = DecodeClaim(BytesIn(*identity));
    const auto credentials = CurrentDataCredentials();
    if (!claim || credentials == nullptr || (ticket && ticket->claim != *claim)) return -1;
    const Result<Secret> secret = credentials->SecretFor(*claim);
    if (!secret) return -1;
    ticket = Ticket{*claim, *secret};
    *key = CopyForGnutls(*secret);
    return 0;
  }

  static ssize_t Push(gnutls_transport_ptr_t self, const void* data, std::size_t size) {
    static_cast<TlsStream*>(self)->inner_->SendCopy({static_cast<const std::byte*>(data), size});
    return static_cast<ssize_t>(size);
  }

  // GnuTLS asks for no byte beyond the record that it is reading, so plain frames can follow.
  static ssize_t Pull(gnutls_transport_ptr_t self, void* data, std::size_t size) {
    auto& stream = *static_cast<TlsStream*>(self);
    if (stream.unread_.empty()) {
      gnutls_transport_set_errno(stream.session_.get(), EAGAIN);
      return -1;
    }
    return static_cast<ssize_t>(stream.TakeUnread({static_cast<std::byte*>(data), size}));
  }

  // What all sessions share. It holds no secret, and is never freed.
  struct Shared {
    Shared() {
      ARK_CHECK(gnutls_priority_init(&priorities, kPriorities, nullptr) == 0);
      ARK_CHECK(gnutls_psk_allocate_client_credentials(&client) == 0);
      ARK_CHECK(gnutls_psk_allocate_server_credentials(&server) == 0);
      gnutls_psk_set_client_credentials_function2(client, OfferKey);
      gnutls_psk_set_server_credentials_function2(server, FindKey);
    }
    gnutls_priority_t priorities = nullptr;
    gnutls_psk_client_credentials_t client = nullptr;
    gnutls_psk_server_credentials_t server = nullptr;
  };

  void Configure() {
    static const Shared shared;
    gnutls_session_t session = nullptr;
    const unsigned side = serving_ ? GNUTLS_SERVER : GNUTLS_CLIENT;
    ARK_CHECK(gnutls_init(&session, side | GNUTLS_NONBLOCK | GNUTLS_NO_TICKETS) == 0);
    session_.reset(session);
    void* keys = serving_ ? static_cast<void*>(shared.server) : shared.client;
    const std::array names{DatumOf(AsBytes(serving_ || pass_.encrypt ? kEncrypted : kPlain)),
                           DatumOf(AsBytes(kPlain))};
    ARK_CHECK(gnutls_priority_set(session, shared.priorities) == 0 &&
              gnutls_credentials_set(session, GNUTLS_CRD_PSK, keys) == 0 &&
              gnutls_alpn_set_protocols(session, names.data(), serving_ ? 2 : 1,
                                        GNUTLS_ALPN_MANDATORY) == 0);
    // The owner keeps the time.
    gnutls_handshake_set_timeout(session, 0);
    gnutls_handshake_set_max_packet_length(session, kHandshakeBytesMax);
    gnutls_transport_set_ptr(session, this);
    gnutls_transport_set_push_function(session, Push);
    gnutls_transport_set_pull_function(session, Pull);
  }

  std::size_t TakeUnread(MutableBytes space) {
    const std::size_t count = std::min(space.size(), unread_.size());
    CopyBytes(unread_.first(count), space.data());
    unread_ = unread_.subspan(count);
    return count;
  }

  bool HasBacklog() const {
    return !unread_.empty() ||
           (state_ == State::kEncrypted && gnutls_record_check_pending(session_.get()) > 0);
  }

  MutableBytes ReceiveSpace() override {
    if (state_ == State::kClosed || HasBacklog()) return {};
    if (state_ != State::kShaking && receiver_ == nullptr) return {};
    if (state_ == State::kPlain) return receiver_->ReceiveSpace();
    if (read_.empty()) {
      read_ = Buffer::Allocate(state_ == State::kShaking ? kHandshakeBytesMax : kReadBytes);
    }
    return read_.bytes();
  }

  void OnReceived(std::size_t bytes) override {
    if (state_ == State::kPlain) return receiver_->OnReceived(bytes);
    unread_ = read_.bytes().first(bytes);
    if (serving_ && !std::exchange(heard_, true) && unread_.front() != kHandshakeRecord) {
      Begin(State::kPlain);
    }
    Advance();
  }

  void OnClosed(const Error& why) override {
    if (std::exchange(state_, State::kClosed) == State::kClosed) return;
    early_.clear();
    failure_ = why;
    if (done_) std::exchange(done_, nullptr)(why);
    TellOfFailure();
  }

  void TellOfFailure() {
    if (failure_ && receiver_ != nullptr) std::exchange(receiver_, nullptr)->OnClosed(*failure_);
  }

  void Resume() {
    TellOfFailure();
    Advance();
    if (state_ != State::kClosed && !HasBacklog()) inner_->ResumeReceiving();
  }

  void Advance() {
    if (state_ == State::kShaking) Shake();
    while (state_ != State::kClosed && receiver_ != nullptr && HasBacklog()) {
      const MutableBytes space = receiver_->ReceiveSpace();
      if (space.empty()) break;
      const std::size_t count = state_ == State::kPlain ? TakeUnread(space) : Decrypt(space);
      if (count > 0) receiver_->OnReceived(count);
    }
    // An idle connection holds no buffer.
    if (unread_.empty()) read_ = {};
  }

  void Shake() {
    int outcome = 0;
    do {
      outcome = gnutls_handshake(session_.get());
    } while (outcome < 0 && gnutls_error_is_fatal(outcome) == 0 && !unread_.empty());
    if (outcome < 0 && gnutls_error_is_fatal(outcome) == 0) return;
    gnutls_datum_t name{};
    if (outcome == 0) outcome = gnutls_alpn_get_selected_protocol(session_.get(), &name);
    if (outcome == 0 && (!pass_.ticket || gnutls_auth_get_type(session_.get()) != GNUTLS_CRD_PSK)) {
      outcome = GNUTLS_E_INSUFFICIENT_CREDENTIALS;
    }
    if (outcome < 0) {
      gnutls_alert_send_appropriate(session_.get(), outcome);
      OnClosed(Error(ErrorCode::kDenied,
                     fmt::format("the peer does not share this cluster's data key ({})",
                                 gnutls_strerror(outcome))));
      return;
    }
    if (serving_) pass_.encrypt = AsText(BytesIn(name)) != kPlain;
    Begin(pass_.encrypt ? State::kEncrypted : State::kPlain);
  }

  void Begin(State state) {
    state_ = state;
    if (state == State::kPlain) session_.reset();
    for (Buffer& buffer : std::exchange(early_, {})) Send(std::move(buffer));
    if (done_) std::exchange(done_, nullptr)(pass_);
  }

  std::size_t Decrypt(MutableBytes space) {
    const ssize_t got = gnutls_record_recv(session_.get(), space.data(), space.size());
    if (got > 0) return static_cast<std::size_t>(got);
    if (got == 0) {
      OnClosed(Error(ErrorCode::kUnavailable, "the peer closed the connection"));
    } else if (got != GNUTLS_E_AGAIN) {
      OnClosed(Error(ErrorCode::kCorrupt, fmt::format("the encrypted stream is damaged ({})",
                                                      gnutls_strerror(static_cast<int>(got)))));
    }
    return 0;
  }

  // Frames of one turn share records. Whole records' worth is encrypted from where it lies.
  void Gather(Bytes bytes) {
    taken_bytes_ += bytes.size();
    while (!bytes.empty()) {
      const Bytes piece = bytes.first(std::min(bytes.size(), kRecordBytes - gathered_));
      bytes = bytes.subspan(piece.size());
      if (piece.size() == kRecordBytes) {
        Encrypt(piece);
        continue;
      }
      if (record_.empty()) record_ = Buffer::Allocate(kRecordBytes);
      CopyBytes(piece, record_.data() + gathered_);
      gathered_ += piece.size();
      if (gathered_ == kRecordBytes) Encrypt(record_.bytes().first(std::exchange(gathered_, 0)));
    }
    flush_.Schedule();
  }

  void Flush() {
    if (state_ == State::kEncrypted) Encrypt(record_.bytes().first(std::exchange(gathered_, 0)));
    record_ = {};
  }

  void Encrypt(Bytes bytes) {
    while (!bytes.empty() && !send_failed_) {
      const ssize_t sent = gnutls_record_send(session_.get(), bytes.data(), bytes.size());
      if (sent > 0) bytes = bytes.subspan(static_cast<std::size_t>(sent));
      // Nothing may follow a hole. The peer's silence then ends the connection.
      send_failed_ = sent <= 0;
    }
  }

  Pass pass_;
  std::function<void(Result<Pass>)> done_;
  const bool serving_;
  State state_ = State::kShaking;
  Session session_;
  Stream::Receiver* receiver_ = nullptr;  // Null before Start(), and once told of a failure.
  std::optional<Error> failure_;
  bool heard_ = false;
  bool send_failed_ = false;
  Buffer read_;
  Bytes unread_;               // Of that.
  std::vector<Buffer> early_;  // Sent during the handshake. The caller's queue depth bounds it.
  std::size_t early_bytes_ = 0;
  Buffer record_;
  std::size_t gathered_ = 0;  // In that.
  std::uint64_t taken_bytes_ = 0;
  Deferred flush_;
  Deferred resume_;
  std::unique_ptr<Stream> inner_;
};

}  // namespace

std::unique_ptr<Stream> ConnectWith(Loop& loop, Network& network, const std::string& address,
                                    const Pass& pass) {
  std::unique_ptr<Stream> stream = network.Connect(address);
  if (!pass.ticket) return stream;
  return std::make_unique<TlsStream>(loop, std::move(stream), pass, nullptr);
}

std::unique_ptr<Stream> Challenge(Loop& loop, std::unique_ptr<Stream> accepted,
                                  std::function<void(Result<Pass>)> done) {
  return std::make_unique<TlsStream>(loop, std::move(accepted), Pass(), std::move(done));
}

}  // namespace ark
