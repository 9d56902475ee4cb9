#include "agent/agent.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <fstream>
#include <future>
#include <random>
#include <tuple>

#include "base/log.h"
#include "proto/history/cluster_history.h"
#include "proto/history/store_client.h"

namespace ark {
namespace {

constexpr const char* kSyncMethod = "/ark.v1.Agent/Sync";
constexpr const char* kActivityMethod = "/ark.v1.Agent/GetActivity";
constexpr Duration kSyncLimitMax = std::chrono::hours(24);
constexpr Duration kResolveSyncLimit = 3s;
constexpr Duration kForwardMargin = 2s;
constexpr Duration kDrainLimit = 2s;
// A frozen guest never lets go of its ring, but adds nothing to it either.
constexpr Duration kDismissalLimit = 2s;
constexpr Duration kHandOverLimit = 5s;
constexpr Duration kHandOverRecheck = 2ms;
constexpr Duration kReportDelay = 50ms;
constexpr Duration kLookupLimit = 700ms;

[[noreturn]] void Quit(const Error& why) {
  Log(LogLevel::kError, "{}", why.message());
  std::_Exit(EXIT_FAILURE);
}

// By this the manager knows the folder again after a move.
Result<std::string> FolderId(const std::string& folder) {
  constexpr std::size_t kDigits = 16;
  const std::string path = folder + "/id";
  std::string id;
  std::ifstream(path) >> id;
  if (id.size() == kDigits) return id;
  std::random_device random;
  id = fmt::format("{:08x}{:08x}", random(), random());
  const Fd file(open(path.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600));
  if (!file.valid() || write(file.get(), id.data(), kDigits) < 0 || fsync(file.get()) != 0) {
    return Error::FromErrno(errno, "writing " + path);
  }
  return id;
}

}  // namespace

Agent::Agent(Host& host, std::string origin)
    : host_(host),
      origin_(std::move(origin)),
      catalog_changed_(host.reactor),
      tick_(host.reactor, [this] { OnTick(); }),
      report_(host.reactor, [this] { SendHeartbeat(); }),
      link_(
          host.manager,
          [this](const v1::Catalog& catalog) {
            host_.mailbox.Post([this, catalog] { OnCatalog(catalog); });
          },
          Quit) {
  tick_.Start({});
}

Status Agent::Listen(const std::string& address) {
  ARK_ASSIGN(const std::string folder_id, FolderId(host_.budget.spool_folder));
  origin_ += '\n' + folder_id;
  ARK_ASSIGN(filler_, Filler::Start(host_.manager, host_.name, host_.ark_dir));
  server_ = RpcServer::Create();
  server_->AddUnary<v1::agent::SyncRequest>(
      kSyncMethod, Role::kHypervisor,
      [this](const v1::agent::SyncRequest& request) -> Result<v1::agent::SyncReply> {
        const auto answer = std::make_shared<std::promise<Result<ProtectionReport>>>();
        std::future<Result<ProtectionReport>> answered = answer->get_future();
        host_.mailbox.Post([this, request, answer] {
          tasks_.Spawn(ServeSync(
              VolumeId(request.volume()),
              request.durable() ? SyncMode::kDurable : SyncMode::kGlance,
              Duration(request.limit_ns()),
              [answer](Result<ProtectionReport> report) { answer->set_value(std::move(report)); }));
        });
        ARK_ASSIGN(const ProtectionReport report, answered.get());
        v1::agent::SyncReply reply;
        reply.set_report(EncodeReport(report));
        return reply;
      });
  server_->AddUnary<v1::agent::ActivityRequest>(
      kActivityMethod, Role::kAnyMember,
      [this](const auto& /*request*/) { return Result<v1::agent::Activity>(AwaitSurvey()); });
  ARK_ASSIGN(address_, server_->Start(address));
  metrics_.emplace([this](Scrape& scrape) { ExportActivity(AwaitSurvey(), scrape); });
  return {};
}

v1::agent::Activity Agent::Survey() {
  const BootTime now = host_.reactor.Now();
  v1::agent::Activity activity;
  activity.set_now_ns(now.time_since_epoch().count());
  activity.set_unsent_memory_bytes(host_.budget.memory_bytes);
  activity.set_unsent_spool_bytes(host_.budget.spool_bytes);
  for (const auto& [id, volume] : volumes_) {
    const v1::VolumeRecord& record = volume->record();
    if (record.removed_ns() != 0 || !record.staged_for().empty()) continue;
    if (StewardOf(record) == host_.name) *activity.add_volumes() = ActivityOf(*volume, now);
  }
  return activity;
}

v1::agent::Activity Agent::AwaitSurvey() {
  const auto answer = std::make_shared<std::promise<v1::agent::Activity>>();
  std::future<v1::agent::Activity> answered = answer->get_future();
  host_.mailbox.Post([this, answer] { answer->set_value(Survey()); });
  return answered.get();
}

std::string Agent::StewardOf(const v1::VolumeRecord& record) const {
  if (record.has_holder()) return record.holder().agent();
  const auto& live = catalog_.live_agents();
  if (live.empty() || record.last_agent() == host_.name) return host_.name;
  if (std::ranges::count(live, record.last_agent()) > 0) return record.last_agent();
  return live[static_cast<int>(record.id() % static_cast<std::uint64_t>(live.size()))];
}

std::shared_ptr<LocalVolume> Agent::Adopt(const v1::VolumeRecord& record) {
  std::shared_ptr<LocalVolume>& volume = volumes_[VolumeId(record.id())];
  if (volume) {
    volume->Update(record);
  } else {
    volume = std::make_shared<LocalVolume>(host_, record);
  }
  return volume;
}

bool Agent::Honours(const Lease& lease) const {
  const auto volume = volumes_.find(lease.volume);
  if (volume == volumes_.end()) return false;
  const v1::VolumeRecord& record = volume->second->record();
  return record.writer_epoch() == lease.epoch.value && record.has_holder() &&
         record.holder().attachment() == lease.token;
}

void Agent::OnCatalog(v1::Catalog catalog) {
  if (const Status learnt = host_.LearnMap(catalog.map()); !learnt) {
    Log(LogLevel::kError, "ignoring the manager's catalog: {}", learnt.error().message());
    return;
  }
  const bool probed = catalog.probe() != catalog_.probe();
  catalog_ = std::move(catalog);
  catalog_changed_.WakeAll();
  external_pools_.Follow(catalog_);
  filler_->Follow(std::make_shared<const v1::Catalog>(catalog_));
  for (const v1::StoreRecord& record : catalog_.stores()) {
    const StoreId id(record.id());
    Host::Store& store = host_.stores.try_emplace(id, host_.reactor, host_.mailbox).first->second;
    if (store.record.SerializeAsString() == record.SerializeAsString()) continue;
    store.record = record;
    store.api = ConnectStore(record.rpc_address());
    for (const auto& [volume_id, volume] : volumes_) {
      if (volume->protector()) volume->protector()->Recheck(id);
    }
  }
  for (const v1::VolumeRecord& record : catalog_.volumes()) {
    if (volumes_.contains(VolumeId(record.id())) ||
        (record.removed_ns() == 0 && StewardOf(record) == host_.name)) {
      Adopt(record);
    }
  }
  // Soon enough for `ark wait`, and late enough for the stores to have answered.
  if (probed) SendHeartbeat();
  if (!report_.running()) report_.Start(kReportDelay);
}

void Agent::OnTick() {
  tick_.Start(kMemberHeartbeatInterval);
  host_.wall.Sample();
  std::erase_if(volumes_, [this](const auto& entry) {
    const LocalVolume& volume = *entry.second;
    const bool ours = volume.record().removed_ns() == 0 && StewardOf(volume.record()) == host_.name;
    return !ours && entry.second.use_count() == 1 &&
           (!volume.protector() || !volume.protector()->sending());
  });
  std::vector<IdleTicks::Sighting> attached;
  for (const auto& [id, volume] : volumes_) {
    if (!volume->connected() || !volume->protector()) continue;
    attached.push_back({id, volume->record().group(), volume->protector()->progress()});
  }
  for (const VolumeId id : idle_ticks_.Choose(attached)) volumes_.at(id)->protector()->Tick();
  SendHeartbeat();
}

void Agent::SendHeartbeat() {
  v1::AgentHeartbeat heartbeat;
  heartbeat.set_agent(host_.name);
  heartbeat.set_origin(origin_);
  heartbeat.set_pid(static_cast<std::uint32_t>(getpid()));
  heartbeat.set_address(address_);
  heartbeat.set_revision(catalog_.revision());
  heartbeat.set_probe(catalog_.probe());
  for (const std::uint64_t token : host_.locks.Alive()) heartbeat.add_attachments(token);
  for (const auto& [id, volume] : volumes_) {
    const v1::VolumeRecord& record = volume->record();
    if (record.removed_ns() != 0 || StewardOf(record) != host_.name) continue;
    const ProtectionReport report = volume->protector()
                                        ? volume->protector()->Report()
                                        : ProtectionReport{.state = Protection::kOff};
    v1::VolumeProtection& protection = *heartbeat.add_volumes();
    protection.set_volume(id.value);
    protection.set_state(static_cast<v1::ProtectionState>(report.state));
    protection.set_lag_seconds(report.lag_seconds);
    protection.set_reason(report.reason);
    if (report.state == Protection::kCatchingUp) {
      heartbeat.add_work(fmt::format("the history of volume '{}' is catching up", record.name()));
    }
  }
  filler_->Report(heartbeat);
  external_pools_.Report(heartbeat);
  link_.Send(heartbeat);
}

const v1::VolumeRecord* Agent::FindInCatalog(VolumeId volume) const {
  const auto record = std::ranges::find(catalog_.volumes(), volume.value, &v1::VolumeRecord::id);
  return record == catalog_.volumes().end() ? nullptr : &*record;
}

bool Agent::HasLiveWriter(const v1::VolumeRecord& record) const {
  if (!record.has_holder()) return false;
  const v1::WriterHolder& holder = record.holder();
  return holder.agent() == host_.name
             ? host_.locks.IsAlive(holder.attachment())
             : std::ranges::count(catalog_.live_agents(), holder.agent()) > 0;
}

void Agent::Release(const Lease& lease) { tasks_.Spawn(ReleaseWriter(lease)); }

Task<> Agent::ReleaseWriter(Lease lease) {
  v1::ReleaseWriterRequest request;
  request.set_id(lease.volume.value);
  request.set_writer_epoch(lease.epoch.value);
  // If this fails, the next writer finds the holder dead instead.
  std::ignore = co_await host_.Call(manager_rpc::kReleaseWriter, request);
}

Task<Result<ProtectionReport>> Agent::Sync(std::string name, SyncMode mode, Duration limit) {
  limit = std::clamp<Duration>(limit, 1ms, kSyncLimitMax);
  Result<v1::VolumeAndMap> found = co_await host_.GetVolume(VolumeId(), name, kLookupLimit);
  if (!found && !found.Is(ErrorCode::kNotFound)) {
    // The history goes on without the manager, and so does this.
    for (const auto& [id, volume] : volumes_) {
      if (volume->record().name() != name || volume->record().removed_ns() != 0) continue;
      found = v1::VolumeAndMap();
      *found->mutable_volume() = volume->record();
      break;
    }
  }
  if (!found) co_return found.error();
  const v1::VolumeRecord& record = found->volume();
  const std::string steward = StewardOf(record);
  if (steward == host_.name || !record.protect()) co_return co_await SyncHere(record, mode, limit);
  co_return co_await SyncThere(steward, VolumeId(record.id()), mode, limit);
}

Task<Result<ProtectionReport>> Agent::SyncHere(v1::VolumeRecord record, SyncMode mode,
                                               Duration limit) {
  const std::shared_ptr<LocalVolume> volume = Adopt(record);
  const std::shared_ptr<Protector> protector = volume->protector();
  if (!protector) co_return ProtectionReport{.state = Protection::kOff};
  co_return co_await protector->Sync(mode, limit);
}

Task<Result<ProtectionReport>> Agent::SyncThere(std::string agent, VolumeId volume, SyncMode mode,
                                                Duration limit) {
  const auto index =
      std::ranges::find(catalog_.live_agents(), agent) - catalog_.live_agents().begin();
  const std::string doing = fmt::format("asking the agent of host '{}'", agent);
  if (index >= catalog_.agent_addresses_size()) {
    co_return Error(ErrorCode::kUnavailable, "it is not running").While(doing);
  }
  v1::agent::SyncRequest request;
  request.set_volume(volume.value);
  request.set_limit_ns(limit.count());
  request.set_durable(mode == SyncMode::kDurable);
  const auto call = [address = catalog_.agent_addresses(static_cast<int>(index)), request,
                     limit]() -> Result<ProtectionReport> {
    v1::agent::SyncReply reply;
    ARK_TRY(RpcChannel::To(address, Role::kHypervisor)
                ->Call(kSyncMethod, request, reply, limit + kForwardMargin));
    return DecodeReport(reply.report());
  };
  const Result<ProtectionReport> report = co_await host_.slow_workers.Run(call);
  if (!report) co_return report.error().While(doing);
  co_return report;
}

Task<> Agent::ServeSync(VolumeId volume, SyncMode mode, Duration limit,
                        std::function<void(Result<ProtectionReport>)> answer) {
  const Result<v1::VolumeAndMap> found = co_await host_.GetVolume(volume, std::string());
  if (!found) co_return answer(found.error());
  limit = std::clamp<Duration>(limit, 1ms, kSyncLimitMax);
  answer(co_await SyncHere(found->volume(), mode, limit));
}

Task<bool> Agent::AwaitFill(VolumeId volume, Duration limit) {
  const BootTime deadline = host_.reactor.Now() + std::clamp<Duration>(limit, {}, kSyncLimitMax);
  for (;;) {
    const v1::VolumeRecord* record = FindInCatalog(volume);
    if (record != nullptr && record->parent().filled()) co_return true;
    if (host_.reactor.Now() >= deadline) co_return false;
    co_await catalog_changed_.WaitFor(deadline - host_.reactor.Now());
  }
}

Task<Result<PointDescriptor>> Agent::Resolve(PointName point) {
  // The steps below would each wait for a silent manager, and the caller would blame this agent.
  const Result<v1::VolumeAndMap> known = co_await host_.GetVolume(VolumeId(), point.volume);
  if (known.Is(ErrorCode::kUnavailable)) co_return known.error();
  const auto resolve = [this, point]() -> Result<PointDescriptor> {
    ARK_ASSIGN(const ClusterHistory history, LocateHistory(host_.manager, point.volume));
    return history.client.Resolve(point, history.live);
  };
  if (point.kind != PointName::Kind::kLatest) {
    Result<PointDescriptor> resolved = co_await host_.slow_workers.Run(resolve);
    if (resolved || point.kind != PointName::Kind::kTime) co_return resolved;
  }
  // The stores may not have heard of the last moments yet. If they cannot, they say what they have.
  std::ignore = co_await Sync(point.volume, SyncMode::kGlance, kResolveSyncLimit);
  co_return co_await host_.slow_workers.Run(resolve);
}

Task<> Agent::Drain() {
  std::vector<Task<Result<ProtectionReport>>> syncs;
  const auto volumes = volumes_;
  for (const auto& [id, volume] : volumes) {
    if (volume->connected() || (volume->protector() && volume->protector()->sending())) {
      syncs.push_back(SyncHere(volume->record(), SyncMode::kDurable, kDrainLimit));
    }
  }
  for (const auto& sync : syncs) std::ignore = co_await sync;
  co_await HandOver();
}

Task<> Agent::HandOver() {
  const BootTime began = host_.reactor.Now();
  if (dismiss_) dismiss_();
  const auto connected = [](const auto& entry) { return entry.second->connected(); };
  const auto sending = [](const auto& entry) {
    return entry.second->protector() && entry.second->protector()->sending();
  };
  for (;;) {
    const Duration spent = host_.reactor.Now() - began;
    const bool awaited = spent < kDismissalLimit && std::ranges::any_of(volumes_, connected);
    if (spent >= kHandOverLimit || (!awaited && std::ranges::none_of(volumes_, sending))) break;
    co_await host_.reactor.Sleep(kHandOverRecheck);
  }
}

}  // namespace ark
