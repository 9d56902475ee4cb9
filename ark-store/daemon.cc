#include "ark-store/daemon.h"

#include <algorithm>
#include <condition_variable>
#include <set>
#include <thread>

#include "ark-store/encryption.h"
#include "ark-store/metrics.h"
#include "ark-store/orphans.h"
#include "ark-store/pacer.h"
#include "ark-store/point_server.h"
#include "ark-store/service.h"
#include "ark-store/store_folder.h"
#include "base/epoll_reactor.h"
#include "base/log.h"
#include "base/mailbox.h"
#include "base/tcp.h"
#include "base/text/quantities.h"
#include "proto/control/manager_client.h"
#include "proto/control/manager_link.h"
#include "proto/history/cluster_history.h"
#include "proto/history/messages.h"
#include "proto/history/policy.h"

namespace ark {
namespace {

constexpr Duration kRegisterPeriod = 100ms;
constexpr Duration kManagerLimit = 2s;
constexpr Duration kUpkeepPeriod = 1s;
// A group counts as in use for this long after a disk is closed, so that its last changes arrive.
constexpr Duration kGroupUseLinger = 60s;
constexpr Duration kHealPeriod = 2s;
// A store may miss a request without ever having seemed down.
constexpr Duration kComparePeriod = 60s;
constexpr Duration kConfirmPeriodMax = 5s;
constexpr Duration kIdleGroupConfirmPeriodMax = 600s;
constexpr Duration kPatrolPeriod = 60s;
constexpr Duration kNotableWait = 1s;

class StoreDaemon {
 public:
  StoreDaemon(const StoreDaemonOptions& options, Store& store, Reactor& reactor)
      : options_(options),
        store_(store),
        reactor_(reactor),
        network_(reactor),
        mailbox_(reactor),
        points_(reactor, store),
        service_(store, options.folder) {}

  Status Start(const std::string& uuid) {
    v1::StoreRecord record;
    ARK_ASSIGN(*record.mutable_data_address(), points_.Listen(network_, options_.data_address));
    store_.set_data_address(record.data_address());
    store_.set_connector([this](const std::string& address) { return service_.Connect(address); });
    ARK_ASSIGN(*record.mutable_rpc_address(), service_.Start(options_.rpc_address));
    Log(LogLevel::kInfo, "serving {} at {}, and points at {}", options_.folder,
        record.rpc_address(), record.data_address());
    record.set_uuid(uuid);
    record.set_name(options_.name);
    record.set_host(options_.host);
    record.set_path(options_.folder);

    if (!options_.managers.empty()) {
      manager_ = std::make_unique<ManagerClient>(options_.managers);
    } else if (!options_.ark_dir.empty()) {
      manager_ = std::make_unique<ManagerClient>(options_.ark_dir);
    }
    threads_.emplace_back([this] { reactor_.RunUntil([this] { return points_stopped_; }); });
    threads_.emplace_back([this] { Pulse(); });
    threads_.emplace_back([this] { Merge(); });
    threads_.emplace_back([this] { Heal(); });
    threads_.emplace_back([this] { Patrol(); });
    threads_.emplace_back([this] { KeepOrphans(); });
    if (manager_ != nullptr) threads_.emplace_back([this, record] { FollowManager(record); });
    return {};
  }

  void Stop() {
    store_.Stop();
    {
      const std::scoped_lock lock(mutex_);
      stopping_ = true;
    }
    changed_.notify_all();
    mailbox_.Post([this] { points_stopped_ = true; });
    service_.Stop();
    for (std::thread& thread : threads_) thread.join();
    link_.reset();
    store_.Flush();
  }

 private:
  // False once the daemon is stopping.
  bool Rest(Duration time) {
    std::unique_lock lock(mutex_);
    return !changed_.wait_for(lock, time, [this] { return stopping_; });
  }

  void Pulse() {
    do {
      store_.Tick();
      SendHeartbeat();
    } while (Rest(kMemberHeartbeatInterval));
  }

  void SendHeartbeat() {
    v1::StoreHeartbeat heartbeat;
    // The manager takes the report to cover every catalog up to its revision, so that comes first.
    std::unique_lock lock(mutex_);
    heartbeat.set_revision(revision_);
    if (OrphansDue()) heartbeat.add_work("checking that every history has two copies");
    lock.unlock();
    const StoreHealth health = store_.Health();
    heartbeat.set_capacity_bytes(health.capacity_bytes);
    heartbeat.set_used_bytes(health.used_bytes);
    for (const std::string& problem : health.problems) heartbeat.add_problems(problem);
    for (const std::string& work : health.work) heartbeat.add_work(work);
    lock.lock();
    heartbeat.set_store(id_);
    if (link_ != nullptr) link_->Send(heartbeat);
  }

  Pacer NewPacer() {
    return {options_.data_address, [this] {
              const std::scoped_lock lock(mutex_);
              return map_;
            }};
  }

  void Merge() {
    Pacer pacer = NewPacer();
    const Pace pace = [&pacer](bool behind) { return pacer.Step(behind); };
    do {
      pacer.Restart();
      const BootTime began = SystemClock().Now();
      while (store_.MergeStep(pace)) continue;
      if (const Duration waited = pacer.Restart(); waited >= kNotableWait) {
        Log(LogLevel::kInfo, "merging took {}, and gave way to guests for {} of that",
            FormatRoughDuration(SystemClock().Now() - began), FormatRoughDuration(waited));
      }
    } while (Rest(kUpkeepPeriod));
  }

  // Nothing without a catalog: it cannot know that there is nobody to ask.
  std::optional<Store::Peers> KnownPeers() {
    const std::scoped_lock lock(mutex_);
    if (manager_ != nullptr && revision_ == 0) return std::nullopt;
    Store::Peers peers;
    for (const auto& [address, peer] : peers_) peers.push_back(peer);
    return peers;
  }

  void Heal() {
    while (Rest(kHealPeriod)) {
      if (const auto peers = KnownPeers()) store_.Heal(*peers);
    }
  }

  void Patrol() {
    Pacer pacer = NewPacer();
    while (Rest(kPatrolPeriod)) {
      pacer.Restart();
      store_.Patrol(KnownPeers().value_or(Store::Peers()),
                    [&pacer](bool behind) { return pacer.Step(behind); });
    }
  }

  // Requires the mutex.
  bool OrphansDue() const { return roster_changes_ != roster_changes_checked_; }

  void KeepOrphans() {
    std::string complaint;
    for (std::unique_lock lock(mutex_); !stopping_; lock.lock()) {
      changed_.wait_for(lock, kComparePeriod, [this] { return stopping_ || OrphansDue(); });
      if (stopping_) return;
      const std::uint64_t roster_changes = roster_changes_;
      const std::vector<Colleague> colleagues = colleagues_;
      const std::set<std::uint64_t> fed = fed_volumes_;
      const std::set<HistoryKey> homed = homed_;
      lock.unlock();
      if (colleagues.empty()) continue;
      const Status copied = CopyOrphans(store_, colleagues, [&](const HistoryKey& key) {
        if (key.cluster != cluster_.load() || !fed.contains(key.volume.value))
          return Feeding::kNone;
        return homed.contains(key) ? Feeding::kHere : Feeding::kElsewhere;
      });
      if (!copied) {
        if (std::exchange(complaint, copied.error().message()) != complaint) {
          Log(LogLevel::kWarning, "some history has too few copies: {}", complaint);
        }
        Rest(kHealPeriod);
        continue;
      }
      lock.lock();
      roster_changes_checked_ = roster_changes;
      lock.unlock();
      SendHeartbeat();
    }
  }

  void FollowManager(const v1::StoreRecord& record) {
    v1::RegisterStoreRequest request;
    request.set_request_id(NewRequestId());
    *request.mutable_store() = record;
    std::string complaint;
    for (Duration pause = 10ms;; pause = std::min(2 * pause, kRegisterPeriod)) {
      const auto registered = manager_->Call(manager_rpc::kRegisterStore, request, kManagerLimit);
      if (registered) {
        const std::scoped_lock lock(mutex_);
        id_ = registered->store();
        cluster_ = ClusterId(registered->cluster());
        service_.Join(cluster_, id_, *manager_);
        link_ = std::make_unique<StoreLink>(*manager_,
                                            [this](const auto& catalog) { OnCatalog(catalog); });
        break;
      }
      if (std::exchange(complaint, registered.error().message()) != complaint) {
        Log(LogLevel::kWarning, "not registered yet: {}", complaint);
      }
      if (!Rest(pause)) return;
    }
    SendHeartbeat();
    Confirmations last;
    while (Rest(kUpkeepPeriod)) ConfirmDetached(last);
  }

  // When the manager last answered, and when ungrouped and idle groups' volumes were confirmed.
  struct Confirmations {
    std::optional<BootTime> listed{};
    BootTime ungrouped{};
    BootTime idle{};
  };

  // A pushed catalog may be old, so only an answer shows that detached volumes are still unchanged.
  // A group can be restored only as far as its idlest disk, so its disks are confirmed every time
  // while one is in use. Otherwise that is rare, since each confirmation of them is soon synced.
  void ConfirmDetached(Confirmations& last) {
    const BootTime now = SystemClock().Now();
    const Duration period = confirm_period_.load();
    // A whole use of a group may have gone unseen.
    const bool missed = !last.listed || now - *last.listed >= kGroupUseLinger / 2;
    const bool ungrouped = missed || now - last.ungrouped >= std::min(period, kConfirmPeriodMax);
    const bool idle = missed || now - last.idle >= period;
    if (!ungrouped && !has_groups_) return;
    const WallTime asked = SystemClock().WallNow();
    const auto list = manager_->Call(manager_rpc::kListVolumes, {}, kManagerLimit);
    if (!list) return;
    last = {now, ungrouped ? now : last.ungrouped, idle ? now : last.idle};
    std::set<std::string> in_use;
    for (const v1::VolumeRecord& volume : list->volumes()) {
      const WallTime released{Duration(volume.released_ns())};
      if (volume.has_holder() || asked - released < kGroupUseLinger) in_use.insert(volume.group());
    }
    for (const v1::VolumeRecord& volume : list->volumes()) {
      if (volume.group().empty() ? ungrouped : idle || in_use.contains(volume.group())) {
        (void)store_.Learn(FactsOf(volume, cluster_, asked));
      }
    }
  }

  Status TakeVolume(const v1::VolumeRecord& volume, ClusterId cluster) {
    const VolumeFacts facts = FactsOf(volume, cluster, {});
    for (int lane = 0; lane < volume.lanes_size(); ++lane) {
      if (volume.protect() && volume.removed_ns() == 0 &&
          std::ranges::count(volume.lanes(lane).stores(), id_) > 0) {
        ARK_TRY(store_.Open(facts, static_cast<std::uint32_t>(lane)));
      }
    }
    return store_.Learn(facts);
  }

  void OnCatalog(const v1::Catalog& catalog) {
    Duration confirm_period = kIdleGroupConfirmPeriodMax;
    bool has_groups = false;
    for (const v1::VolumeRecord& volume : catalog.volumes()) {
      if (const auto policy = ParsePolicy(volume.retention()); policy && volume.removed_ns() == 0) {
        confirm_period = std::min(confirm_period, policy->continuous / 8);
      }
      has_groups = has_groups || (!volume.group().empty() && volume.removed_ns() == 0);
      std::uint64_t& taken = volume_revisions_[volume.id()];
      if (taken == volume.revision()) continue;
      if (const Status done = TakeVolume(volume, ClusterId(catalog.cluster()))) {
        taken = volume.revision();
      } else {
        Log(LogLevel::kWarning, "volume '{}': {}", volume.name(), done.error().message());
      }
    }
    confirm_period_ = confirm_period;
    has_groups_ = has_groups;
    service_.Learn(catalog);
    NoteColleagues(catalog);
    changed_.notify_all();
  }

  void NoteColleagues(const v1::Catalog& catalog) {
    Result<ClusterMap> map = DecodeMap(catalog.map());
    const std::scoped_lock lock(mutex_);
    if (map) map_ = std::make_shared<const ClusterMap>(std::move(*map));
    revision_ = catalog.revision();
    auto known = std::exchange(peers_, {});
    colleagues_.clear();
    const std::string old_roster = std::exchange(roster_, {});
    for (const v1::StoreRecord& store : catalog.stores()) {
      colleagues_.push_back({store.id(), store.draining(), store.up() || store.id() == id_});
      roster_ += store.SerializeAsString();
      if (store.id() == id_) continue;
      auto& peer = peers_[store.rpc_address()] = known[store.rpc_address()];
      if (peer == nullptr) peer = service_.Connect(store.rpc_address());
      colleagues_.back().api = peer;
    }
    if (roster_ != old_roster) ++roster_changes_;
    fed_volumes_.clear();
    homed_.clear();
    for (const v1::VolumeRecord& volume : catalog.volumes()) {
      if (volume.protect() && volume.removed_ns() == 0) fed_volumes_.insert(volume.id());
      for (int lane = 0; lane < volume.lanes_size(); ++lane) {
        if (std::ranges::count(volume.lanes(lane).stores(), id_) == 0) continue;
        homed_.insert({cluster_, VolumeId(volume.id()), static_cast<std::uint32_t>(lane)});
      }
    }
  }

  const StoreDaemonOptions& options_;
  Store& store_;
  Reactor& reactor_;
  TcpNetwork network_;
  Mailbox mailbox_;
  PointServer points_;
  bool points_stopped_ = false;  // Of the reactor's thread.
  StoreService service_;
  std::unique_ptr<ManagerClient> manager_;
  std::atomic<ClusterId> cluster_;
  std::atomic<Duration> confirm_period_ = kConfirmPeriodMax;
  std::atomic<bool> has_groups_ = false;
  std::map<std::uint64_t, std::uint64_t> volume_revisions_;  // Of the link's thread.

  std::mutex mutex_;
  std::condition_variable changed_;
  bool stopping_ = false;
  std::uint32_t id_ = 0;        // Set once, before there is a link.
  std::uint64_t revision_ = 0;  // Of the last catalog.
  std::map<std::string, std::shared_ptr<StoreApi>> peers_;
  std::vector<Colleague> colleagues_;
  std::set<std::uint64_t> fed_volumes_;
  std::set<HistoryKey> homed_;
  std::shared_ptr<const ClusterMap> map_;
  std::string roster_;  // Changes when a store comes or goes.
  std::uint64_t roster_changes_ = 0;
  std::uint64_t roster_changes_checked_ = 0;  // When the orphans were last looked after.
  std::unique_ptr<StoreLink> link_;
  std::vector<std::thread> threads_;
};

}  // namespace

Status RunStoreDaemon(const StoreDaemonOptions& options, const std::function<void()>& wait) {
  ARK_ASSIGN(StoreFolder folder, OpenStoreFolder(options.folder, FolderAccess::kOwn,
                                                 {options.layer_folder, options.key_file}));
  folder.options.quota_bytes = options.quota_bytes;
  if (folder.encrypted) {
    folder.options.quota_bytes = options.quota_bytes / kSectorBytes * kSealedPayloadBytes;
  }
  ARK_ASSIGN(const auto store, Store::Load(folder.options));
  ARK_ASSIGN(const auto reactor, EpollReactor::Create());
  StoreDaemon daemon(options, *store, *reactor);
  ARK_TRY(daemon.Start(folder.uuid));
  const MetricsSource metrics([&store](Scrape& scrape) { CollectStore(*store, scrape); });
  wait();
  daemon.Stop();
  return {};
}

}  // namespace ark
