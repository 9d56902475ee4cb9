#include "ark-store/mend.h"

#include <fmt/core.h>

#include <algorithm>
#include <set>

#include "ark-store/keeps.h"
#include "ark-store/readings.h"
#include "ark-store/table_check.h"
#include "base/codec.h"
#include "base/log.h"
#include "base/text/times.h"
#include "proto/history/messages.h"

namespace ark {
namespace {

using Concern = VolumeHistory::Concern;

constexpr Duration kVerifyPeriod = std::chrono::hours(7 * 24);
// Reads that keep meeting damage which cannot be mended must not keep the store checking.
constexpr Duration kRecheckPeriodMin = 30s;
// A new volume's first records reach its homes at slightly different times.
constexpr Duration kPastDelay = 1s;
constexpr Duration kPastPatience = 15s;
constexpr int kFindingsMax = 200;
constexpr int kCopyPassesMax = 8;

spb::FetchRequest FetchOf(const HistoryKey& key, ByteRange range = {}) {
  spb::FetchRequest request;
  *request.mutable_key() = ToMessage(key);
  request.mutable_range()->set_offset(range.offset);
  request.mutable_range()->set_length(range.length);
  return request;
}

Status MendPiece(const HistoryKey& key, const Table& table, std::span<const Entry> users,
                 StoreApi& peer) {
  const Entry& first = users.front();
  std::string raw(first.piece.raw_bytes, '\0');
  for (const Entry& entry : users) {
    spb::FetchRequest request = FetchOf(key, entry.range);
    Assign(request.mutable_stamp(), entry.stamp);
    ARK_ASSIGN(const auto reply, peer.Fetch(request));
    raw.replace(entry.skip, entry.range.length, reply.data());
    raw.resize(first.piece.raw_bytes);
  }
  std::string packed;
  if (PackPiece(AsBytes(raw), packed) != first.piece) {
    return Error(ErrorCode::kCorrupt, "the peer holds other bytes at that stamp");
  }
  ARK_ASSIGN(const auto file, table.file());
  ARK_TRY(file->Write(first.position, AsBytes(packed)));
  return file->Sync();
}

Status CopyTable(VolumeHistory& history, StoreApi& peer, const MendContext& context,
                 std::uint64_t source, const spb::TableInfo& info) {
  Shelf& shelf = history.shelf();
  const std::string name = TableName(history.key(), info.number());
  ARK_ASSIGN(const auto file, shelf.folder(info.in_layer_folder()).Create(name));
  ARK_TRY(file->Truncate(0));
  for (std::uint64_t position = 0; position < info.file_bytes(); position += kMiB) {
    if (context.stopping) return Error(ErrorCode::kUnavailable, "the store is stopping");
    auto request = FetchOf(history.key(), {position, std::min(kMiB, info.file_bytes() - position)});
    request.set_table(source);
    ARK_ASSIGN(const auto reply, peer.Fetch(request));
    ARK_TRY(file->Write(position, AsBytes(reply.data())));
  }
  ARK_TRY(file->Sync());
  PieceMap damaged;
  ARK_TRY(CheckTable(*OpenTable(shelf, history.key(), info), damaged));
  if (!damaged.empty()) return Error(ErrorCode::kCorrupt, "the peer's copy is damaged too");
  return {};
}

Result<spb::Manifest> FetchManifest(const HistoryKey& key, StoreApi& peer) {
  spb::FetchRequest request = FetchOf(key);
  request.set_manifest(true);
  ARK_ASSIGN(const auto reply, peer.Fetch(request));
  spb::Manifest manifest;
  if (!manifest.ParseFromString(reply.data()) || !IsSound(manifest) ||
      KeyOf(manifest.facts(), manifest.lane()) != key || manifest.open_segment() != 0) {
    return Error(ErrorCode::kInvalid, "the peer's manifest is malformed");
  }
  return manifest;
}

// Replacing a history must not cost it a snapshot, or the end of a run that the peer missed.
Status CheckHoldsAll(spb::Manifest theirs, const spb::Manifest& mine) {
  ARK_TRY(CarryKeeps(mine, theirs));
  const spb::StreamState& state = theirs.state();
  const bool has_runs = std::ranges::all_of(mine.state().runs(), [&](const spb::Run& run) {
    const Stamp last = FromMessage(run.last());
    if (last < FromMessage(state.runs(0).first()) || IsPoint(theirs, state, last)) return true;
    // The end of an epoch has this stamp only in a history that caught up with it.
    const Stamp ended =
        state.position().sealed() ? Stamp{last.epoch, 0} : Stamp{last.epoch.Next(), 0};
    return last.sequence == kLastSequence &&
           std::ranges::any_of(state.runs(), [&](const spb::Run& other) {
             return FromMessage(other.first()) <= last && FromMessage(other.last()) >= ended;
           });
  });
  if (has_runs) return {};
  return Error(ErrorCode::kStale, "the other store lacks points that this one has");
}

// Copies a peer's history into tables of this one, which it then replaces.
class HistoryCopier {
 public:
  HistoryCopier(VolumeHistory& history, StoreApi& peer, const MendContext& context)
      : history_(history), peer_(peer), context_(context) {}
  HistoryCopier(const HistoryCopier&) = delete;
  HistoryCopier& operator=(const HistoryCopier&) = delete;
  ~HistoryCopier() {
    for (const auto& [source, info] : copied_) {
      if (!history_.Uses(info.number())) Discard(info);
    }
  }

  // The peer goes on appending and merging, so each pass fetches what is new since the last, and
  // the one that counts is a short one.
  Status Run() {
    const spb::Manifest mine = history_.Snapshot().manifest;
    Result<spb::Manifest> copy;
    for (int pass = 0, whole = 0; whole < 2; ++pass) {
      copy = Pass(mine);
      if (!copy && (!copy.Is(ErrorCode::kStale) || pass >= kCopyPassesMax)) return copy.error();
      if (copy) ++whole;
    }
    return history_.Replace(*copy);
  }

 private:
  void Discard(const spb::TableInfo& info) {
    (void)history_.shelf()
        .folder(info.in_layer_folder())
        .Remove(TableName(history_.key(), info.number()));
  }

  Result<spb::Manifest> Pass(const spb::Manifest& mine) {
    ARK_ASSIGN(spb::Manifest manifest, FetchManifest(history_.key(), peer_));
    ARK_TRY(CheckHoldsAll(manifest, mine));
    auto& tables = *manifest.mutable_tables();
    // The numbers change, but not their order, which breaks ties between entries.
    std::sort(tables.begin(), tables.end(),
              [](const auto& a, const auto& b) { return a.number() < b.number(); });
    std::uint64_t bytes = 0;
    for (const spb::TableInfo& info : tables) {
      if (!copied_.contains(info.number())) bytes += info.file_bytes();
    }
    ARK_TRY(history_.shelf().Admit(bytes));
    std::uint64_t last = 0;
    std::uint64_t first_output = 0;
    for (spb::TableInfo& info : tables) {
      const std::uint64_t source = info.number();
      ARK_TRY(Bring(info, last));
      last = info.number();
      if (first_output == 0 && source >= manifest.merge().first_output()) first_output = last;
    }
    if (manifest.has_merge()) manifest.mutable_merge()->set_first_output(first_output);
    manifest.set_wants_past(false);
    return manifest;
  }

  // Turns the peer's `info` into that of a local table numbered above `last`.
  Status Bring(spb::TableInfo& info, std::uint64_t last) {
    const std::uint64_t source = info.number();
    if (const auto known = copied_.find(source); known != copied_.end()) {
      if (known->second.number() > last) {
        info = known->second;
        return {};
      }
      Discard(copied_.extract(known).mapped());
    }
    info.set_number(history_.ReserveTableNumber());
    info.clear_origin();
    info.set_in_layer_folder(info.layer() && history_.shelf().LayersFit());
    if (const Status copied = CopyTable(history_, peer_, context_, source, info); !copied) {
      Discard(info);
      return copied;
    }
    copied_.emplace(source, info);
    return {};
  }

  VolumeHistory& history_;
  StoreApi& peer_;
  const MendContext& context_;
  std::map<std::uint64_t, spb::TableInfo> copied_;  // By the peer's numbers.
};

// When the oldest point that may need an entry at `stamp` was.
std::string FirstAffected(const spb::Manifest& manifest, Stamp stamp) {
  for (const spb::Pin& pin : manifest.pins()) {
    const Stamp pinned = FromMessage(pin.stamp());
    if (pinned >= stamp && pinned < FromMessage(manifest.state().runs(0).first())) {
      return FormatTime(WallTimeOf(pin.time()));
    }
  }
  std::int64_t time = manifest.state().position().time();
  for (const spb::Run& run : manifest.state().runs()) {
    if (FromMessage(run.last()) >= stamp) time = std::min(time, run.from());
  }
  return FormatTime(WallTimeOf(time));
}

struct Findings {
  std::vector<std::string> mended;
  std::vector<std::string> open;
};

void CheckAndMend(VolumeHistory& history, const VolumeHistory::Contents& contents,
                  const Table& table, const MendContext& context, Findings& findings) {
  const TableDamage damage = FindDamage(history, table);
  for (const auto& [position, users] : damage.pieces) {
    const std::span<const Entry> entries = users;
    const bool mended = std::ranges::any_of(context.peers, [&](const auto& peer) {
      return MendPiece(history.key(), table, entries, *peer).has_value();
    });
    std::string text = fmt::format("{} at byte {} fails its checksum", table.path(), position);
    if (!mended) {
      const Entry& oldest = *std::ranges::min_element(users, {}, &Entry::stamp);
      text += fmt::format(
          "; points from {} on lack up to {} bytes, at offset {}{}, until those were overwritten",
          FirstAffected(contents.manifest, oldest.stamp), oldest.piece.raw_bytes,
          oldest.range.offset, users.size() > 1 ? " and elsewhere" : "");
    }
    (mended ? findings.mended : findings.open).push_back(std::move(text));
  }
  if (damage.structure) {
    findings.open.push_back(fmt::format("{}; points from {} on may be unreadable",
                                        damage.structure->message(),
                                        FirstAffected(contents.manifest, table.lowest())));
  }
}

void Report(const std::string& name, const Findings& findings, spb::VerifyReply& report) {
  const auto add = [&](std::string_view verdict, const std::string& text) {
    const std::string line = fmt::format("volume '{}': {}: {}", name, verdict, text);
    Log(LogLevel::kWarning, "{}", line);
    if (report.findings_size() < kFindingsMax) report.add_findings(line);
  };
  for (const std::string& text : findings.open) add("lost", text);
  for (const std::string& text : findings.mended) add("mended", text);
  report.set_histories(report.histories() + 1);
  report.set_repaired(report.repaired() + findings.mended.size());
  report.set_lost(report.lost() + findings.open.size());
}

// The first stamp from which `runs` hold anything that was written, or nothing.
template <typename Runs>
std::optional<Stamp> OldestWritten(const Runs& runs) {
  for (const spb::Run& run : runs) {
    if (FromMessage(run.last()) != Stamp{}) return FromMessage(run.first());
  }
  return std::nullopt;
}

// Looks for a peer whose history reaches further back than this one.
void FetchPast(VolumeHistory& history, const MendContext& context) {
  const spb::Manifest mine = history.Snapshot().manifest;
  const auto oldest = OldestWritten(mine.state().runs());
  bool settled = true;
  spb::QueryRequest query;
  query.set_name(mine.facts().name());
  for (const auto& peer : context.peers) {
    if (oldest == Stamp{}) break;  // It has been fed from the volume's creation.
    const auto reply = peer->Query(query);
    settled = settled && reply;
    if (!reply) continue;
    for (const spb::History& theirs : reply->histories()) {
      const auto their_oldest = OldestWritten(theirs.runs());
      if (KeyOf(theirs.facts(), theirs.lane()) != history.key() || !their_oldest) continue;
      const bool has_more =
          !oldest || *their_oldest < *oldest ||
          (!theirs.pins().empty() && FromMessage(theirs.pins(0).stamp()) < *oldest);
      if (!has_more) continue;
      const Status copied = HistoryCopier(history, *peer, context).Run();
      // For a moment the peer may lack this store's newest points. If that lasts, the past has one
      // copy, which the operator must know.
      const bool failed =
          !copied && (!copied.Is(ErrorCode::kStale) || Duration(mine.age()) > kPastPatience);
      history.SetTrouble(
          Concern::kDamage,
          failed ? "its past cannot be copied yet: " + copied.error().message() : "");
      if (copied) return;
      settled = false;
    }
  }
  if (!settled) return;
  history.SetTrouble(Concern::kDamage, "");
  (void)history.Edit([](spb::Manifest& manifest, const TableList&) {
    manifest.set_wants_past(false);
    return Status();
  });
}

Status NoteVerified(spb::Manifest& manifest, const TableList& /*tables*/) {
  manifest.set_verified_at_age(manifest.age());
  return {};
}

Duration TimeUnchecked(const VolumeHistory& history) {
  Duration unchecked{};
  history.Inspect([&](const spb::Manifest& manifest, const spb::StreamState& /*state*/) {
    unchecked = Duration(manifest.age() - manifest.verified_at_age());
    if (manifest.verified_at_age() == 0) unchecked = std::max(unchecked, kRecheckPeriodMin);
  });
  return unchecked;
}

// Merging goes on meanwhile. The tables that it frees are passed over, and not kept on the device.
bool LooksIntact(VolumeHistory& history, const MendContext& context, const Pace& pace) {
  TableList all = history.Snapshot().tables;
  // Only the list keeps the open segment's table, which comes last.
  std::shared_ptr<const Table> table = all.empty() ? nullptr : all.back();
  const std::vector<std::weak_ptr<const Table>> tables(all.rbegin(), all.rend());
  all.clear();
  for (const auto& next : tables) {
    table = next.lock();
    if (table == nullptr || context.stopping) continue;
    const bool behind = TimeUnchecked(history) >= 2 * kVerifyPeriod;
    const TableDamage damage = FindDamage(history, *table, [&] { return pace(behind); });
    if (damage.structure || !damage.pieces.empty()) return false;
  }
  return history.MendManifest().has_value() && !history.damage();
}

}  // namespace

Status CopyFromAnyPeer(VolumeHistory& history, const MendContext& context) {
  Status copied = Error(ErrorCode::kUnavailable, "no other store has this history");
  for (const auto& peer : context.peers) {
    const Status attempt = HistoryCopier(history, *peer, context).Run();
    if (attempt) return {};
    if (!attempt.Is(ErrorCode::kNotFound)) copied = attempt;
  }
  return copied;
}

void VerifyHistory(VolumeHistory& history, const MendContext& context, spb::VerifyReply& report) {
  Findings findings;
  const bool writable = !history.shelf().read_only();
  if (const auto bad = history.MendManifest(); bad.value_or(1) > 0) {
    (bad ? findings.mended : findings.open)
        .push_back("a copy of " + history.shelf().folder().PathOf(ManifestName(history.key())) +
                   " is damaged" + (bad ? "" : "; the other copy is whole"));
  }
  const VolumeHistory::Contents contents = history.Snapshot();
  const auto cut_short = history.damage();
  if (cut_short) {
    findings.open.push_back(
        fmt::format("{}; points after {} are unreadable", cut_short->message(),
                    FormatTime(WallTimeOf(contents.manifest.state().position().time()))));
  }
  for (const auto& table : contents.tables) {
    if (context.stopping) return;
    CheckAndMend(history, contents, *table, context, findings);
    report.set_checked_bytes(report.checked_bytes() + table->info().file_bytes());
  }
  if (!findings.open.empty() && writable) {
    if (CopyFromAnyPeer(history, context)) {
      std::ranges::move(std::exchange(findings.open, {}), std::back_inserter(findings.mended));
    } else if (cut_short && context.may_cut) {
      (void)history.CutAtDamage();
    }
  }
  Report(contents.manifest.facts().name(), findings, report);
  if (!writable) return;
  history.SetTrouble(Concern::kDamage,
                     findings.open.empty() ? "" : "damaged; run 'ark verify': " + findings.open[0]);
  (void)history.Edit(NoteVerified);
}

void HealHistory(VolumeHistory& history, const MendContext& context) {
  bool wants_past = false;
  history.Inspect([&](const spb::Manifest& manifest, const spb::StreamState& /*state*/) {
    wants_past = manifest.wants_past() && Duration(manifest.age()) >= kPastDelay;
  });
  if (wants_past) {
    const auto upkeep = history.AwaitUpkeep();
    FetchPast(history, context);
  }
  if (TimeUnchecked(history) >= kRecheckPeriodMin &&
      (history.TakeSuspicion() || history.damage())) {
    const auto upkeep = history.AwaitUpkeep();
    spb::VerifyReply report;
    VerifyHistory(history, context, report);
  }
}

void PatrolHistory(VolumeHistory& history, const MendContext& context, const Pace& pace) {
  if (TimeUnchecked(history) < kVerifyPeriod) return;
  if (!LooksIntact(history, context, pace)) {
    const auto upkeep = history.AwaitUpkeep();
    spb::VerifyReply report;
    VerifyHistory(history, context, report);
  } else if (!context.stopping) {
    (void)history.Edit(NoteVerified);
  }
}

Result<std::shared_ptr<VolumeHistory>> RecreateHistory(Shelf& shelf, const HistoryKey& key,
                                                       const MendContext& context) {
  if (shelf.read_only()) return Error(ErrorCode::kReadOnly, "the store was opened read-only");
  // Its old tables are all that is left here, and stay until the copy is complete.
  std::uint64_t highest = 0;
  std::vector<std::pair<Folder*, std::string>> old_tables;
  for (Folder* folder : std::set{&shelf.folder(), &shelf.folder(true)}) {
    for (const std::string& name : folder->List().value_or(std::vector<std::string>())) {
      const auto file = ParseStoreFileName(name);
      if (!file || file->key != key || file->table == 0) continue;
      highest = std::max(highest, file->table);
      old_tables.emplace_back(folder, name);
    }
  }
  auto history = std::make_shared<VolumeHistory>(shelf, key, highest + 1);
  ARK_TRY(CopyFromAnyPeer(*history, context));
  for (const auto& [folder, name] : old_tables) (void)folder->Remove(name);
  return history;
}

}  // namespace ark
