#include "client/rados/monitors.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>

namespace ark::ceph {
namespace {

constexpr std::size_t kTroubleBytesMax = 512;
// How the site wants its clients to authenticate and encrypt.
constexpr std::array kInheritedOptions{"auth_client_required", "ms_client_mode",
                                       "ms_mon_client_mode"};
// Ceph calls these warnings, but copies are missing or guests are waiting.
constexpr std::array kGraveChecks{"OSD_DOWN", "PG_AVAILABILITY", "PG_DEGRADED", "POOL_FULL"};

std::string EntityOf(const Context& context, bool writing) {
  return fmt::format("client.{}.{}", context.name(), writing ? "rw" : "ro");
}

// A writer reaches the head only through the class `lock`. It can therefore neither lower the
// epoch, nor have somebody else's address put on the blocklist.
std::string OsdCapabilities(const std::string& pool, const std::string& space, bool writing) {
  const std::string where = fmt::format("pool={} namespace={}", pool, space);
  if (!writing) return "allow r " + where;
  return fmt::format(
      "allow r {0}, allow rw {0} object_prefix {1}, allow class lock lock {0} object_prefix {2}, "
      "allow class lock unlock {0} object_prefix {2}",
      where, kDataPrefix, kHeadObject);
}

// As the monitors have it, since a host's file may name them in many ways.
Result<std::string> MonitorAddresses(const Connection& connection) {
  ARK_ASSIGN(const Json map, connection.Query(Json::Object({{"prefix", "mon dump"}})));
  std::string all;
  for (const Json& monitor : map["mons"].Elements()) {
    std::string own;
    for (const Json& address : monitor["public_addrs"]["addrvec"].Elements()) {
      own += fmt::format("{}{}:{}", own.empty() ? "" : ",", address["type"].AsString().value_or(""),
                         address["addr"].AsString().value_or(""));
    }
    all += fmt::format("{}[{}]", all.empty() ? "" : ",", own);
  }
  return all;
}

}  // namespace

Result<Access> AccessTo(const Context& context, bool writing) {
  const Connection& connection = context.connection();
  ARK_ASSIGN(const std::string pool, context.PoolName());
  Access access{.entity = EntityOf(context, writing)};
  // Ceph can limit what a host puts in a key, but cannot make it leave a service out. So the host's
  // own capabilities insist on this one for the others.
  const std::string nothing = "allow r network 0.0.0.0/32";
  const std::vector<std::string> capabilities{"mon", "allow service mon r, allow service osd r",
                                              "osd", OsdCapabilities(pool, context.name(), writing),
                                              "mgr", nothing,
                                              "mds", nothing};
  ARK_ASSIGN(const Json keys, connection.Query(Json::Object({{"prefix", "auth get-or-create"},
                                                             {"entity", access.entity},
                                                             {"caps", capabilities}})));
  for (const Json& entry : keys.Elements()) {
    if (auto key = entry["key"].AsString()) access.options.emplace_back("key", std::move(*key));
  }
  if (access.options.size() != 1) return Error(ErrorCode::kInvalid, "Ceph's monitors gave no key");
  ARK_ASSIGN(std::string monitors, MonitorAddresses(connection));
  access.options.emplace_back("mon_host", std::move(monitors));
  for (const char* name : kInheritedOptions) {
    ARK_ASSIGN(std::string value, connection.Option(name));
    access.options.emplace_back(name, std::move(value));
  }
  return access;
}

Status RemoveKeys(const Context& context) {
  for (const bool writing : {true, false}) {
    ARK_TRY(context.connection().Command(
        Json::Object({{"prefix", "auth rm"}, {"entity", EntityOf(context, writing)}})));
  }
  return {};
}

Result<PoolReport> AskHealth(const Context& context, std::int64_t pool) {
  const Connection& connection = context.connection();
  const Json ask = Json::Object({{"prefix", "health"}});
  PoolReport report;
  ARK_ASSIGN(const Json health, connection.Query(ask));
  if (health["status"].AsString() != "HEALTH_OK") {
    ARK_ASSIGN(const std::string words, connection.Command(ask));
    report.trouble = words.substr(0, std::min(words.find('\n'), kTroubleBytesMax));
    report.degraded = health["status"].AsString() == "HEALTH_ERR" ||
                      std::ranges::any_of(kGraveChecks, [&](const char* check) {
                        return health["checks"][check]["severity"].AsString().has_value();
                      });
  }
  ARK_ASSIGN(const Json usage, connection.Query(Json::Object({{"prefix", "df"}})));
  for (const Json& each : usage["pools"].Elements()) {
    if (each["id"].AsUnsigned() != static_cast<std::uint64_t>(pool)) continue;
    report.stored_bytes = each["stats"]["stored"].AsUnsigned().value_or(0);
    report.available_bytes = each["stats"]["max_avail"].AsUnsigned().value_or(0);
  }
  return report;
}

}  // namespace ark::ceph
