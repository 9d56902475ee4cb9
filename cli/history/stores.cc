// ark verify and diff, and the commands that work on --store-dir alone.

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <tuple>

#include "base/text/quantities.h"
#include "cli/export.h"
#include "cli/history/against_live.h"
#include "cli/history/groups.h"
#include "cli/history/store_folders.h"
#include "cli/session.h"
#include "cli/terminal.h"
#include "cli/timeline_view.h"
#include "proto/agent/history_control.h"
#include "proto/history/cluster_history.h"
#include "proto/history/group_timeline.h"
#include "proto/history/store.pb.h"
#include "proto/history/store_client.h"

namespace ark {
namespace {

using Stores = std::map<std::string, std::shared_ptr<StoreApi>>;
using Labels = std::map<std::string, std::string>;

// One after the other, each mending itself from the rest. Both maps are by address.
Status VerifyStores(Invocation& call, const Stores& stores, const Labels& labels,
                    const std::vector<std::string>& names) {
  spb::VerifyReply total;
  std::vector<std::string> findings;
  std::vector<std::string> unchecked;
  ProgressBar bar("Verifying");
  for (std::size_t turn = 0; turn < stores.size() * names.size(); ++turn) {
    const auto& [address, store] =
        *std::next(stores.begin(), static_cast<std::ptrdiff_t>(turn % stores.size()));
    const std::string& label = labels.contains(address) ? labels.at(address) : address;
    bar.Say(label);
    spb::VerifyRequest request;
    request.set_name(names[turn / stores.size()]);
    for (const auto& peer : stores) {
      if (peer.first != address) request.add_peers(peer.first);
    }
    const auto reply = store->Verify(request);
    if (!reply) {
      unchecked.push_back(label);
      findings.push_back(fmt::format("{}: {}", label, reply.error().message()));
      continue;
    }
    total.set_checked_bytes(total.checked_bytes() + reply->checked_bytes());
    total.set_repaired(total.repaired() + reply->repaired());
    total.set_lost(total.lost() + reply->lost());
    total.set_histories(total.histories() + reply->histories());
    for (const std::string& finding : reply->findings())
      findings.push_back(fmt::format("{}: {}", label, finding));
  }
  bar.Erase();
  if (call.Has("NAME") && total.histories() == 0 && findings.empty()) {
    return Error(
        ErrorCode::kNotFound,
        fmt::format("no store has a history of '{}'; see 'ark ls --all'", call.Text("NAME")));
  }
  std::string text;
  for (const std::string& finding : findings) text += finding + "\n";
  call.Report(
      Json::Object({{"repaired", total.repaired()},
                    {"lost", total.lost()},
                    {"checked", total.checked_bytes()},
                    {"findings", findings},
                    {"unchecked", unchecked}}),
      text + fmt::format("Checked {}: {} repaired, {} lost.", FormatSize(total.checked_bytes()),
                         total.repaired(), total.lost()));
  if (total.lost() > 0) {
    return Error(ErrorCode::kCorrupt,
                 "some history is damaged and could not be mended; 'ark export --salvage' gives "
                 "what is left of a point");
  }
  if (unchecked.empty()) return {};
  return Error(ErrorCode::kUnavailable, fmt::format("{} could not be checked; see 'ark status'",
                                                    fmt::join(unchecked, ", ")));
}

Status Verify(Invocation& call) {
  if (call.Has("NAME")) ARK_TRY(call.Name("NAME"));
  ManagerClient manager(call.ark_dir());
  std::vector<std::string> names{""};
  if (call.Has("NAME")) {
    ARK_ASSIGN(names, DisksOf(manager, call.Text("NAME")));
  }
  if (call.Has("--against-live")) return VerifyAgainstLive(call, std::move(names));
  ARK_ASSIGN(const v1::Catalog catalog,
             ManagerClient(call.ark_dir()).Call(manager_rpc::kGetCatalog, {}));
  Stores stores;
  Labels labels;
  for (const v1::StoreRecord& store : catalog.stores()) {
    stores[store.rpc_address()] = ConnectStore(store.rpc_address());
    labels[store.rpc_address()] = store.name();
  }
  return VerifyStores(call, stores, labels, names);
}

Status Diff(Invocation& call) {
  ARK_ASSIGN(const PointName from, call.Point("FROM"));
  ARK_ASSIGN(const PointName to, call.Point("TO"));
  if (from.volume != to.volume) return call.WrongUsage("give two points of one volume");
  // Brings the history up to now.
  std::ignore = QueryProtection(call.ark_dir(), from.volume);
  ManagerClient manager(call.ark_dir());
  ARK_ASSIGN(const std::vector<std::string> disks, DisksOf(manager, from.volume));
  if (disks.front() != from.volume) {
    return call.WrongUsage(
        fmt::format("'{}' is a group; compare each of {}", from.volume, fmt::join(disks, ", ")));
  }
  ARK_ASSIGN(const ClusterHistory history, LocateHistory(manager, from.volume));
  ARK_ASSIGN(const PointDescriptor first, history.client.Resolve(from, history.live));
  ARK_ASSIGN(const PointDescriptor second, history.client.Resolve(to, history.live));
  ARK_ASSIGN(const std::vector<ByteRange> ranges, history.client.Diff(first, second));
  Json list = Json::Array();
  Table table{{"OFFSET", "LENGTH"}};
  std::uint64_t changed = 0;
  for (const ByteRange& range : ranges) {
    list.Push(Json::Object({{"offset", range.offset}, {"length", range.length}}));
    table.push_back({std::to_string(range.offset), std::to_string(range.length)});
    changed += range.length;
  }
  call.Report(
      Json::Object(
          {{"from", first.time}, {"to", second.time}, {"changed", changed}, {"ranges", list}}),
      FormatListing(table) + fmt::format("{} changed between {} and {}.", FormatSize(changed),
                                         FormatTime(first.time), FormatTime(second.time)));
  return {};
}

Result<StoreFolders> OpenFolders(const Invocation& call, bool mend = false) {
  return StoreFolders::Open(call.store_dirs(), call.Text("--key-file"), mend);
}

Status ListFolders(Invocation& call) {
  ARK_ASSIGN(const StoreFolders folders, OpenFolders(call));
  ARK_ASSIGN(const std::vector<Timeline> timelines, folders.History().List());
  Json json = Json::Array();
  Table table{{"NAME", "SIZE", "STORED", "NEWEST POINT", "GROUP"}};
  for (const Timeline& timeline : timelines) {
    for (const std::string& warning : timeline.warnings) Note("warning: " + warning);
    json.Push(Json::Object({{"name", timeline.name},
                            {"size", timeline.size},
                            {"stored", timeline.stored_bytes},
                            {"newest", timeline.newest},
                            {"group", timeline.facts.group}}));
    table.push_back({timeline.name, FormatSize(timeline.size), FormatSize(timeline.stored_bytes),
                     FormatTime(timeline.newest), timeline.facts.group});
  }
  call.Report(json, FormatListing(table));
  return {};
}

Status FolderTimeline(Invocation& call) {
  ARK_ASSIGN(const std::string name, call.Name("NAME"));
  ARK_ASSIGN(const StoreFolders folders, OpenFolders(call));
  const HistoryClient stores = folders.History();
  std::vector<Timeline> disks;
  ARK_ASSIGN(const std::vector<std::string> names, DisksOf(stores, name));
  for (const std::string& disk : names) {
    ARK_ASSIGN(disks.emplace_back(), stores.GetTimeline(disk, std::nullopt));
  }
  const Timeline timeline = disks.front().name == name ? disks.front() : GroupTimeline(name, disks);
  call.Report(TimelineAsJson(timeline), TimelineAsText(timeline, TerminalColumns(STDOUT_FILENO)));
  return {};
}

Status VerifyFolders(Invocation& call) {
  if (call.Has("NAME")) ARK_TRY(call.Name("NAME"));
  // Alone, a store has nothing to be mended from, and is left exactly as it is.
  ARK_ASSIGN(const StoreFolders folders, OpenFolders(call, call.store_dirs().size() > 1));
  std::vector<std::string> names{""};
  if (call.Has("NAME")) {
    ARK_ASSIGN(names, DisksOf(folders.History(), call.Text("NAME")));
  }
  ARK_TRY(VerifyStores(call, folders.ByAddress(), {}, names));
  // Intact folders are not yet a whole backup.
  ARK_ASSIGN(const std::vector<Timeline> timelines, folders.History().List());
  for (const Timeline& timeline : timelines) {
    if (call.Has("NAME") && std::ranges::count(names, timeline.name) == 0) continue;
    const PointName latest{.volume = timeline.name, .kind = PointName::Kind::kLatest};
    const auto point = folders.History().Resolve(latest, std::nullopt);
    if (point.Is(ErrorCode::kUnavailable)) return point.error();
  }
  return {};
}

Status ExportFromFolders(Invocation& call) {
  ARK_ASSIGN(const PointName name, CheckExport(call));
  ARK_ASSIGN(const StoreFolders folders, OpenFolders(call));
  ARK_ASSIGN(const std::vector<std::string> disks, DisksOf(folders.History(), name.volume));
  if (disks.front() != name.volume) {
    return Error(ErrorCode::kInvalid,
                 fmt::format("'{}' is a group; export each of {} at one time or snapshot from its "
                             "timeline",
                             name.volume, fmt::join(disks, ", ")));
  }
  ARK_ASSIGN(const PointDescriptor point, folders.History().Resolve(name, std::nullopt));
  ARK_ASSIGN(const auto data, folders.OpenPoint(point));
  ARK_ASSIGN(const auto reactor, EpollReactor::Create());
  return RunExport(call, *reactor, {*data, name.volume, point.time});
}

const CommandFamily kFamily(Section::kHistory, [] {
  const Parameter some = Argument("NAME", "Only this volume's or group's history").Optional();
  const Parameter key = Option("--key-file", "FILE", "For encrypted stores, if the key has moved");
  std::vector<Parameter> exporting = ExportParameters();
  exporting.push_back(key);
  return std::vector<Command>{
      {"diff",
       "List the ranges that changed between two points",
       Diff,
       {Argument("FROM", "A point"), Argument("TO", "Another point of the same volume")}},
      {"verify",
       "Check every byte in the stores, and mend from the other copy",
       Verify,
       {some, Flag("--against-live", "Instead, compare the newest point with the disk")}},
      {"ls", "List the histories in stores' folders", ListFolders, {key}, true},
      {"timeline",
       "Show a history, with no daemon running",
       FolderTimeline,
       {Argument("NAME", "A volume or group"), key},
       true},
      {"verify", "Check stores' folders", VerifyFolders, {some, key}, true},
      {"export", "Export a point from stores' folders", ExportFromFolders, exporting, true}};
});

}  // namespace
}  // namespace ark
