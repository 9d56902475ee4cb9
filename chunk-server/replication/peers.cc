#include "chunk-server/replication/peers.h"

#include <algorithm>

namespace ark {
namespace {

constexpr Duration kPatience = 1600ms;
// Long enough for the manager to have noticed a dead process by itself.
constexpr Duration kUnreachableAfter = 500ms;
constexpr Duration kFailuresForgottenAfter = 3s;

}  // namespace

void Peer::Update(const Server& server) {
  const bool changed = server.up != server_.up || server.incarnation != server_.incarnation;
  server_ = server;
  if (!changed) return;
  lines_ = {};
  failures_ = {};
  responsive_ = false;
}

Peer::Line& Peer::LineFor(Lane lane, bool encrypt) {
  Line& line = lines_.at(static_cast<std::size_t>(lane)).at(encrypt ? 1 : 0);
  if (!line.IsBroken()) return line;
  if (line.dialer == nullptr) {
    const auto dial = [this, encrypt](Network& network, const std::string& address,
                                      std::string_view note) {
      const Hello hello{.cluster = cluster_, .server = server_.id};
      return std::make_unique<Caller>(loop_, network, address, hello, kPatience, OwnPass(encrypt),
                                      0, note);
    };
    line.dialer = std::make_unique<Dialer>(loop_, network_, rdma_, dial, [&line] {
      line.caller->Close(Error(ErrorCode::kUnavailable, "RDMA works again"));
    });
  }
  line.caller = line.dialer->Redial(server_, line.caller.get());
  return line;
}

Task<Result<Frame>> Peer::Call(Lane lane, Encryption encryption, FrameHeader header, Bytes meta,
                               const Buffer& data) {
  const auto index = static_cast<std::size_t>(lane);
  const Line& line = LineFor(lane, NeedsEncryption(encryption, server_.address));
  // The peer is not out of reach until TCP has had its try.
  const bool excused = line.dialer->can_fall_back();
  const std::size_t bytes = data.size();
  const BootTime started = loop_.Now();
  bytes_in_flight_ += bytes;
  Result<Frame> reply = co_await line.caller->Call(header, meta, data);
  bytes_in_flight_ -= bytes;

  std::optional<Failures>& failures = failures_.at(index);
  responsive_ = !reply.Is(ErrorCode::kUnavailable);
  if (reply) {
    free_bytes_ = reply->header.offset;
    failures.reset();
  } else if ((reply.Is(ErrorCode::kUnavailable) && !(excused && line.IsBroken())) ||
             reply.Is(ErrorCode::kBehind)) {
    const BootTime now = loop_.Now();
    if (!failures || started - failures->last > kFailuresForgottenAfter) failures = {started, now};
    failures->last = now;
  }
  co_return reply;
}

bool Peer::unreachable() const {
  return std::ranges::any_of(failures_, [this](const std::optional<Failures>& failures) {
    return failures && failures->last - failures->first >= kUnreachableAfter &&
           loop_.Now() - failures->last < kFailuresForgottenAfter;
  });
}

}  // namespace ark
