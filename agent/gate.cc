#include "agent/gate.h"

#include <fmt/core.h>

#include <cstring>
#include <limits>

#include "base/log.h"
#include "base/text/quantities.h"
#include "proto/agent/preview.h"

namespace ark {
namespace {

// A request that waits holds a thread, or at least one of its peer's few turns.
constexpr Duration kWaitMax = 60s;
// A disk that moves between two domains may be plugged in before its unplugging has been heard of.
constexpr Duration kUnplugPatience = 3s;
constexpr Duration kRefusalLogInterval = 1s;

Status CheckVolume(const Grant& grant, std::string_view name, Reach needed) {
  ARK_TRY(CheckName(name));
  if (grant.ReachOf({.volume = std::string(name)}) >= needed) return {};
  return grant.Refuse(
      fmt::format("{}volume {}", needed == Reach::kWrite ? "writing " : "", Quote(name)));
}

Status CheckAny(const Grant& grant) {
  return grant.disks.empty() ? Status(grant.Refuse("access to the cluster")) : Status();
}

Status CheckWait(std::int64_t limit_ns) {
  if (Duration(limit_ns) <= kWaitMax) return {};
  return Error(ErrorCode::kInvalid,
               fmt::format("the holder of a grant may wait for at most {} s", kWaitMax / 1s));
}

Result<AgentMessage> KeepGranted(const Grant& grant, std::string_view listing) {
  AgentMessage kept;
  while (!listing.empty()) {
    ARK_ASSIGN(const auto entry, DecodeBody<ListedName>(listing));
    const auto& name = entry.head.name;
    const PointName volume{.volume = std::string(name.data(), strnlen(name.data(), name.size()))};
    if (grant.ReachOf(volume) >= Reach::kRead) kept.body += EncodeBody(entry.head);
    listing = entry.rest;
  }
  return kept;
}

Status ChangeTable(GrantTable& table, std::string_view body) {
  ARK_ASSIGN(const auto request, DecodeBody<std::uint64_t>(body));
  ARK_ASSIGN(const std::vector<Grant> grants, DecodeGrants(request.rest));
  if (request.head > static_cast<std::uint64_t>(GrantChange::kRemove) || grants.size() != 1) {
    return Error(ErrorCode::kInvalid, "the change to a grant is malformed");
  }
  return table.Change(static_cast<GrantChange>(request.head), grants[0]);
}

Result<AgentOp> CheckBehalf(const Behalf& behalf) {
  for (const AgentOp op : {AgentOp::kListGrants, AgentOp::kOpenPoint, AgentOp::kPreview}) {
    if (behalf.op == static_cast<std::uint64_t>(op) &&
        behalf.user <= std::numeric_limits<uid_t>::max() && behalf.pid <= INT32_MAX) {
      return op;
    }
  }
  return Error(ErrorCode::kInvalid, "that cannot be asked on behalf of another process");
}

}  // namespace

Task<Result<AgentMessage>> Gate::Guard(const SocketPeer& peer, std::string written, AgentOp op,
                                       std::string_view body, const Answerer& answer) {
  if (peer.trusted) co_return co_await AnswerTrusted(op, body, answer);
  // One that has lost its grant can still let go of its volume.
  const Grant grant =
      grants_.Find(peer).value_or(Grant{.kind = Grant::Kind::kProcess, .pid = peer.pid});
  Result<AgentMessage> reply = co_await AnswerGrantee(peer, grant, written, op, body, answer);
  if (reply.Is(ErrorCode::kDenied)) NoteRefusal(reply.error());
  co_return reply;
}

bool Gate::MayWrite(const SocketPeer& peer, const std::string& volume) const {
  const std::optional<Grant> grant = grants_.Find(peer);
  return grant && grant->ReachOf({.volume = volume}) == Reach::kWrite;
}

void Gate::NoteRefusal(const Error& why) {
  if (host_.reactor.Now() < quiet_until_) {
    ++unlogged_;
    return;
  }
  quiet_until_ = host_.reactor.Now() + kRefusalLogInterval;
  const std::size_t others = std::exchange(unlogged_, 0);
  Log(LogLevel::kInfo, "refused{}: {}", others == 0 ? "" : fmt::format(" (after {} more)", others),
      why.message());
}

Task<Result<AgentMessage>> Gate::AnswerTrusted(AgentOp op, std::string_view body,
                                               const Answerer& answer) {
  AgentMessage reply;
  if (op == AgentOp::kGrant) {
    ARK_CO_TRY(ChangeTable(grants_, body));
    co_return reply;
  }
  if (op == AgentOp::kListGrants) {
    reply.body = EncodeGrants(grants_.List());
    co_return reply;
  }
  if (op != AgentOp::kOnBehalf) co_return co_await answer(op, body);
  ARK_CO_ASSIGN(const auto request, DecodeBody<Behalf>(body));
  ARK_CO_ASSIGN(const AgentOp asked, CheckBehalf(request.head));
  ARK_CO_ASSIGN(const SocketPeer other, grants_.Identify(static_cast<uid_t>(request.head.user),
                                                         static_cast<pid_t>(request.head.pid)));
  if (other.trusted) co_return Error(ErrorCode::kInvalid, "that process needs no grant");
  co_return co_await Guard(other, std::string(), asked, request.rest, answer);
}

Task<Result<AgentMessage>> Gate::AnswerGrantee(const SocketPeer& peer, const Grant& grant,
                                               const std::string& written, AgentOp op,
                                               std::string_view body, const Answerer& answer) {
  if (op == AgentOp::kListGrants) {
    AgentMessage reply;
    reply.body = EncodeGrants({grant});
    co_return reply;
  }
  if (op == AgentOp::kPreview) co_return co_await ShowPreview(peer, grant, body);
  if (op == AgentOp::kOpenPoint) co_return co_await OpenPoint(grant, body, answer);
  ARK_CO_TRY(co_await Check(grant, written, op, body));
  Result<AgentMessage> reply = co_await answer(op, body);
  if (reply && op == AgentOp::kListVolumes) co_return KeepGranted(grant, reply->body);
  co_return reply;
}

Task<Status> Gate::Check(const Grant& grant, const std::string& written, AgentOp op,
                         std::string_view body) {
  switch (op) {
    case AgentOp::kDeactivate:
    case AgentOp::kListVolumes:
      co_return Status();
    case AgentOp::kMap:
      co_return CheckAny(grant);
    case AgentOp::kOpen:
    case AgentOp::kListSnapshots:
      co_return CheckVolume(grant, body, Reach::kRead);
    case AgentOp::kRing:
    case AgentOp::kMeter:
    case AgentOp::kResize:
      co_return written.empty() ? Status() : CheckVolume(grant, written, Reach::kWrite);
    case AgentOp::kSync: {
      ARK_CO_ASSIGN(const auto request, DecodeBody<SyncRequest>(body));
      ARK_CO_TRY(CheckVolume(grant, request.rest, Reach::kRead));
      co_return CheckWait(request.head.limit_ns);
    }
    case AgentOp::kActivate: {
      ARK_CO_ASSIGN(const auto request, DecodeBody<ActivateRequest>(body));
      const VolumeId volume = request.head.lease.volume;
      Status writable = co_await CheckId(grant, volume, Reach::kWrite);
      if (!writable.Is(ErrorCode::kDenied)) co_return writable;
      // libvirt asks to write even a read-only disk, and counts on QEMU to settle for less.
      const Status readable = co_await CheckId(grant, volume, Reach::kRead);
      if (!readable) co_return writable;
      co_return Error(
          ErrorCode::kReadOnly,
          fmt::format("the volume is granted to {} only for reading", grant.Describe()));
    }
    case AgentOp::kPoolAccess:
    case AgentOp::kTicket: {
      ARK_CO_ASSIGN(const auto lease, DecodeBody<Lease>(body));
      if (lease.head.volume == VolumeId()) co_return CheckAny(grant);
      const Reach needed = lease.head.epoch == WriterEpoch() ? Reach::kRead : Reach::kWrite;
      co_return co_await CheckId(grant, lease.head.volume, needed);
    }
    case AgentOp::kParent:
    case AgentOp::kFilled: {
      ARK_CO_ASSIGN(const auto volume, DecodeBody<VolumeId>(body));
      if (const auto wait = DecodeBody<std::int64_t>(volume.rest))
        ARK_CO_TRY(CheckWait(wait->head));
      co_return co_await CheckId(grant, volume.head, Reach::kRead);
    }
    // A guest that is broken into must not be able to harm its own backups, or to fill the cluster.
    case AgentOp::kCreate:
    case AgentOp::kCreateSnapshot:
    case AgentOp::kRemoveSnapshot:
    case AgentOp::kGrant:
    case AgentOp::kOnBehalf:
      co_return Error(ErrorCode::kDenied,
                      fmt::format("{} may only open what it was granted; volumes, snapshots and "
                                  "grants are changed by root or the cluster's owner",
                                  grant.Describe()));
    default:
      co_return Error(ErrorCode::kUnsupported, "the agent does not know this request");
  }
}

// The catalog comes first, so that this works while the manager is away.
Task<Status> Gate::CheckId(const Grant& grant, VolumeId volume, Reach needed) {
  const Error refusal = grant.Refuse(
      fmt::format("{}volume number {}", needed == Reach::kWrite ? "writing " : "", volume.value));
  const auto granted = [&](const v1::VolumeRecord& record) {
    return grant.ReachOf({.volume = record.name()}) >= needed;
  };
  const v1::VolumeRecord* known = agent_.FindInCatalog(volume);
  if (known != nullptr && known->removed_ns() == 0 && granted(*known)) co_return Status();
  // It may have been created or renamed a moment ago. One that was removed has left its name, and
  // the grants for that, to another.
  const Result<v1::VolumeAndMap> found = co_await host_.GetVolume(volume, std::string());
  if (found.Is(ErrorCode::kNotFound) && volume != VolumeId()) {
    co_return Error(ErrorCode::kNotFound,
                    fmt::format("volume number {} does not exist", volume.value));
  }
  if (found.Is(ErrorCode::kUnavailable)) co_return found.error();
  co_return found && found->volume().removed_ns() == 0 && granted(found->volume()) ? Status()
                                                                                   : refusal;
}

Task<Result<AgentMessage>> Gate::OpenPoint(const Grant& grant, std::string_view name,
                                           const Answerer& answer) {
  ARK_CO_ASSIGN(const PointName point, ParsePoint(name, TimeContext::Current()));
  const Reach reach = grant.ReachOf(point);
  if (reach == Reach::kNone || point.kind == PointName::Kind::kLive) {
    co_return grant.Refuse(Quote(name));
  }
  const std::string fixed = FormatPoint(point);
  ARK_CO_ASSIGN(AgentMessage reply, co_await answer(AgentOp::kOpenPoint, fixed));
  if (reach != Reach::kPast) co_return reply;
  // An earlier volume of the same name may have been somebody else's, unless this is its revert.
  ARK_CO_ASSIGN(const PointDescriptor resolved, DecodePoint(AsBytes(reply.body)));
  v1::GetVolumeRequest request;
  request.set_name(point.volume);
  request.set_include_removed(true);
  ARK_CO_ASSIGN(const v1::VolumeAndMap found,
                co_await host_.Call(manager_rpc::kGetVolume, request));
  ARK_CO_TRY(host_.LearnMap(found.map()));
  const v1::VolumeRecord& own = found.volume();
  if (resolved.cluster == host_.cluster->map().cluster &&
      (resolved.volume.value == own.id() ||
       (own.has_parent() && resolved.volume.value == own.parent().volume()))) {
    co_return reply;
  }
  co_return grant.Refuse(Quote(name) + ", a point of an earlier volume of that name,");
}

// Why something cannot be opened is as private as its bytes, so those failures all read the same.
Task<Result<AgentMessage>> Gate::ShowPreview(const SocketPeer& peer, const Grant& grant,
                                             std::string_view body) {
  ARK_CO_ASSIGN(const auto request, DecodeBody<std::uint64_t>(body));
  ARK_CO_ASSIGN(const PointName point, ParsePoint(request.rest, TimeContext::Current()));
  if (grant.kind != Grant::Kind::kDomain) co_return grant.Refuse(Quote(request.rest));
  const Error refusal = grant.Refuse(Quote(request.rest) + " does not exist, is in use, or");
  AgentMessage reply;
  if (point.kind != PointName::Kind::kLive) {
    const Result<PointDescriptor> resolved = co_await agent_.Resolve(point);
    if (!resolved) co_return refusal;
    reply.body = EncodeBody(Preview{resolved->size, resolved->time.time_since_epoch().count()});
    co_return reply;
  }
  for (const BootTime deadline = host_.reactor.Now() + kUnplugPatience;;) {
    const Result<v1::VolumeAndMap> found = co_await host_.GetVolume(VolumeId(), point.volume);
    if (!found) co_return found.Is(ErrorCode::kNotFound) ? refusal : found.error();
    if (!grants_.IsAnotherDomains(peer, point.volume) &&
        (request.head == 0 || !agent_.HasLiveWriter(found->volume()))) {
      reply.body = EncodeBody(Preview{.size = found->volume().size()});
      co_return reply;
    }
    if (host_.reactor.Now() >= deadline) co_return refusal;
    co_await host_.reactor.Sleep(kGrantRecheck);
  }
}

}  // namespace ark
