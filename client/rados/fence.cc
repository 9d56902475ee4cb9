#include "client/rados/fence.h"

#include <fmt/core.h>

#include <array>
#include <cerrno>

#include "base/codec.h"
#include "base/task_window.h"
#include "client/rados/objects.h"
#include "client/rados/placement.h"

namespace ark::ceph {
namespace {

constexpr const char* kLock = "writer";
constexpr std::uint8_t kSharedLock = 2;
// A frozen writer must not outlast its entry, but each entry adds to Ceph's map.
constexpr double kBlocklistSeconds = 366 * 24 * 3600;
// Room for a thousand lockers, where one is usual.
constexpr std::size_t kLockerListBytes = 64 * kKiB;
constexpr std::uint64_t kGroupsMax = 256 * kKiB;
constexpr std::size_t kProbesMax = 128;

struct Locker {
  std::string client;
  std::string cookie;
  std::string address;
};

Error Superseded() {
  return {ErrorCode::kFenced, "the volume has been taken over by another writer"};
}

std::string CookieOf(WriterEpoch writer) { return std::to_string(writer.value); }

// librados has only blocking calls for Ceph's class `lock`. Its arguments follow two versions and
// their length.
Task<Status> CallLock(Space& space, const char* method, std::string arguments) {
  Encoder input;
  input.Put(std::uint8_t{1}, std::uint8_t{1});
  input.PutString(arguments);
  Transaction call;
  call.Call("lock", method, AsText(input.bytes()));
  ARK_CO_ASSIGN(const bool applied, co_await space.Apply(kHeadObject, call));
  if (!applied)
    co_return Error(ErrorCode::kIo, fmt::format("Ceph refused the writer's {}", method));
  co_return Status();
}

Status CheckIsCurrent(const std::optional<Head>& head, WriterEpoch writer) {
  if (head && head->removed) return VolumeRemoved();
  return head && head->writer == writer ? Status() : Superseded();
}

Task<Status> RaiseHead(Space& space, Head wanted) {
  // Each failed condition is the progress of another fence.
  for (;;) {
    ARK_CO_ASSIGN(const std::optional<Head> head, co_await ReadHead(space));
    if (head && head->removed && wanted.removed) co_return Status();
    if (head && !wanted.removed && (head->removed || head->writer >= wanted.writer)) {
      co_return CheckIsCurrent(head, wanted.writer);
    }
    Transaction raise;
    if (head) raise.Require(kStateAttribute, EncodeHead(*head));
    if (!head) raise.RequireNew();
    raise.Set(kStateAttribute, EncodeHead(wanted));
    ARK_CO_ASSIGN(const bool applied, co_await space.Apply(kHeadObject, raise));
    if (applied) co_return Status();
  }
}

Result<std::vector<Locker>> ListLockers(const Context& context) {
  // The tag, and then the clients, cookies and addresses, each ended by a zero.
  std::array<std::string, 4> lists;
  std::array<std::size_t, 4> lengths{};
  lists.fill(std::string(kLockerListBytes, '\0'));
  lengths.fill(kLockerListBytes);
  int exclusive = 0;
  const ssize_t count = Rados().list_lockers(
      context.io(), kHeadObject, kLock, &exclusive, lists[0].data(), lengths.data(),
      lists[1].data(), &lengths[1], lists[2].data(), &lengths[2], lists[3].data(), &lengths[3]);
  if (count < 0) return RadosError(static_cast<int>(count), "listing the volume's writers");
  std::array<std::size_t, 4> used{};
  const auto next = [&](std::size_t list) {
    std::string word = lists[list].c_str() + used[list];
    used[list] += word.size() + 1;
    return word;
  };
  std::vector<Locker> lockers(static_cast<std::size_t>(count));
  for (Locker& locker : lockers) locker = {next(1), next(2), next(3)};
  return lockers;
}

// Gives a name in each placement group.
Result<std::vector<std::string>> Blocklist(const Context& context,
                                           const std::vector<Locker>& lockers) {
  const Connection& connection = context.connection();
  for (const Locker& locker : lockers) {
    // That would shut out its whole host. librados picks no such number, so it is not our writer.
    if (locker.address.ends_with("/0")) continue;
    ARK_TRY(connection.Command(Json::Object({{"prefix", "osd blocklist"},
                                             {"blocklistop", "add"},
                                             {"addr", locker.address},
                                             {"expire", kBlocklistSeconds}})));
  }
  ARK_TRY(connection.AwaitLatestMap());
  ARK_ASSIGN(const std::string pool, context.PoolName());
  ARK_ASSIGN(const Json answer,
             connection.Query(
                 Json::Object({{"prefix", "osd pool get"}, {"pool", pool}, {"var", "pg_num"}})));
  const std::uint64_t groups = answer["pg_num"].AsUnsigned().value_or(0);
  if (groups == 0 || groups > kGroupsMax) {
    return Error(ErrorCode::kInvalid, fmt::format("Ceph's pool has {} placement groups", groups));
  }
  return NamesInEveryGroup(context.name(), static_cast<std::uint32_t>(groups));
}

Task<Status> Probe(Space& space, std::string name) {
  ARK_CO_TRY(co_await space.Read(std::move(name)));
  co_return Status();
}

// The blocklist reaches the OSDs some time after the monitors have it. But no group answers a
// request before it has the map that the request was sent with.
Task<Status> SpreadMap(Space& space, const std::vector<std::string>& names) {
  TaskWindow window(kProbesMax);
  for (const std::string& name : names) {
    const bool healthy = co_await window.Room();
    if (!healthy) break;
    window.Add(Probe(space, name));
  }
  co_return co_await window.Finish();
}

Status BreakLocks(const Context& context, const std::vector<Locker>& lockers) {
  for (const Locker& locker : lockers) {
    const int result = Rados().break_lock(context.io(), kHeadObject, kLock, locker.client.c_str(),
                                          locker.cookie.c_str());
    if (result < 0 && result != -ENOENT) return RadosError(result, "unlocking the volume");
  }
  return {};
}

}  // namespace

Task<Status> Enrol(Space& space, WriterEpoch writer) {
  ARK_CO_TRY(co_await space.Ready());
  Encoder arguments;
  arguments.PutString(kLock);
  arguments.Put(kSharedLock);
  arguments.PutString(CookieOf(writer));
  // No tag, no description, no expiry and no flags.
  arguments.Put(std::uint32_t{0}, std::uint32_t{0}, std::uint64_t{0}, std::uint8_t{0});
  ARK_CO_TRY(co_await CallLock(space, "lock", arguments.Take()));
  ARK_CO_ASSIGN(const std::optional<Head> head, co_await ReadHead(space));
  co_return CheckIsCurrent(head, writer);
}

Task<Status> Withdraw(Space& space, WriterEpoch writer) {
  Encoder arguments;
  arguments.PutString(kLock);
  arguments.PutString(CookieOf(writer));
  return CallLock(space, "unlock", arguments.Take());
}

Task<Status> Fence(Space& space, Head wanted) {
  ARK_CO_TRY(co_await RaiseHead(space, wanted));
  const std::shared_ptr<Context> context = space.context();
  const auto list = [context] { return ListLockers(*context); };
  ARK_CO_ASSIGN(std::vector<Locker> lockers, co_await space.Run(list));
  if (!wanted.removed) {
    std::erase_if(lockers,
                  [&](const Locker& one) { return one.cookie == CookieOf(wanted.writer); });
    if (lockers.empty()) co_return Status();
    // The others are older, unless a newer fence has come in between.
    ARK_CO_ASSIGN(const std::optional<Head> head, co_await ReadHead(space));
    ARK_CO_TRY(CheckIsCurrent(head, wanted.writer));
  }
  if (lockers.empty()) co_return Status();
  const auto blocklist = [context, lockers] { return Blocklist(*context, lockers); };
  ARK_CO_ASSIGN(const std::vector<std::string> names, co_await space.Run(blocklist));
  ARK_CO_TRY(co_await SpreadMap(space, names));
  // Last, so that a fence that was interrupted is done again.
  const auto unlock = [context, lockers] { return BreakLocks(*context, lockers); };
  co_return co_await space.Run(unlock);
}

}  // namespace ark::ceph
