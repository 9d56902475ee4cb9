#include "proto/agent/grants.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <limits>

#include "base/epoll_reactor.h"
#include "base/text/json.h"
#include "base/text/quantities.h"
#include "proto/agent/messages.h"

namespace ark {
namespace {

constexpr std::string_view kFormat = "ark-grants";
constexpr std::uint64_t kVersion = 1;
constexpr std::array<std::string_view, 3> kKinds{"user", "process", "domain"};
constexpr std::array<std::string_view, 3> kModes{"read", "write", "backing"};
// The agent answers from memory, and libvirtd waits for the hook.
constexpr Duration kGrantLimit = 5s;
// It may have to ask the manager and the stores.
constexpr Duration kBehalfLimit = 20s;

Error Malformed() { return {ErrorCode::kInvalid, "the grants are malformed"}; }

template <typename Enum>
Result<Enum> Choose(const std::array<std::string_view, 3>& names, const Json& json) {
  const auto index = std::ranges::find(names, json.AsString().value_or("")) - names.begin();
  if (index == std::ssize(names)) return Malformed();
  return static_cast<Enum>(index);
}

Result<Grant> DecodeGrant(const Json& json) {
  const std::uint64_t user = json["user"].AsUnsigned().value_or(UINT64_MAX);
  const std::uint64_t pid = json["pid"].AsUnsigned().value_or(UINT64_MAX);
  if (user > std::numeric_limits<uid_t>::max() || pid > INT32_MAX) {
    return Malformed();
  }
  Grant grant{.user = static_cast<uid_t>(user),
              .domain = json["domain"].AsString().value_or(""),
              .pid_file = json["pid_file"].AsString().value_or(""),
              .pid = static_cast<pid_t>(pid),
              .birth = json["birth"].AsString().value_or("")};
  ARK_ASSIGN(grant.kind, Choose<Grant::Kind>(kKinds, json["kind"]));
  for (const Json& disk : json["disks"].Elements()) {
    ARK_ASSIGN(const auto mode, Choose<GrantedDisk::Mode>(kModes, disk["mode"]));
    grant.disks.push_back({disk["name"].AsString().value_or(""), mode});
  }
  return grant;
}

Reach ReachOfDisk(const GrantedDisk& disk, const PointName& point) {
  const std::size_t at = disk.name.find('@');
  if (std::string_view(disk.name).substr(0, at) != point.volume) return Reach::kNone;
  if (point.kind == PointName::Kind::kLive) {
    if (at != std::string::npos) return Reach::kNone;
    return disk.mode == GrantedDisk::Mode::kWrite ? Reach::kWrite : Reach::kRead;
  }
  if (at == std::string::npos) return Reach::kPast;
  const Result<PointName> granted = ParsePoint(disk.name, TimeContext::Current());
  if (!granted) return Reach::kNone;
  // Nobody can tell which instant its holder will take "latest" or "-90s" for.
  if (!IsFixedName(disk.name)) return Reach::kPast;
  return *granted == point ? Reach::kRead : Reach::kNone;
}

Result<std::string> Ask(const std::string& ark_dir, AgentOp op, std::string body, Duration limit) {
  ARK_ASSIGN(const auto reactor, EpollReactor::Create());
  return reactor->BlockOn(AskAgent(*reactor, ark_dir, op, std::move(body), limit));
}

}  // namespace

Reach Grant::ReachOf(const PointName& point) const {
  Reach reach = Reach::kNone;
  for (const GrantedDisk& disk : disks) reach = std::max(reach, ReachOfDisk(disk, point));
  return reach;
}

std::string Grant::Describe() const {
  if (kind == Kind::kDomain) return "domain " + Quote(domain);
  return kind == Kind::kUser ? fmt::format("user {}", user) : fmt::format("process {}", pid);
}

Error Grant::Refuse(std::string_view name) const {
  return {ErrorCode::kDenied,
          fmt::format("{} is not granted to {}; {}", name, Describe(),
                      kind == Kind::kDomain ? "a domain gets the disks in its XML, and one that is "
                                              "plugged in needs Ark's listener for libvirt"
                                            : "see 'ark grant ls'")};
}

bool IsFixedName(std::string_view name) {
  const WallTime now = SystemClock().WallNow();
  const auto today = ParsePoint(name, {.now = now});
  const auto later = ParsePoint(name, {.now = now + std::chrono::days(2)});
  return today && later && *today == *later && today->kind != PointName::Kind::kLatest;
}

std::string EncodeGrants(const std::vector<Grant>& grants) {
  Json list = Json::Array();
  for (const Grant& grant : grants) {
    Json disks = Json::Array();
    for (const GrantedDisk& disk : grant.disks) {
      disks.Push(Json::Object(
          {{"name", disk.name}, {"mode", kModes.at(static_cast<std::size_t>(disk.mode))}}));
    }
    list.Push(Json::Object({{"kind", kKinds.at(static_cast<std::size_t>(grant.kind))},
                            {"user", grant.user},
                            {"domain", grant.domain},
                            {"pid_file", grant.pid_file},
                            {"pid", grant.pid},
                            {"birth", grant.birth},
                            {"disks", disks}}));
  }
  return Json::Object({{"format", kFormat}, {"version", kVersion}, {"grants", list}}).Dump() + "\n";
}

Result<std::vector<Grant>> DecodeGrants(std::string_view text) {
  const Result<Json> json = Json::Parse(text);
  if (!json || (*json)["format"].AsString() != kFormat) return Malformed();
  if (const std::uint64_t version = (*json)["version"].AsUnsigned().value_or(0);
      version != kVersion) {
    return Error(ErrorCode::kUnsupported,
                 fmt::format("the grants have version {}, and this ark reads version {}; use a "
                             "newer ark",
                             version, kVersion));
  }
  std::vector<Grant> grants;
  for (const Json& element : (*json)["grants"].Elements()) {
    ARK_ASSIGN(Grant grant, DecodeGrant(element));
    grants.push_back(std::move(grant));
  }
  return grants;
}

Status ChangeGrant(const std::string& ark_dir, GrantChange change, const Grant& grant) {
  ARK_TRY(Ask(ark_dir, AgentOp::kGrant,
              EncodeBody(static_cast<std::uint64_t>(change), EncodeGrants({grant})), kGrantLimit));
  return {};
}

Result<std::vector<Grant>> ListGrants(const std::string& ark_dir) {
  ARK_ASSIGN(const std::string reply, Ask(ark_dir, AgentOp::kListGrants, {}, kGrantLimit));
  return DecodeGrants(reply);
}

Result<std::string> AskOnBehalf(const std::string& ark_dir, uid_t user, pid_t pid, AgentOp op,
                                std::string_view body) {
  const Behalf behalf{user, static_cast<std::uint64_t>(pid), static_cast<std::uint64_t>(op)};
  return Ask(ark_dir, AgentOp::kOnBehalf, EncodeBody(behalf, body),
             op == AgentOp::kListGrants ? kGrantLimit : kBehalfLimit);
}

}  // namespace ark
