#include "libvirt-hooks/listener.h"

#include <array>
#include <atomic>
#include <condition_variable>
#include <cstdlib>
#include <map>
#include <mutex>
#include <thread>

#include "base/log.h"
#include "base/text/quantities.h"
#include "libvirt-hooks/grants.h"
#include "libvirt-hooks/keeper.h"

namespace ark::virt {
namespace {

// No event tells of a write to NVRAM or a TPM, nor of the end of a snapshot without memory.
constexpr Duration kRoundInterval = 2s;
constexpr Duration kReconnectDelay = 500ms;

// Rings are counted, so that one that comes while its hearer is busy is not lost.
class Bell {
 public:
  void Ring() {
    const std::lock_guard lock(mutex_);
    ++rings_;
    rung_.notify_all();
  }
  void Wait(std::uint64_t& heard, Duration limit) {
    std::unique_lock lock(mutex_);
    rung_.wait_for(lock, limit, [&] { return rings_ != heard; });
    heard = rings_;
  }

 private:
  std::mutex mutex_;
  std::condition_variable rung_;
  std::uint64_t rings_ = 0;
};

// A thread for each domain, so that one that waits for its QEMU keeps no other paused.
class Minder {
 public:
  Minder(const std::string& ark_dir, Pins& pins)
      : keeper_(ark_dir, pins), thread_([this] { Run(); }) {}
  Minder(const Minder&) = delete;
  Minder& operator=(const Minder&) = delete;
  ~Minder() {
    ending_ = true;
    bell_.Ring();
    thread_.join();
  }

  void Visit(Domain domain) {
    const std::lock_guard lock(mutex_);
    next_ = std::move(domain);
    bell_.Ring();
  }
  bool IsIdle() {
    const std::lock_guard lock(mutex_);
    return !next_ && !busy_;
  }

 private:
  void Run() {
    for (std::uint64_t heard = 0; !ending_; bell_.Wait(heard, std::chrono::hours(1))) {
      std::unique_lock lock(mutex_);
      const Domain domain = std::exchange(next_, nullptr);
      if (!domain) continue;
      busy_ = true;
      lock.unlock();
      keeper_.Tend(domain);
      lock.lock();
      busy_ = false;
    }
  }

  Keeper keeper_;
  Bell bell_;
  std::mutex mutex_;
  Domain next_;
  bool busy_ = false;
  std::atomic<bool> ending_ = false;
  std::thread thread_;
};

// libvirt passes each kind of event other arguments, and takes every callback as one type.
template <typename... Details>
virConnectDomainEventGenericCallback Ringer() {
  int (*callback)(virConnect*, virDomain*, Details..., void*) = [](virConnect*, virDomain*,
                                                                   Details..., void* bell) {
    static_cast<Bell*>(bell)->Ring();
    return 0;
  };
  return reinterpret_cast<virConnectDomainEventGenericCallback>(
      reinterpret_cast<void (*)()>(callback));
}

class Listener {
 public:
  explicit Listener(std::string ark_dir) : ark_dir_(std::move(ark_dir)), pins_(ark_dir_) {}

  // Returns why the connection has ended.
  Error Follow(const Connection& connection) {
    std::vector<int> subscriptions;
    for (const auto& [event, callback] :
         {std::pair(VIR_DOMAIN_EVENT_ID_LIFECYCLE, Ringer<int, int>()),
          std::pair(VIR_DOMAIN_EVENT_ID_DEVICE_ADDED, Ringer<const char*>()),
          std::pair(VIR_DOMAIN_EVENT_ID_DEVICE_REMOVED, Ringer<const char*>()),
          std::pair(VIR_DOMAIN_EVENT_ID_TRAY_CHANGE, Ringer<const char*, int>()),
          std::pair(VIR_DOMAIN_EVENT_ID_JOB_COMPLETED, Ringer<virTypedParameter*, int>())}) {
      // Without events, the rounds do the same work a little later.
      subscriptions.push_back(virConnectDomainEventRegisterAny(connection.get(), nullptr, event,
                                                               callback, &bell_, nullptr));
    }
    Status round;
    for (std::uint64_t heard = 0; (round = MakeRound(connection));)
      bell_.Wait(heard, kRoundInterval);
    for (const int id : subscriptions) virConnectDomainEventDeregisterAny(connection.get(), id);
    return round.error();
  }

 private:
  Status MakeRound(const Connection& connection) {
    virDomain** list = nullptr;
    const int count =
        virConnectListAllDomains(connection.get(), &list, VIR_CONNECT_LIST_DOMAINS_ACTIVE);
    if (count < 0) return LastError("lost libvirt");
    const std::unique_ptr<void, decltype(&std::free)> owner(static_cast<void*>(list), std::free);
    std::map<std::string, Domain> running;
    for (int i = 0; i < count; ++i) {
      // With the id, which is new at each start: hooks and other hosts have written the ledger
      // since.
      running[fmt::format("{} {}", virDomainGetID(list[i]), virDomainGetName(list[i]))] =
          Domain(list[i], virDomainFree);
    }
    for (const auto& [key, domain] : running) {
      minders_.try_emplace(key, ark_dir_, pins_).first->second.Visit(domain);
    }
    for (auto minder = minders_.begin(); minder != minders_.end();) {
      const bool over = !running.contains(minder->first) && minder->second.IsIdle();
      minder = over ? minders_.erase(minder) : std::next(minder);
    }
    RenewGrants(running);
    return {};
  }

  // Not left to the minders, which may wait for the stores while a plugged disk waits for this.
  void RenewGrants(const std::map<std::string, Domain>& running) {
    std::string failure;
    for (const auto& [key, domain] : running) {
      const Result<std::string> xml = Taken(virDomainGetXMLDesc(domain.get(), 0), "reading XML");
      if (!xml) continue;
      const Result<Element> definition = Element::Parse(*xml, "domain");
      // One that has stopped meanwhile has no id.
      if (!definition || !definition->First("@id")) continue;
      const Status granted = GrantDisks(ark_dir_, *definition);
      if (granted) continue;
      failure = fmt::format("cannot grant domain {} its disks: {}", Quote(definition->Text("name")),
                            granted.error().message());
      if (granted.Is(ErrorCode::kTimedOut)) break;
    }
    if (std::exchange(grant_failure_, failure) != failure && !failure.empty()) {
      Log(LogLevel::kWarning, "{}", failure);
    }
  }

  std::string ark_dir_;
  std::string grant_failure_;
  Pins pins_;
  Bell bell_;
  std::map<std::string, Minder> minders_;
};

}  // namespace

void Listen(const std::string& ark_dir, const std::string& uri) {
  virEventRegisterDefaultImpl();
  std::thread([] {
    for (;;) virEventRunDefaultImpl();
  }).detach();
  Listener listener(ark_dir);
  for (std::string last_failure;; std::this_thread::sleep_for(kReconnectDelay)) {
    const Result<Connection> connection = Connect(uri);
    if (connection) Log(LogLevel::kInfo, "listening to libvirt");
    const Error failure = connection ? listener.Follow(*connection) : connection.error();
    if (std::exchange(last_failure, failure.message()) != failure.message()) {
      Log(LogLevel::kWarning, "{}", failure.message());
    }
  }
}

}  // namespace ark::virt
