#include "switch-ctl/runtime/reconciler.h"

#include <fmt/core.h>

#include <algorithm>
#include <optional>
#include <span>

#include "switch-ctl/runtime/channel.h"
#include "switch-ctl/runtime/election.h"
#include "switch-ctl/runtime/entries.h"
#include "switch-ctl/runtime/p4runtime.pb.h"
#include "switch-ctl/runtime/program.h"

namespace ark {
namespace {

using Kind = SwitchUpdate::Kind;

// Keeps a Write below the 4 MiB that a gRPC server takes by default.
constexpr std::size_t kBatchUpdatesMax = 10'000;
// In one table. No switch has room for as many, so a longer answer is a fault.
constexpr std::size_t kReadEntriesMax = 4 << 20;

template <typename Request>
void Address(Request& request, std::uint64_t device_id, const Election::Id& id) {
  request.set_device_id(device_id);
  request.mutable_election_id()->set_high(id.first);
  request.mutable_election_id()->set_low(id.second);
}

// A failed Write says UNKNOWN, and has the outcome of each update in its details.
Error WriteError(const SwitchAnswer& answer, const p4::WriteRequest& request) {
  p4::RpcStatus status;
  if (answer.code != SwitchCode::kUnknown || !status.ParseFromString(answer.details) ||
      status.details_size() != request.updates_size()) {
    return answer.ToError();
  }
  std::string first;
  int failed = 0;
  bool drifted = true;
  for (int index = 0; index < status.details_size(); ++index) {
    p4::UpdateError outcome;
    if (!outcome.ParseFromString(status.details(index).value())) return answer.ToError();
    const SwitchAnswer each{static_cast<SwitchCode>(outcome.canonical_code()), outcome.message()};
    if (each.ok()) continue;
    drifted &= each.code == SwitchCode::kAlreadyExists || each.code == SwitchCode::kNotFound;
    if (failed++ > 0) continue;
    first = fmt::format("{} {}: {}", p4::Update::Type_Name(request.updates(index).type()),
                        index + 1, each.ToError().message());
  }
  if (failed == 0) return answer.ToError();
  return {drifted ? ErrorCode::kStale : ErrorCode::kIo,
          fmt::format("{} of {} updates failed, first {}", failed, request.updates_size(), first)};
}

class P4Reconciler final : public Reconciler {
 public:
  explicit P4Reconciler(SwitchOptions options) : options_(std::move(options)) {}

  Status Prepare() {
    if (options_.batch_updates < 1 || options_.batch_updates > kBatchUpdatesMax) {
      return Error(ErrorCode::kInvalid,
                   fmt::format("a batch has from 1 to {} updates", kBatchUpdatesMax));
    }
    if (options_.device_id == 0) return Error(ErrorCode::kInvalid, "0 is not a device id");
    if (options_.p4info_file.empty() != options_.device_config_file.empty() ||
        (options_.replace_program && options_.p4info_file.empty())) {
      return Error(ErrorCode::kInvalid,
                   "loading a program takes both its P4Info and its device configuration");
    }
    ARK_TRY(SwitchChannel::To(options_));
    if (options_.p4info_file.empty()) return {};
    ARK_TRY(ReadPipelineConfig(options_.p4info_file, options_.device_config_file, own_.emplace()));
    const auto program = SwitchProgram::Bind(own_->p4info());
    if (!program) return program.error().While(options_.p4info_file);
    own_sizes_ = program->sizes();
    return {};
  }

  Result<ReconcileReport> Reconcile(const SwitchTables& desired, bool audit) override {
    ReconcileReport report;
    Status done = Converge(desired, audit, report);
    // An entry was not as we had left it. The second attempt begins by reading the switch.
    if (done.Is(ErrorCode::kStale)) done = Converge(desired, /*audit=*/true, report);
    if (done.Is(ErrorCode::kDenied) && election_) {
      // The refusal may have overtaken the notice that we have been displaced.
      if (const auto standing = election_->Await(); standing && !standing->primary) done = Busy();
    }
    if (!done) return Failed(done.error());
    return report;
  }

  Result<bool> Holds(const SwitchTables& desired) override {
    const auto program = ConnectAndBind();
    if (program.Is(ErrorCode::kNotFound)) return false;
    if (!program) return Failed(program.error());
    const auto held = ReadEntries(*program);
    if (!held) return Failed(held.error());
    return *held == ToEntries(desired);
  }

  Result<SwitchCounters> ReadCounters() override {
    if (const auto standing = Connect(); !standing) return Failed(standing.error());
    Result<SwitchCounters> counters = ReadCountersWithin(options_.call_limit);
    if (!counters) return Failed(counters.error());
    return counters;
  }

  Result<SwitchCounters> Look(Duration limit) override {
    if (channel_ == nullptr) {
      ARK_ASSIGN(channel_, SwitchChannel::To(options_));
    }
    Result<SwitchCounters> counters = ReadCountersWithin(limit);
    if (counters) return counters;
    const bool broken = counters.Is(ErrorCode::kUnavailable);
    if (broken) election_.reset();
    if (!election_ && (broken || counters.Is(ErrorCode::kTimedOut))) channel_.reset();
    return counters.error().While(fmt::format("switch {}", options_.address));
  }

  Status TakeOver() override {
    auto standing = Connect();
    if (standing && !standing->primary) {
      election_->Outbid();
      standing = election_->Await();
    }
    if (!standing) return Failed(standing.error());
    if (!standing->primary) return Failed(Busy());
    return {};
  }

  bool primary() const override { return election_ && election_->primary(); }
  TableSizes sizes() const override { return program_ ? program_->sizes() : kProgramTableSizes; }

 private:
  static Error Busy() { return {ErrorCode::kBusy, "another client is primary"}; }

  Error Failed(const Error& error) {
    // A Write that timed out may yet be applied. The switch finishes it before it admits a new
    // primary, so we come back as one.
    if (error.code() == ErrorCode::kTimedOut || error.code() == ErrorCode::kUnavailable) {
      election_.reset();
    }
    return error.While(fmt::format("switch {}", options_.address));
  }

  Result<Election::Standing> Connect() {
    if (!election_ || election_->ended()) {
      election_.reset();
      known_term_.reset();
      // A new channel tries at once, where one that has failed would wait out its back-off.
      ARK_ASSIGN(channel_, SwitchChannel::To(options_));
      election_.emplace(*channel_, options_);
    }
    return election_->Await();
  }

  Status Converge(const SwitchTables& desired, bool audit, ReconcileReport& report) {
    ARK_ASSIGN(const Election::Standing standing, Connect());
    if (!standing.primary) return Busy();
    if (audit || known_term_ != standing.term) {
      known_term_.reset();
      ARK_TRY(EnsureProgram(standing.id, desired, report));
      ARK_ASSIGN(SwitchEntries held, ReadEntries(*program_));
      if (left_whole_) report.drifted += CountDifferences(known_, held);
      known_ = std::move(held);
      known_term_ = standing.term;
      left_whole_ = true;
    }
    report.other_program = other_program_;
    ARK_TRY(CheckTables(desired, program_->sizes()));
    SwitchEntries wanted = ToEntries(desired);
    ARK_ASSIGN(const std::vector<SwitchStep> steps, PlanSteps(known_, wanted, program_->sizes()));
    known_term_.reset();
    left_whole_ = false;
    for (const SwitchStep& step : steps) {
      for (std::span rest(step.updates); !rest.empty();) {
        const std::size_t count = std::min(rest.size(), options_.batch_updates);
        ARK_TRY(Write(standing.id, step.table, rest.first(count), report));
        rest = rest.subspan(count);
      }
    }
    known_ = std::move(wanted);
    known_term_ = standing.term;
    left_whole_ = true;
    return {};
  }

  // Without a P4Info if the switch has no program.
  Result<p4::PipelineConfig> GetConfig(Duration limit) {
    p4::GetPipelineRequest request;
    request.set_device_id(options_.device_id);
    request.set_response_type(p4::GetPipelineRequest::P4INFO_AND_COOKIE);
    p4::GetPipelineResponse response;
    const SwitchAnswer answer =
        channel_->Call("/p4.v1.P4Runtime/GetForwardingPipelineConfig", request, response, limit);
    // The specification asks for an empty answer, but Stratum and bmv2 give this.
    if (answer.code == SwitchCode::kFailedPrecondition) return p4::PipelineConfig();
    if (!answer.ok()) return answer.ToError().While("asking for its program");
    return std::move(*response.mutable_config());
  }

  static Result<SwitchProgram> Bind(const p4::PipelineConfig& config) {
    if (config.has_p4info()) return SwitchProgram::Bind(config.p4info());
    return Error(ErrorCode::kNotFound, "it has no program");
  }

  Result<SwitchProgram> ConnectAndBind() {
    ARK_TRY(Connect());
    ARK_ASSIGN(const p4::PipelineConfig config, GetConfig(options_.call_limit));
    return Bind(config);
  }

  Status EnsureProgram(const Election::Id& id, const SwitchTables& desired,
                       ReconcileReport& report) {
    ARK_ASSIGN(p4::PipelineConfig running, GetConfig(options_.call_limit));
    other_program_ = own_ && running.cookie().cookie() != own_->cookie().cookie();
    if (own_ && (!running.has_p4info() || (other_program_ && options_.replace_program))) {
      // Loading empties the tables, so first see that they can be filled again.
      ARK_TRY(CheckTables(desired, own_sizes_));
      p4::SetPipelineRequest request;
      Address(request, options_.device_id, id);
      request.set_action(p4::SetPipelineRequest::VERIFY_AND_COMMIT);
      *request.mutable_config() = *own_;
      p4::Empty response;
      const SwitchAnswer answer = channel_->Call("/p4.v1.P4Runtime/SetForwardingPipelineConfig",
                                                 request, response, options_.call_limit);
      if (!answer.ok()) return answer.ToError().While("loading the program");
      report.loaded_program = true;
      other_program_ = false;
      ARK_ASSIGN(running, GetConfig(options_.call_limit));
    }
    ARK_ASSIGN(program_, Bind(running));
    return {};
  }

  Status ReadTable(const SwitchProgram& program, SwitchTable table, bool counters, Duration limit,
                   const std::function<void(const SwitchEntry&, const p4::CounterData&)>& each) {
    p4::ReadRequest request;
    request.set_device_id(options_.device_id);
    p4::TableEntry& all = *request.add_entities()->mutable_table_entry();
    all.set_table_id(program.IdOf(table));
    if (counters) all.mutable_counter_data();
    p4::ReadResponse response;
    std::size_t count = 0;
    const auto take = [&]() -> Status {
      for (const p4::Entity& entity : response.entities()) {
        const p4::TableEntry& entry = entity.table_entry();
        if (entry.table_id() != all.table_id() || entry.is_default_action()) continue;
        if (++count > kReadEntriesMax) return Error(ErrorCode::kCorrupt, "it has no end");
        ARK_ASSIGN(const SwitchEntry decoded, program.Decode(table, entry));
        each(decoded, entry.counter_data());
      }
      return {};
    };
    Status taken;
    const SwitchAnswer answer =
        channel_->CallForMany("/p4.v1.P4Runtime/Read", request, response, limit,
                              [&] { return (taken = take()).has_value(); });
    if (taken && answer.ok()) return {};
    return (taken ? answer.ToError() : taken.error())
        .While(fmt::format("reading table {}", NameOf(table)));
  }

  Result<SwitchCounters> ReadCountersWithin(Duration limit) {
    ARK_ASSIGN(const p4::PipelineConfig config, GetConfig(limit));
    ARK_ASSIGN(const SwitchProgram program, Bind(config));
    SwitchCounters counters;
    for (const SwitchTable table : {SwitchTable::kVip, SwitchTable::kNextHop}) {
      const auto keep = [&](const SwitchEntry& entry, const p4::CounterData& data) {
        const std::uint32_t key = entry.key.fields[0];
        (table == SwitchTable::kVip ? counters.vips[key]
                                    : counters.next_hops[static_cast<NextHopId>(key)]) = {
            static_cast<std::uint64_t>(data.packet_count()),
            static_cast<std::uint64_t>(data.byte_count())};
      };
      ARK_TRY(ReadTable(program, table, /*counters=*/true, limit, keep));
    }
    return counters;
  }

  Result<SwitchEntries> ReadEntries(const SwitchProgram& program) {
    SwitchEntries entries;
    for (std::size_t index = 0; index < kSwitchTables; ++index) {
      const auto keep = [&](const SwitchEntry& entry, const p4::CounterData& /*data*/) {
        entries.at(index).push_back(entry);
      };
      ARK_TRY(ReadTable(program, static_cast<SwitchTable>(index), /*counters=*/false,
                        options_.call_limit, keep));
    }
    SortEntries(entries);
    return entries;
  }

  Status Write(const Election::Id& id, SwitchTable table, std::span<const SwitchUpdate> updates,
               ReconcileReport& report) {
    p4::WriteRequest request;
    Address(request, options_.device_id, id);
    for (const SwitchUpdate& update : updates) {
      p4::Update& added = *request.add_updates();
      added.set_type(update.kind == Kind::kInsert   ? p4::Update::INSERT
                     : update.kind == Kind::kModify ? p4::Update::MODIFY
                                                    : p4::Update::DELETE);
      program_->Encode(table, update, *added.mutable_entity()->mutable_table_entry());
      ++(update.kind == Kind::kInsert   ? report.inserted
         : update.kind == Kind::kModify ? report.modified
                                        : report.deleted);
    }
    ++report.writes;
    p4::Empty response;
    const SwitchAnswer answer =
        channel_->Call("/p4.v1.P4Runtime/Write", request, response, options_.call_limit);
    if (answer.ok()) return {};
    return WriteError(answer, request).While(fmt::format("writing table {}", NameOf(table)));
  }

  const SwitchOptions options_;
  std::optional<p4::PipelineConfig> own_;
  TableSizes own_sizes_{};
  std::unique_ptr<SwitchChannel> channel_;
  std::optional<Election> election_;
  std::optional<SwitchProgram> program_;
  bool other_program_ = false;
  // What the switch holds, if the election's term is still `known_term_`.
  SwitchEntries known_;
  std::optional<std::uint64_t> known_term_;
  // No write of ours came after `known_`, so whatever differs from it is another's doing.
  bool left_whole_ = false;
};

}  // namespace

Result<std::unique_ptr<Reconciler>> Reconciler::Create(SwitchOptions options) {
  auto reconciler = std::make_unique<P4Reconciler>(std::move(options));
  ARK_TRY(reconciler->Prepare());
  return std::unique_ptr<Reconciler>(std::move(reconciler));
}

}  // namespace ark
