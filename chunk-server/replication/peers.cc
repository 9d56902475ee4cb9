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
  callers_ = {};
  failures_ = {};
  responsive_ = false;
}

Task<Result<Frame>> Peer::Call(Lane lane, Encryption encryption, FrameHeader header, Bytes meta,
                               const Buffer& data) {
  const auto index = static_cast<std::size_t>(lane);
  const bool encrypt = NeedsEncryption(encryption, server_.address);
  std::unique_ptr<Caller>& caller = callers_.at(index).at(encrypt ? 1 : 0);
  if (caller == nullptr || caller->broken()) {
    const Hello hello{.cluster = cluster_, .server = server_.id};
    caller = std::make_unique<Caller>(loop_, network_, server_.address, hello, kPatience,
                                      OwnPass(encrypt));
  }
  const std::size_t bytes = data.size();
  const BootTime started = loop_.Now();
  bytes_in_flight_ += bytes;
  Result<Frame> reply = co_await caller->Call(header, meta, data);
  bytes_in_flight_ -= bytes;

  std::optional<Failures>& failures = failures_.at(index);
  responsive_ = !reply.Is(ErrorCode::kUnavailable);
  if (reply) {
    free_bytes_ = reply->header.offset;
    failures.reset();
  } else if (reply.Is(ErrorCode::kUnavailable) || reply.Is(ErrorCode::kBehind)) {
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
