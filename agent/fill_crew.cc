#include "agent/fill_crew.h"

#include <algorithm>
#include <thread>

#include "base/epoll_reactor.h"
#include "client/backends/backends.h"
#include "client/restoring/fill.h"
#include "rdma/setting.h"

namespace ark {
namespace {

// One passes on over a GB a second, so these fill a 100 Gbit/s link.
constexpr std::size_t kThreadsMax = 8;
// After this a fill starts over, from where the stores are by then.
constexpr Duration kStoreStallLimit = 3s;
constexpr Duration kServerStallLimit = 30s;
constexpr Duration kProgressPeriod = 250ms;

Task<Result<std::unique_ptr<PointDevice>>> OpenParent(Loop& loop, Network& network,
                                                      const FillOrder& order) {
  return OpenPoint(loop, network, order.point, {.stall_limit = kStoreStallLimit});
}

}  // namespace

// One thread. Its calls are safe on any other.
class FillCrew::Hand {
 public:
  using Done = std::function<void(Status)>;

  Hand(std::unique_ptr<EpollReactor> reactor, const ClusterMap& map, const std::string& ark_dir)
      : reactor_(std::move(reactor)),
        mailbox_(*reactor_),
        network_(*reactor_),
        // Newer maps arrive unasked.
        cluster_(*reactor_, network_, map, [] {}),
        thread_([this, ark_dir] {
          cluster_.UseRdma(OpenRdma(*reactor_, ark_dir));
          reactor_->RunUntil([this] { return stopping_; });
        }) {}
  Hand(const Hand&) = delete;
  Hand& operator=(const Hand&) = delete;
  ~Hand() {
    mailbox_.Post([this] { stopping_ = true; });
    thread_.join();
  }

  void OfferMap(const ClusterMap& map) {
    mailbox_.Post([this, map] { cluster_.OfferMap(map); });
  }
  // `done` is called on this hand's thread.
  void Start(std::uint64_t shift, const FillOrder& order, const std::shared_ptr<FillPlan>& plan,
             const Done& done) {
    mailbox_.Post([=, this] { tasks_[shift] = Run(order, plan, done); });
  }
  void Stop(std::uint64_t shift) {
    mailbox_.Post([this, shift] { tasks_.erase(shift); });
  }

 private:
  Task<> Run(FillOrder order, std::shared_ptr<FillPlan> plan, Done done) {
    done(co_await Work(order, *plan));
  }

  Task<Status> Work(const FillOrder& order, FillPlan& plan) {
    ARK_CO_ASSIGN(const auto parent, co_await OpenParent(*reactor_, network_, order));
    const auto own = BackendOf(*reactor_, cluster_, PoolOf(order.volume))
                         ->Open({.volume = order.volume,
                                 .size = order.size,
                                 .has_parent = true,
                                 .guest = false,
                                 .stall_limit = kServerStallLimit});
    co_return co_await FillFromParent(*reactor_, *own, *parent, plan);
  }

  std::unique_ptr<EpollReactor> reactor_;
  Mailbox mailbox_;
  TcpNetwork network_;
  ClusterClient cluster_;
  std::map<std::uint64_t, Task<>> tasks_;
  bool stopping_ = false;
  std::thread thread_;
};

// The hands' work on one plan. Destroying it calls them off.
class FillCrew::Shift {
 public:
  Shift(FillCrew& crew, const FillOrder& order, const std::shared_ptr<FillPlan>& plan)
      : crew_(crew),
        id_(++crew.last_shift_),
        working_(
            std::clamp<std::size_t>(plan->total_bytes() / kHomeStripeBytes, 1, crew.hands_.size())),
        changed_(crew.reactor_) {
    crew.shifts_[id_] = this;
    const Hand::Done done = [&crew, id = id_](const Status& outcome) {
      crew.mailbox_.Post([&crew, id, outcome] {
        if (crew.shifts_.contains(id)) crew.shifts_[id]->OnDone(outcome);
      });
    };
    for (std::size_t i = 0; i < working_; ++i) {
      crew.hands_[(id_ + i) % crew.hands_.size()]->Start(id_, order, plan, done);
    }
  }
  Shift(const Shift&) = delete;
  Shift& operator=(const Shift&) = delete;
  ~Shift() {
    crew_.shifts_.erase(id_);
    for (const auto& hand : crew_.hands_) hand->Stop(id_);
  }

  bool over() const { return working_ == 0 || !outcome_; }
  const Status& outcome() const { return outcome_; }
  Task<> AwaitNews(Duration limit) { return changed_.WaitFor(limit); }

 private:
  void OnDone(const Status& outcome) {
    --working_;
    if (outcome_) outcome_ = outcome;
    changed_.WakeAll();
  }

  FillCrew& crew_;
  std::uint64_t id_;
  std::size_t working_;
  Status outcome_;
  WaitQueue changed_;
};

FillCrew::FillCrew(Reactor& reactor, Mailbox& mailbox, std::string ark_dir)
    : reactor_(reactor), mailbox_(mailbox), ark_dir_(std::move(ark_dir)), network_(reactor) {}

FillCrew::~FillCrew() = default;

void FillCrew::OfferMap(ClusterMap map) {
  map_ = std::move(map);
  for (const auto& hand : hands_) hand->OfferMap(map_);
}

// Half of a host's processors are left to its guests.
Status FillCrew::Hire() {
  const auto wanted =
      std::clamp<std::size_t>(std::thread::hardware_concurrency() / 2, 2, kThreadsMax);
  while (hands_.size() < wanted) {
    ARK_ASSIGN(std::unique_ptr<EpollReactor> reactor, EpollReactor::Create());
    hands_.push_back(std::make_unique<Hand>(std::move(reactor), map_, ark_dir_));
  }
  return {};
}

void FillCrew::Dismiss() {
  ARK_CHECK(shifts_.empty());
  hands_.clear();
}

Task<Status> FillCrew::Fill(const FillOrder& order, const Progress& progress) {
  ARK_CO_ASSIGN(auto parent, co_await OpenParent(reactor_, network_, order));
  const FillOptions options{order.parent_size, order.bytes_per_second, order.point.lanes.size()};
  ARK_CO_ASSIGN(const std::shared_ptr<FillPlan> plan, co_await FillPlan::Make(*parent, options));
  parent.reset();
  ARK_CO_TRY(Hire());
  Shift shift(*this, order, plan);
  while (!shift.over()) {
    co_await shift.AwaitNews(kProgressPeriod);
    progress(plan->done_bytes(), plan->total_bytes());
  }
  ARK_CO_TRY(shift.outcome());
  co_return plan->Outcome();
}

}  // namespace ark
