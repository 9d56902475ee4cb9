// ark store, ark key

#include <fmt/format.h>

#include <algorithm>
#include <filesystem>

#include "ark-store/encryption.h"
#include "ark-store/store_folder.h"
#include "base/text/quantities.h"
#include "cli/command.h"
#include "cli/local/membership.h"
#include "cli/terminal.h"
#include "proto/control/admin_client.h"
#include "proto/history/history.h"

namespace ark {
namespace {

using Action = v1::ChangeStoreRequest;

// Empty if it was not given.
Result<std::string> GivenPath(Invocation& call, std::string_view parameter) {
  if (!call.Has(parameter)) return std::string();
  if (call.Text(parameter).empty()) return call.WrongUsage(fmt::format("{} is empty", parameter));
  std::error_code ignored;
  const auto path = std::filesystem::absolute(call.Text(parameter), ignored) / "";
  return path.lexically_normal().parent_path().string();
}

Status CreateKey(Invocation& call) {
  ARK_ASSIGN(const std::string path, GivenPath(call, "FILE"));
  ARK_ASSIGN(const StoreKey key, StoreKey::Create(path));
  call.Report(
      Json::Object({{"file", path}, {"fingerprint", key.Fingerprint()}}),
      fmt::format("Created the key {0} in {1}. Keep a copy offline: without it, nothing can "
                  "be restored.\nUse it with: ark store add PATH --key-file {1}",
                  key.Fingerprint(), path));
  return {};
}

Status ListStores(Invocation& call) {
  ARK_ASSIGN(v1::ClusterStatus status,
             ManagerClient(call.ark_dir()).Call(manager_rpc::kGetStatus, {}));
  std::ranges::sort(*status.mutable_members(), {}, &v1::MemberStatus::name);
  ARK_ASSIGN(const v1::Catalog catalog,
             ManagerClient(call.ark_dir()).Call(manager_rpc::kGetCatalog, {}));
  Json json = Json::Array();
  Table table{{"NAME", "STATE", "HOST", "ADDRESS", "USED", "CAPACITY", "PATH"}};
  for (const v1::MemberStatus& store : status.members()) {
    if (store.role() != "store") continue;
    const auto record = std::ranges::find(catalog.stores(), store.id(), &v1::StoreRecord::id);
    const std::string address = record == catalog.stores().end() ? "" : record->rpc_address();
    json.Push(Json::Object({{"name", store.name()},
                            {"state", store.state()},
                            {"host", store.host()},
                            {"address", address},
                            {"path", store.path()},
                            {"used", store.used_bytes()},
                            {"capacity", store.capacity_bytes()}}));
    table.push_back({store.name(), store.state(), store.host(), address,
                     FormatSize(store.used_bytes()), FormatSize(store.capacity_bytes()),
                     store.path()});
  }
  call.Report(json, FormatListing(table));
  return {};
}

// The folder remembers its layers and its key, so its daemon needs no more than the path.
Status AddStore(Invocation& call) {
  ARK_ASSIGN(const std::string path, GivenPath(call, "PATH"));
  StorePaths paths;
  ARK_ASSIGN(paths.layer_folder, GivenPath(call, "--layers"));
  ARK_ASSIGN(paths.key_file, GivenPath(call, "--key-file"));
  if (paths.layer_folder == path) return call.WrongUsage("--layers must name another folder");
  ARK_TRY(ManagerClient(call.ark_dir()).Call(manager_rpc::kGetStatus, {}));
  ARK_TRY(OpenStoreFolder(path, FolderAccess::kOwn, paths));
  ARK_ASSIGN(const std::string name, AddDaemon(call.ark_dir(), [&](Layout& layout) {
               layout.store_paths.push_back(path);
             }));
  call.Report(Json::Object({{"name", name}, {"path", path}}),
              fmt::format("Added {} in {}.", name, path));
  return {};
}

Result<v1::ChangeStoreResponse> ChangeStore(const Invocation& call, Action::Action action) {
  v1::ChangeStoreRequest request;
  request.set_store(call.Text("STORE"));
  request.set_action(action);
  return ManagerClient(call.ark_dir()).Call(manager_rpc::kChangeStore, request);
}

Json Describe(const v1::ChangeStoreResponse& store) {
  return Json::Object({{"name", store.name()}, {"path", store.path()}});
}

std::string AfterDraining(const v1::ChangeStoreResponse& store) {
  return fmt::format("Draining {0}. After 'ark wait', run 'ark store rm {0}'.", store.name());
}

Status DrainStore(Invocation& call) {
  ARK_ASSIGN(const auto store, ChangeStore(call, Action::DRAIN));
  call.Report(Describe(store), AfterDraining(store));
  return {};
}

Status UndrainStore(Invocation& call) {
  ARK_ASSIGN(const auto store, ChangeStore(call, Action::UNDRAIN));
  call.Report(Describe(store), fmt::format("{} takes history again.", store.name()));
  return {};
}

Result<v1::Catalog> CatalogWithStore(const Invocation& call) {
  ARK_ASSIGN(v1::Catalog catalog, ManagerClient(call.ark_dir()).Call(manager_rpc::kGetCatalog, {}));
  if (std::ranges::count(catalog.stores(), call.Text("STORE"), &v1::StoreRecord::name) > 0) {
    return catalog;
  }
  return Error(ErrorCode::kNotFound, fmt::format("store {} does not exist; see 'ark store ls'",
                                                 Quote(call.Text("STORE"))));
}

Status ReplaceStore(Invocation& call) {
  ARK_TRY(CatalogWithStore(call));
  ARK_TRY(AddStore(call));
  ARK_ASSIGN(const auto old, ChangeStore(call, Action::DRAIN));
  Note(AfterDraining(old));
  return {};
}

// Stores expire their points at slightly different times, so only whole ranges count.
std::optional<std::string> FindLoss(const Timeline& with, const Timeline& without) {
  for (const TimelinePoint& point : with.points) {
    if (point.snapshot.empty() ||
        std::ranges::count(without.points, point.snapshot, &TimelinePoint::snapshot) > 0) {
      continue;
    }
    return fmt::format("the snapshot {}@{}", with.name, point.snapshot);
  }
  for (const TimeRange& range : with.ranges) {
    if (std::ranges::none_of(without.ranges, [&](const TimeRange& other) {
          return other.from <= range.to && range.from <= other.to;
        })) {
      return fmt::format("the history of '{}' from {}", with.name, FormatTime(range.from));
    }
  }
  return std::nullopt;
}

Status CheckNothingIsLost(const v1::Catalog& catalog, const std::string& name) {
  std::vector<std::string> all;
  std::vector<std::string> others;
  for (const v1::StoreRecord& store : catalog.stores()) {
    if (!store.up()) continue;
    all.push_back(store.rpc_address());
    if (store.name() != name) others.push_back(store.rpc_address());
  }
  if (all.size() == others.size()) return {};
  ARK_ASSIGN(const std::vector<Timeline> before, HistoryClient::Connect(all).List());
  const auto after = HistoryClient::Connect(others).List().value_or(std::vector<Timeline>());
  for (const Timeline& with : before) {
    const auto without = std::ranges::find(after, with.name, &Timeline::name);
    if (const auto loss = FindLoss(with, without == after.end() ? Timeline() : *without)) {
      return Error(ErrorCode::kBusy,
                   fmt::format("only store '{0}' holds {1}; run 'ark store drain {0}' and 'ark "
                               "wait', or give that up with --force",
                               name, *loss));
    }
  }
  return {};
}

Status RemoveStore(Invocation& call) {
  ARK_ASSIGN(const v1::Catalog catalog, CatalogWithStore(call));
  if (!call.Has("--force")) ARK_TRY(CheckNothingIsLost(catalog, call.Text("STORE")));
  ARK_TRY(call.Confirm(
      fmt::format("the cluster will do without the history in store '{}'", call.Text("STORE"))));
  ARK_ASSIGN(const auto store, ChangeStore(call, Action::REMOVE));
  ARK_TRY(RetireDaemon(call.ark_dir(), store.name(), store.path()));
  call.Report(Describe(store),
              fmt::format("Removed {}. Nothing in {} was erased.", store.name(), store.path()));
  return {};
}

const CommandFamily kFamily(Section::kOperations, [] {
  const Parameter store = Argument("STORE", "Its name");
  const Parameter path = Argument("PATH", "A new folder, or that of a store to adopt");
  const Parameter layers = Option("--layers", "DIR", "Another folder, for the merged layers");
  const Parameter key = Option("--key-file", "FILE", "Encrypts a new store, or opens an old one");
  return std::vector<Command>{
      {"store add", "Keep history in a folder of this host", AddStore, {path, layers, key}},
      {"store ls", "List the stores", ListStores},
      {"store drain", "Move a store's history to the others", DrainStore, {store}},
      {"store undrain", "Let a store take history again", UndrainStore, {store}},
      {"store replace",
       "Add a store on this host, and drain an old one",
       ReplaceStore,
       {store, path, layers, key}},
      {"store rm",
       "Forget a store that is drained or lost",
       RemoveStore,
       {store, Flag("--force", "Even if no other store has some of its points")}},
      {"key create",
       "Make a key for encrypting stores",
       CreateKey,
       {Argument("FILE", "A new file, on another device than the stores")}}};
});

}  // namespace
}  // namespace ark
