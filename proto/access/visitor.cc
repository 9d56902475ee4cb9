#include "proto/access/visitor.h"

#include <fmt/core.h>

namespace ark {
namespace {

Error Expired() {
  return {ErrorCode::kDenied,
          "the ticket has expired; check both hosts' clocks, and the caller's certificate with "
          "'ark doctor'"};
}

Power PowerFor(Op op) {
  if (op <= Op::kShowTicket || op == Op::kGetMap || op == Op::kListShards) return Power::kSurvey;
  return op >= Op::kRead && op <= Op::kFence ? Power::kAttach : Power::kServe;
}

bool IsReading(Op op) { return op == Op::kRead || op == Op::kDescribe || op == Op::kListShards; }

}  // namespace

Status Visitor::CheckStanding() {
  if (!pass_.ticket) return {};
  const Claim& claim = pass_.ticket->claim;
  now_ = clock_->WallNow();
  if (now_ >= claim.expires()) return Expired();
  const std::uint64_t generation = DataCredentialsGeneration();
  if (generation == generation_) return {};
  const auto credentials = CurrentDataCredentials();
  ARK_TRY(credentials->CheckHonoured(claim.host));
  std::erase_if(shown_,
                [&](const auto& entry) { return !credentials->CheckHonoured(entry.second.host); });
  generation_ = generation;
  return {};
}

Status Visitor::CheckStandingToReadOn() {
  Status standing = CheckStanding();
  if (standing || !pass_.ticket || !generation_) return standing;
  const Claim& claim = pass_.ticket->claim;
  const bool lasts = claim.narrowing.scope == Scope::kPoint &&
                     !CurrentDataCredentials()->revoked.contains(claim.host.holder);
  return lasts ? Status() : standing;
}

Status Visitor::CheckRequest(const FrameHeader& header) const {
  if (!pass_.ticket) return {};
  const Claim& claim = pass_.ticket->claim;
  const Power needed = PowerFor(header.op);
  const bool narrowed = claim.narrowing.scope != Scope::kHost;
  if (needed > claim.host.power || (needed == Power::kServe && narrowed)) {
    // A newer libark does without an operation that is unsupported, but waits for a denied one.
    const bool known = needed != Power::kServe || header.op == Op::kStoreTurn ||
                       (header.op >= Op::kPeer && header.op <= Op::kRemove);
    return Error(known ? ErrorCode::kDenied : ErrorCode::kUnsupported,
                 fmt::format("operation {} is not for this caller", static_cast<int>(header.op)));
  }
  if (!narrowed || header.op <= Op::kShowTicket || header.op == Op::kGetMap) return {};
  const auto shown = shown_.find({header.volume, header.writer_epoch});
  if (shown == shown_.end()) {
    return Error(ErrorCode::kDenied, "the caller has shown no ticket for this volume and writer");
  }
  if (now_ >= shown->second.expires) return Expired();
  if (needed > shown->second.host.power ||
      (header.writer_epoch == WriterEpoch() && !IsReading(header.op))) {
    return Error(ErrorCode::kDenied, "the ticket does not allow this on its volume");
  }
  return {};
}

Status Visitor::CheckOpening(ClusterId cluster, VolumeId volume, Stamp stamp) const {
  if (!pass_.ticket) return {};
  const Claim& claim = pass_.ticket->claim;
  const Narrowing& only = claim.narrowing;
  const bool covered = only.scope == Scope::kHost ||
                       (only.scope == Scope::kPoint && only.cluster == cluster &&
                        only.volume == volume && only.oldest <= stamp && stamp <= only.newest);
  if (covered && claim.host.power >= Power::kAttach) return {};
  return Error(ErrorCode::kDenied, "the caller's ticket is not for this point");
}

Status Visitor::Show(const Frame& frame) {
  if (!pass_.ticket) return {};
  ARK_ASSIGN(const auto shown, frame.MetaAs<ShownTicket>());
  ARK_ASSIGN(const Claim claim, DecodeClaim(BytesOf(shown.claim)));
  const auto credentials = CurrentDataCredentials();
  ARK_ASSIGN(const Secret secret, credentials->SecretFor(claim));
  if (claim.narrowing.scope != Scope::kVolume ||
      !SecretsMatch(shown.proof, ShowTicket({claim, secret}, pass_.ticket->secret).proof)) {
    return Error(ErrorCode::kDenied, "the ticket is forged, or is not for a volume");
  }
  ARK_TRY(credentials->CheckHonoured(claim.host));
  if (now_ >= claim.expires()) return Expired();
  if (shown_.size() >= kShownMax) shown_.clear();
  shown_[{claim.narrowing.volume, claim.narrowing.writer}] = {claim.host, claim.expires()};
  return {};
}

}  // namespace ark
