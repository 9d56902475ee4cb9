#include "agent/filler.h"

#include <algorithm>
#include <map>
#include <mutex>
#include <set>
#include <thread>

#include "agent/fill_crew.h"
#include "base/epoll_reactor.h"
#include "base/log.h"
#include "base/mailbox.h"
#include "proto/control/manager_client.h"
#include "proto/history/history.h"

namespace ark {
namespace {

// Each has up to 8 MiB in flight on each thread. The others wait their turn.
constexpr std::size_t kFillsMax = 16;
constexpr Duration kRetryDelay = 500ms;
constexpr Duration kLastingRetryDelay = 10s;
// A store needs the pin until it has heard of the new volume, to share the point with its history.
constexpr Duration kReleaseDelay = 2s;
// A restore pins its point first and makes its volume next, so a pin this old without one is left
// from a command that died.
constexpr Duration kOrphanAge = std::chrono::hours(1);

std::vector<v1::StoreRecord> StoresOf(const v1::Catalog& catalog) {
  return {catalog.stores().begin(), catalog.stores().end()};
}

HistoryClient ClientOf(const std::vector<v1::StoreRecord>& stores) {
  std::vector<std::string> addresses;
  std::vector<std::string> down;
  for (const v1::StoreRecord& store : stores) {
    addresses.push_back(store.rpc_address());
    if (!store.up()) down.push_back(store.rpc_address());
  }
  return HistoryClient::Connect(addresses, down);
}

bool NeedsParent(const v1::VolumeRecord& volume) {
  return volume.has_parent() && !volume.parent().filled() && volume.removed_ns() == 0;
}

// Waiting will not help; an operator might.
bool IsLasting(const Error& error) {
  return error.code() == ErrorCode::kCorrupt || error.code() == ErrorCode::kNotFound ||
         error.code() == ErrorCode::kNoSpace;
}

// Calls to the manager and to the stores' control service block the thread. That delays the start
// and the end of fills, but not their data, which the crew moves.
class FillerThread final : public Filler {
 public:
  FillerThread(ManagerClient& manager, std::string agent, std::string ark_dir,
               std::unique_ptr<EpollReactor> reactor)
      : manager_(manager),
        agent_(std::move(agent)),
        reactor_(std::move(reactor)),
        mailbox_(*reactor_),
        crew_(*reactor_, mailbox_, std::move(ark_dir)),
        sweep_(*reactor_, [this] { Sweep(); }),
        thread_([this] { reactor_->RunUntil([this] { return stopping_; }); }) {}
  ~FillerThread() override {
    mailbox_.Post([this] { stopping_ = true; });
    thread_.join();
  }

  void Follow(std::shared_ptr<const v1::Catalog> catalog) override {
    mailbox_.Post([this, catalog] { Plan(catalog); });
  }

  void Report(v1::AgentHeartbeat& heartbeat) override {
    const std::scoped_lock lock(mutex_);
    for (const auto& [id, report] : reports_) *heartbeat.add_restores() = report;
  }

 private:
  struct Job {
    std::string parent;  // As serialised. The job starts over if that changes.
    Task<> task;
  };

  bool IsOurs(std::uint64_t number) const {
    const auto& agents = catalog_->live_agents();
    return !agents.empty() && agents[static_cast<int>(number % agents.size())] == agent_;
  }

  void Plan(std::shared_ptr<const v1::Catalog> catalog) {
    Result<ClusterMap> map = DecodeMap(catalog->map());
    if (!map) return;
    catalog_ = std::move(catalog);
    crew_.OfferMap(std::move(*map));
    std::map<std::uint64_t, Job> jobs;
    std::set<std::uint64_t> paused;
    std::size_t done = 0;
    for (const v1::VolumeRecord& volume : catalog_->volumes()) {
      if (volume.has_parent() && !NeedsParent(volume)) ++done;
      if (NeedsParent(volume) && volume.parent().paused()) paused.insert(volume.id());
      if (!NeedsParent(volume) || !volume.parent().fill() || volume.parent().paused() ||
          !IsOurs(volume.id()) || jobs.size() >= kFillsMax) {
        continue;
      }
      Job& job = jobs[volume.id()] = std::move(jobs_[volume.id()]);
      if (std::string parent = volume.parent().SerializeAsString(); parent != job.parent) {
        job = {std::move(parent), Run(volume)};
      }
    }
    jobs_ = std::move(jobs);
    if (jobs_.empty()) crew_.Dismiss();
    if (std::exchange(restores_done_, done) != done || !sweep_.running()) {
      sweep_.Start(done > 0 ? kReleaseDelay : kOrphanAge);
    }
    const std::scoped_lock lock(mutex_);
    std::erase_if(reports_, [&](const auto& entry) {
      return !jobs_.contains(entry.first) && !paused.contains(entry.first);
    });
    for (auto& [id, report] : reports_) {
      if (paused.contains(id)) report.clear_failure();
    }
  }

  template <typename Edit>
  void EditReport(const v1::VolumeRecord& volume, Edit edit) {
    const std::scoped_lock lock(mutex_);
    v1::RestoreReport& report = reports_[volume.id()];
    report.set_volume(volume.id());
    edit(report);
  }

  Task<> Run(v1::VolumeRecord volume) {
    co_await reactor_->Yield();
    for (std::string last_failure;;) {
      const Status filled = co_await Attempt(volume);
      if (filled) break;
      const Error& error = filled.error();
      if (last_failure != error.message()) {
        last_failure = error.message();
        Log(LogLevel::kWarning, "filling volume '{}': {}", volume.name(), error.message());
      }
      EditReport(volume, [&error](v1::RestoreReport& report) {
        report.set_failure(error.message());
        report.set_lasting(IsLasting(error));
      });
      co_await reactor_->Sleep(IsLasting(error) ? kLastingRetryDelay : kRetryDelay);
    }
    Log(LogLevel::kInfo, "volume '{}' is filled", volume.name());
  }

  Task<Status> Attempt(const v1::VolumeRecord& volume) {
    ARK_CO_ASSIGN(const PointDescriptor point, LocateParent(StoresOf(*catalog_), volume));
    const FillCrew::Progress progress = [this, &volume](std::uint64_t done, std::uint64_t total) {
      EditReport(volume, [&](v1::RestoreReport& report) {
        // A new attempt first passes over what the last one did.
        if (total == report.total_bytes() && done <= report.done_bytes()) return;
        report.set_done_bytes(done);
        report.set_total_bytes(total);
        report.clear_failure();
        report.clear_lasting();
      });
    };
    const FillOrder order{.point = point,
                          .volume = VolumeId(volume.id()),
                          .size = volume.size(),
                          .parent_size = volume.parent().size(),
                          .bytes_per_second = volume.parent().fill_bytes_per_second()};
    ARK_CO_TRY(co_await crew_.Fill(order, progress));

    v1::UpdateVolumesRequest request;
    v1::VolumeChange& change = *request.add_changes();
    change.set_id(volume.id());
    change.set_parent_filled(true);
    ARK_CO_TRY(manager_.Call(manager_rpc::kUpdateVolumes, request));
    co_return Status();
  }

  void Sweep() {
    const Status swept = IsOurs(0) ? ReleaseUnusedParents() : Status();
    sweep_.Start(swept ? kOrphanAge : kLastingRetryDelay);
  }

  Status ReleaseUnusedParents() {
    // Read afresh, and after the time: an old catalog would lack the volumes of later pins.
    const WallTime now = reactor_->clock().WallNow();
    ARK_ASSIGN(const v1::Catalog catalog, manager_.Call(manager_rpc::kGetCatalog, {}));
    std::map<std::string, bool> needed;
    for (const v1::VolumeRecord& volume : catalog.volumes()) {
      needed[volume.parent().pin()] |= NeedsParent(volume);
    }
    if (catalog.stores().empty()) return {};
    return ClientOf(StoresOf(catalog)).ReleaseParents([&](const std::string& pin) {
      const auto known = needed.find(pin);
      return known != needed.end() ? !known->second : now - TimeOfParentPin(pin) > kOrphanAge;
    });
  }

  ManagerClient& manager_;
  const std::string agent_;
  std::mutex mutex_;
  std::map<std::uint64_t, v1::RestoreReport> reports_;  // Under the mutex.

  std::unique_ptr<EpollReactor> reactor_;
  Mailbox mailbox_;
  FillCrew crew_;
  std::shared_ptr<const v1::Catalog> catalog_;
  std::map<std::uint64_t, Job> jobs_;
  std::size_t restores_done_ = 0;
  Timer sweep_;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace

Result<PointDescriptor> LocateParent(const std::vector<v1::StoreRecord>& stores,
                                     const v1::VolumeRecord& volume) {
  return ClientOf(stores).ResolveParent(volume.parent().name(), volume.parent().pin());
}

Result<std::unique_ptr<Filler>> Filler::Start(ManagerClient& manager, std::string agent,
                                              std::string ark_dir) {
  ARK_ASSIGN(std::unique_ptr<EpollReactor> reactor, EpollReactor::Create());
  return std::make_unique<FillerThread>(manager, std::move(agent), std::move(ark_dir),
                                        std::move(reactor));
}

}  // namespace ark
