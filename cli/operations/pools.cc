// ark pool

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <bit>
#include <filesystem>

#include "base/epoll_reactor.h"
#include "base/text/quantities.h"
#include "cli/command.h"
#include "cli/terminal.h"
#include "client/rados/rados_backend.h"
#include "proto/control/admin_client.h"

namespace ark {
namespace {

// In the order of v1::FailureDomain.
constexpr std::array<const char*, 3> kDomains{"host", "device", "rack"};
// Ceph's cost is by the object, so its own block devices choose this too.
constexpr std::uint32_t kCephShardBytes = 4 * kMiB;
constexpr Duration kCephLimit = 20s;

const char* DomainOf(const v1::PoolRecord& pool) {
  return v1::FailureDomain_IsValid(pool.domain()) ? kDomains.at(pool.domain()) : "unknown";
}

// In the order of v1::PoolEncryption.
constexpr std::array<const char*, 3> kEncryptions{"auto", "on", "off"};

const char* EncryptionOf(const v1::PoolRecord& pool) {
  return v1::PoolEncryption_IsValid(pool.encryption()) ? kEncryptions.at(pool.encryption())
                                                       : "unknown";
}

Result<v1::PoolEncryption> GivenEncryption(Invocation& call) {
  ARK_ASSIGN(const std::string word,
             call.Choice("--encryption", {kEncryptions.begin(), kEncryptions.end()}));
  return static_cast<v1::PoolEncryption>(std::ranges::find(kEncryptions, word) -
                                         kEncryptions.begin());
}

Json Describe(const v1::PoolRecord& pool) {
  const bool own = pool.external().empty();
  Json json = Json::Object({{"name", pool.name()},
                            {"replicas", own ? Json(pool.replicas()) : Json()},
                            {"domain", own ? Json(DomainOf(pool)) : Json()},
                            {"shard_size", pool.shard_bytes()},
                            {"encryption", own ? Json(EncryptionOf(pool)) : Json()},
                            {"host", pool.host().empty() ? Json() : Json(pool.host())},
                            {"ceph", Json()}});
  if (const Result<ceph::Locator> locator = ceph::DecodeLocator(pool.external())) {
    json.Set("ceph", Json::Object({{"pool", locator->pool_name},
                                   {"fsid", locator->fsid},
                                   {"user", locator->user},
                                   {"config", locator->config}}));
  }
  return json;
}

Status PlaceOnDevices(Invocation& call, v1::PoolRecord& pool) {
  for (const char* option : {"--ceph-user", "--ceph-config"}) {
    if (call.Has(option)) return call.WrongUsage(fmt::format("{} needs --ceph", option));
  }
  ARK_ASSIGN(const std::uint64_t replicas, call.Number("--replicas", 1, 3));
  ARK_ASSIGN(const std::string domain, call.Choice("--domain", {kDomains.begin(), kDomains.end()}));
  pool.set_replicas(
      call.Has("--host") && !call.Has("--replicas") ? 1 : static_cast<std::uint32_t>(replicas));
  pool.set_domain(
      static_cast<v1::FailureDomain>(std::ranges::find(kDomains, domain) - kDomains.begin()));
  pool.set_host(call.Text("--host"));
  ARK_ASSIGN(const v1::PoolEncryption encryption, GivenEncryption(call));
  pool.set_encryption(encryption);
  return {};
}

Status PlaceInCeph(Invocation& call, v1::PoolRecord& pool) {
  for (const char* option : {"--replicas", "--domain", "--host", "--encryption"}) {
    if (!call.Has(option)) continue;
    return call.WrongUsage(
        fmt::format("{} does not go with --ceph, where that is Ceph's to decide", option));
  }
  std::string user = call.Text("--ceph-user");
  if (user.starts_with("client.")) user.erase(0, user.find('.') + 1);
  std::error_code ignored;
  const ceph::Locator named{
      .pool_name = call.Text("--ceph"),
      .user = user,
      .config = std::filesystem::absolute(call.Text("--ceph-config"), ignored).string()};
  if (named.user.empty() || named.config.empty()) {
    return call.WrongUsage("--ceph-user and --ceph-config cannot be empty");
  }
  ARK_ASSIGN(const auto reactor, EpollReactor::Create());
  const Result<ceph::Locator> found = reactor->BlockOn(FindCephPool(*reactor, named, kCephLimit));
  if (!found) return found.error().While(fmt::format("cannot create pool '{}'", pool.name()));
  pool.set_replicas(1);
  pool.set_external(ceph::EncodeLocator(*found));
  if (!call.Has("--shard-size")) pool.set_shard_bytes(kCephShardBytes);
  return {};
}

Status CreatePool(Invocation& call) {
  v1::CreatePoolRequest request;
  v1::PoolRecord& pool = *request.mutable_pool();
  ARK_ASSIGN(*pool.mutable_name(), call.Name("POOL", "pool"));
  if (call.Has("--shard-size")) {
    ARK_ASSIGN(const std::uint64_t bytes, call.Size("--shard-size"));
    if (bytes < 256 * kKiB || bytes > 32 * kMiB || !std::has_single_bit(bytes)) {
      return call.WrongUsage("--shard-size takes a power of two from 256K to 32M");
    }
    pool.set_shard_bytes(static_cast<std::uint32_t>(bytes));
  }
  ARK_TRY(call.Has("--ceph") ? PlaceInCeph(call, pool) : PlaceOnDevices(call, pool));
  ARK_ASSIGN(const v1::PoolRecord made,
             ManagerClient(call.ark_dir()).Call(manager_rpc::kCreatePool, request));
  call.Report(Describe(made),
              fmt::format("Created pool {0}. Use it with 'ark create --pool {0}'.", made.name()));
  return {};
}

std::string WhereCopiesLie(const v1::PoolRecord& pool) {
  if (const Result<ceph::Locator> locator = ceph::DecodeLocator(pool.external())) {
    return "in Ceph's " + locator->pool_name;
  }
  return pool.host().empty() ? DomainOf(pool) : "on " + pool.host();
}

Status ListPools(Invocation& call) {
  ARK_ASSIGN(const v1::Topology topology,
             ManagerClient(call.ark_dir()).Call(manager_rpc::kGetTopology, {}));
  Json json = Json::Array();
  Table table{
      {"NAME", "REPLICAS", "DOMAIN", "SHARD", "VOLUMES", "STORED", "AVAILABLE", "ENCRYPTION"}};
  for (const v1::PoolInfo& pool : topology.pools()) {
    const v1::PoolRecord& record = pool.record();
    Json entry = Describe(record);
    entry.Set("groups", pool.groups());
    entry.Set("volumes", pool.volumes());
    entry.Set("stored", pool.stored_bytes());
    entry.Set("available", pool.available_bytes());
    json.Push(entry);
    table.push_back(
        {record.name(), record.external().empty() ? std::to_string(record.replicas()) : "-",
         WhereCopiesLie(record), FormatSize(record.shard_bytes()), std::to_string(pool.volumes()),
         FormatSize(pool.stored_bytes()), FormatSize(pool.available_bytes()),
         record.external().empty() ? EncryptionOf(record) : "-"});
  }
  call.Report(json, FormatListing(table));
  return {};
}

Status SetPool(Invocation& call) {
  v1::SetPoolRequest request;
  ARK_ASSIGN(*request.mutable_name(), call.Name("POOL", "pool"));
  ARK_ASSIGN(const v1::PoolEncryption encryption, GivenEncryption(call));
  request.set_encryption(encryption);
  ARK_ASSIGN(const v1::PoolRecord pool,
             ManagerClient(call.ark_dir()).Call(manager_rpc::kSetPool, request));
  call.Report(Describe(pool),
              fmt::format("Encryption of pool {} is {}.", pool.name(), EncryptionOf(pool)));
  return {};
}

Status RemovePool(Invocation& call) {
  v1::RemovePoolRequest request;
  ARK_ASSIGN(*request.mutable_name(), call.Name("POOL", "pool"));
  ARK_ASSIGN(const v1::PoolRecord pool,
             ManagerClient(call.ark_dir()).Call(manager_rpc::kRemovePool, request));
  call.Report(Describe(pool), fmt::format("Removed pool {}.", pool.name()));
  return {};
}

const CommandFamily kFamily(Section::kOperations, [] {
  const Parameter pool = Argument("POOL", "The pool");
  const Parameter encryption = Option("--encryption", "auto|on|off",
                                      "Of its data on the network; auto is off only on loopback");
  return std::vector<Command>{
      {"pool create",
       "Create a pool",
       CreatePool,
       {pool, Option("--replicas", "N", "Copies of the data").Default("3"),
        Option("--domain", "host|rack|device", "No two copies share one").Default("host"),
        Option("--shard-size", "SIZE", "The unit of placement: 1M by default, and 4M in Ceph"),
        encryption.Default("auto"),
        Option("--host", "NODE", "Keep the one copy on this host: a local disk"),
        Option("--ceph", "NAME", "Keep the volumes in this pool of a Ceph cluster"),
        Option("--ceph-user", "USER", "Whose key the hosts have").Default("ark"),
        Option("--ceph-config", "FILE", "The same path on every host")
            .Default("/etc/ceph/ceph.conf")}},
      {"pool set", "Change a pool, while guests run", SetPool, {pool, encryption.Required()}},
      {"pool ls", "List the pools", ListPools},
      {"pool rm", "Remove a pool that has no volumes", RemovePool, {pool}}};
});

}  // namespace
}  // namespace ark
