#include "manager/leader.h"

#include <algorithm>

#include "base/log.h"
#include "base/text/quantities.h"
#include "base/units.h"
#include "manager/bounds.h"
#include "manager/stores.h"

namespace ark {
namespace {

constexpr Duration kTickInterval = 200ms;
// A tick this late means that the manager, or its whole machine, was frozen.
constexpr Duration kFreezeLimit = kTickInterval + 600ms;
// Lets the news of one event, such as a host's death, share one change of the map.
constexpr Duration kBatchDelay = 10ms;
constexpr Duration kResendDelay = 50ms;
constexpr Duration kMemberSilenceLimit = 4s;
// Shorter than a client's patience with one manager.
constexpr Duration kProbeWait = 1500ms;
constexpr std::size_t kJobsMax = 4096;
constexpr std::size_t kAgentsMax = 65536;
constexpr std::size_t kAgentNameBytesMax = 255;
constexpr std::size_t kAgentOriginBytesMax = 8 * kKiB;
// Well within etcd's default quota of 2 GiB.
constexpr std::size_t kCompactAfterBytes = 16 * kMiB;

bool Lists(const v1::AgentHeartbeat& heartbeat, const v1::WriterHolder& holder) {
  return std::ranges::count(heartbeat.attachments(), holder.attachment()) > 0;
}

// An agent's origin is its folder and machine in words, and on a last line that folder's random id.
struct Origin {
  explicit Origin(const v1::AgentHeartbeat& heartbeat)
      : place(heartbeat.origin().substr(0, heartbeat.origin().rfind('\n'))),
        folder_id(heartbeat.origin().substr(place.size())),
        ip(heartbeat.address().substr(0, heartbeat.address().rfind(':'))) {}

  std::string place;
  std::string folder_id;
  std::string ip;
};

// Keeps a name for the agent that has it, running or not. Asked about that one's writers, a
// namesake would call them dead.
Status CheckClaim(const v1::AgentHeartbeat& heartbeat, const Presence<v1::AgentHeartbeat>& agent,
                  const Records& records) {
  const std::string& name = heartbeat.agent();
  const auto recorded = records.agents.find(name);
  if (!agent.up && (recorded == records.agents.end() || recorded->second.origin().empty())) {
    return {};
  }
  const Origin owner(agent.up ? *agent.heartbeat : recorded->second);
  const Origin claimant(heartbeat);
  // Even with another id: the folder was lost and made again.
  if (claimant.place == owner.place) return {};
  if (agent.up) {
    return Error(ErrorCode::kDenied,
                 fmt::format("an agent named {} is already running, in {}; give this host "
                             "another name",
                             Quote(name), owner.place));
  }
  if (claimant.folder_id.empty() || claimant.folder_id != owner.folder_id) {
    return Error(ErrorCode::kDenied,
                 fmt::format("the name {} belongs to the agent in {}; give this host another name, "
                             "or if that one is gone for good run 'ark node rm {}'",
                             Quote(name), owner.place, name));
  }
  // The folder has moved, or its host was renamed. At another address it may be a copy instead, so
  // the original gets as long to speak up as its writers are trusted without it.
  if (claimant.ip == owner.ip || !agent.presumed_alive) return {};
  return Error(ErrorCode::kBehind,
               fmt::format("agent {} may still be running in {}", Quote(name), owner.place));
}

// Returns whether the catalog changes.
template <typename Heartbeat>
bool Hear(Presence<Heartbeat>& member, const Heartbeat& heartbeat, BootTime now) {
  member.heartbeat = heartbeat;
  member.heard = now;
  member.presumed_alive = true;
  return !std::exchange(member.up, true);
}

template <typename Table>
bool Expire(Table& members, BootTime now) {
  bool changed = false;
  for (auto& [name, member] : members) {
    if (now - member.heard > kMemberSilenceLimit) changed |= std::exchange(member.up, false);
    if (now - member.heard > kAgentGrace) changed |= std::exchange(member.presumed_alive, false);
  }
  return changed;
}

}  // namespace

Leader::Leader(Loop& loop, KeyValueStore& store, const ManagerOptions& options,
               KeyValueStore::Revision term, Records records, std::function<void()> on_change)
    : loop_(loop),
      store_(store),
      options_(options),
      term_(term),
      on_change_(std::move(on_change)),
      records_(std::move(records)),
      // Above any that an earlier leader sent.
      last_probe_(static_cast<std::uint64_t>(term) << 28),
      last_tick_(loop.Now()),
      has_work_(loop),
      job_done_(loop),
      agent_heard_(loop),
      resigned_(loop),
      tick_(loop, [this] { Tick(); }),
      upkeep_timer_(loop, [this] {
        upkeep_due_ = true;
        has_work_.WakeAll();
      }) {
  for (const auto& [name, claim] : records_.agents) agents_[name].heard = Now();
  if (records_.head_modified != 0) Publish();
  tick_.Start(kTickInterval);
  tasks_.Spawn(Work());
}

void Leader::Resign(const Error& why) {
  if (!standing_) return;
  standing_ = why;
  tick_.Stop();
  has_work_.WakeAll();
  job_done_.WakeAll();
  agent_heard_.WakeAll();
  resigned_.WakeAll();
}

std::int64_t Leader::WallNs() const {
  return std::max<std::int64_t>(1, loop_.clock().WallNow().time_since_epoch().count());
}

Task<Result<std::string>> Leader::Submit(std::uint64_t request_id, Edit<std::string> edit) {
  if (jobs_.size() >= kJobsMax) co_return Error(ErrorCode::kBehind, "the manager is overloaded");
  const auto job = std::make_shared<Job>(Job{request_id, std::move(edit)});
  jobs_.push_back(job);
  has_work_.WakeAll();
  while (!job->outcome && standing_) co_await job_done_.Wait();
  // The next leader knows from the request's id whether it took effect.
  if (!job->outcome) co_return Error(ErrorCode::kBehind, standing_.error().message());
  co_return std::move(*job->outcome);
}

Task<> Leader::Work() {
  co_await loop_.Yield();
  while (standing_) {
    if (!upkeep_due_ && jobs_.empty()) {
      co_await has_work_.Wait();
      continue;
    }
    if (std::exchange(upkeep_due_, false)) {
      Change change(records_);
      upkeep_.Plan(*this, change);
      upkeep_running_ = true;
      const Status committed = co_await Commit(change);
      upkeep_running_ = false;
      if (!committed) Resign(committed.error());
    }
    if (standing_ && !jobs_.empty()) {
      const std::shared_ptr<Job> job = jobs_.front();
      jobs_.pop_front();
      Result<std::string> outcome = co_await Perform(*job);
      if (outcome || standing_) job->outcome = std::move(outcome);
      job_done_.WakeAll();
    }
  }
}

Task<Result<std::string>> Leader::Perform(const Job& job) {
  if (const std::string* reply = records_.FindReply(job.request_id)) co_return *reply;
  Change change(records_);
  ARK_CO_ASSIGN(std::string response, job.edit(*this, change));
  if (job.request_id != 0 && !change.empty()) change.PutReply(job.request_id, response);
  ARK_CO_TRY(co_await Commit(change));
  co_return response;
}

Task<Status> Leader::Commit(Change& change) {
  if (change.empty()) co_return Status();
  const KeyValueStore::Transaction transaction{
      {{kLeaderKey, term_}, {kHeadKey, records_.head_modified}}, change.Finish(term_)};
  std::size_t bytes = 0;
  for (const auto& write : transaction.writes) bytes += write.key.size() + write.value.size() + 64;
  if (bytes > KeyValueStore::kTransactionBytesMax ||
      transaction.writes.size() > KeyValueStore::kOperationsMax) {
    co_return Error(ErrorCode::kInvalid, "the change is too large for one etcd transaction");
  }

  const Result<KeyValueStore::Revision> revision = co_await Send(transaction);
  if (!revision) {
    // etcd may apply a transaction and still report an error, so the records must be read again.
    Resign(revision.error());
    co_return revision.error();
  }
  for (const auto& write : transaction.writes) ARK_CHECK(records_.Apply(write.key, write.value));
  records_.head_modified = *revision;
  Publish();
  if (standing_) on_change_();
  RequestUpkeep();
  uncompacted_bytes_ += bytes;
  if (uncompacted_bytes_ > kCompactAfterBytes) {
    uncompacted_bytes_ = 0;
    tasks_.Spawn(Compact(*revision));
  }
  co_return Status();
}

// The guard on the head lets only one copy of a transaction succeed, so it can be sent until the
// outcome is known.
Task<Result<KeyValueStore::Revision>> Leader::Send(const KeyValueStore::Transaction& transaction) {
  while (standing_) {
    Result<KeyValueStore::Revision> outcome = co_await store_.Commit(transaction);
    if (outcome.Is(ErrorCode::kStale)) {
      const auto head = co_await store_.List(kHeadKey);
      if (head && !head->empty() && head->front().value == transaction.writes[0].value) {
        co_return head->front().modified;
      }
      if (head) co_return Error(ErrorCode::kStale, "it was deposed");
      outcome = head.error();
    }
    if (!OutcomeUnknown(outcome)) co_return outcome;
    co_await loop_.Sleep(kResendDelay);
  }
  co_return standing_.error();
}

Task<> Leader::Compact(KeyValueStore::Revision revision) {
  const Status compacted = co_await store_.Compact(revision);
  if (!compacted) Log(LogLevel::kInfo, "etcd was not compacted: {}", compacted.error().message());
}

void Leader::Publish() {
  const v1::HeadRecord& head = records_.head;
  auto state = std::make_shared<ClusterState>(ClusterState{
      .revision = head.revision(),
      .map = records_.map,
      .next_volume_serial = head.next_volume_serial(),
      .latency_limit = Duration(head.settings().latency_limit_ns()),
      .repair_paused = head.settings().repair_paused(),
      .scrub = head.scrub().started() > head.scrub().finished() ? head.scrub().started() : 0,
  });
  for (const auto& [name, id] : records_.volume_ids) {
    state->writers.emplace(VolumeId(id), WriterEpoch(records_.volumes.at(id).writer_epoch()));
  }
  const bool new_map = !state_ || state_->map != state->map;
  if (new_map) {
    map_changed_ = Now();
    health_.Track(*state->map, Now());
  }
  const std::uint64_t homes = DigestOfHomes(records_);
  const bool new_homes = std::exchange(homes_digest_, homes) != homes;
  if (new_map || new_homes || std::ranges::any_of(state_->writers, [&](const auto& writer) {
        return !state->writers.contains(writer.first);
      })) {
    work_revision_ = state->revision;
  }
  for (const auto& [id, store] : records_.stores) stores_.insert({id, {.heard = Now()}});
  std::erase_if(agents_, [&](const auto& agent) {
    return !agent.second.presumed_alive && !records_.agents.contains(agent.first);
  });
  state_ = std::move(state);
}

void Leader::RequestUpkeep() {
  if (!upkeep_timer_.running()) upkeep_timer_.Start(kBatchDelay);
}

void Leader::ForgiveIfDeaf() {
  const Duration absence = Now() - last_tick_;
  if (absence <= kFreezeLimit && Now() < lease_ends_) return;
  if (absence > kFreezeLimit) {
    Log(LogLevel::kWarning, "the manager did not run for {}", FormatRoughDuration(absence));
  }
  last_tick_ = Now();
  health_.Forgive(Now());
  for (auto& [name, agent] : agents_) agent.heard = Now();
  for (auto& [id, store] : stores_) store.heard = Now();
}

void Leader::Tick() {
  tick_.Start(kTickInterval);
  ForgiveIfDeaf();
  last_tick_ = Now();
  if (!ready()) return;
  if (health_.Tick(*records_.map, Now()) || upkeep_.IsDue(Now())) RequestUpkeep();
  const bool agents_changed = Expire(agents_, Now());
  if (Expire(stores_, Now()) || agents_changed) on_change_();
}

Status Leader::Report(const ServerReport& report) {
  ARK_TRY(CheckHeartbeat(report));
  const Server* server = records_.map->FindServer(report.server);
  if (server == nullptr || records_.removed_servers.contains(report.server)) {
    return Error(ErrorCode::kDenied, "the device is not part of the cluster any more");
  }
  if (report.incarnation != server->incarnation) {
    return Error(report.incarnation < server->incarnation ? ErrorCode::kDenied : ErrorCode::kBehind,
                 "another process has registered the same device");
  }
  const bool scrub_news = upkeep_.NoteScrub(*state_, report);
  if (health_.Report(report, Now()) || scrub_news) RequestUpkeep();
  return {};
}

void Leader::ConnectionLost(ServerId server, std::uint64_t incarnation) {
  if (health_.ConnectionLost(server, incarnation, Now())) RequestUpkeep();
}

Status Leader::Report(const v1::AgentHeartbeat& heartbeat) {
  const std::string& name = heartbeat.agent();
  if (name.empty() || name.size() > kAgentNameBytesMax ||
      heartbeat.origin().size() + heartbeat.address().size() > kAgentOriginBytesMax ||
      (agents_.size() >= kAgentsMax && !agents_.contains(name))) {
    return Error(ErrorCode::kInvalid, fmt::format("cannot admit an agent named {}", Quote(name)));
  }
  ARK_TRY(CheckHeartbeat(heartbeat));
  if (!records_.agents.contains(name)) ARK_TRY(CheckRoom(records_));
  auto& agent = agents_[name];
  ARK_TRY(CheckClaim(heartbeat, agent, records_));
  const bool moved = agent.heartbeat && agent.heartbeat->address() != heartbeat.address();
  if (Hear(agent, heartbeat, Now()) || moved) on_change_();
  if (!records_.Knows(heartbeat)) RequestUpkeep();
  agent_heard_.WakeAll();
  return {};
}

Status Leader::Report(const v1::StoreHeartbeat& heartbeat) {
  ARK_TRY(CheckHeartbeat(heartbeat));
  const auto found = stores_.find(heartbeat.store());
  if (found == stores_.end()) {
    return Error(ErrorCode::kDenied, fmt::format("store {} is unknown", heartbeat.store()));
  }
  if (Hear(found->second, heartbeat, Now())) on_change_();
  return {};
}

void Leader::AgentLost(const std::string& agent) {
  if (const auto found = agents_.find(agent); found != agents_.end()) found->second.up = false;
}

void Leader::StoreLost(std::uint32_t store) {
  const auto found = stores_.find(store);
  if (found != stores_.end() && std::exchange(found->second.up, false)) on_change_();
}

bool Leader::WriterSeemsAlive(const v1::VolumeRecord& volume) const {
  const auto found = agents_.find(volume.holder().agent());
  if (!volume.has_holder() || found == agents_.end() || !found->second.presumed_alive) return false;
  const auto& heartbeat = found->second.heartbeat;
  return !heartbeat || heartbeat->recovering() || heartbeat->revision() < volume.revision() ||
         Lists(*heartbeat, volume.holder());
}

Task<Status> Leader::CheckWriterGone(v1::VolumeRecord volume) {
  if (!volume.has_holder()) co_return Status();
  const std::string& name = volume.holder().agent();
  const std::uint64_t probe = ++last_probe_;
  // An agent may acquire a volume before its first heartbeat.
  agents_.insert({name, {.heard = Now()}}).first->second.probe = probe;
  on_change_();

  for (const BootTime deadline = Now() + kProbeWait; standing_ && Now() < deadline;) {
    ForgiveIfDeaf();
    const auto found = agents_.find(name);
    if (found == agents_.end() || Now() - found->second.heard > kAgentGrace) co_return Status();
    const auto& heartbeat = found->second.heartbeat;
    if (heartbeat && heartbeat->probe() >= probe && heartbeat->probe() <= last_probe_) {
      if (Lists(*heartbeat, volume.holder())) {
        co_return Error(ErrorCode::kBusy,
                        fmt::format("volume '{}' is in use by a writer on host {}; stop that guest "
                                    "or program first",
                                    volume.name(), Quote(name)));
      }
      if (!heartbeat->recovering()) co_return Status();
    }
    co_await agent_heard_.WaitFor(kTickInterval);
  }
  co_return Error(ErrorCode::kBehind,
                  fmt::format("agent {} has not said whether the writer of volume '{}' is alive",
                              Quote(name), volume.name()));
}

}  // namespace ark
