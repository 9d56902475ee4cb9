#include "manager/stores.h"

#include <fmt/core.h>

#include <algorithm>
#include <tuple>

#include "base/text/quantities.h"
#include "manager/leader.h"
#include "proto/history/point.h"

namespace ark {
namespace {

constexpr std::size_t kHomesPerLane = 2;
// Every lane costs each of its homes a flush for each batch.
constexpr std::uint64_t kLanesPerVolumeMax = 8;

template <typename Predicate>
bool DropHomes(v1::LaneHomes& lane, Predicate drop) {
  auto& stores = *lane.mutable_stores();
  const int before = stores.size();
  stores.erase(std::remove_if(stores.begin(), stores.end(), drop), stores.end());
  return stores.size() != before;
}

Status CheckDrain(const Records& records, const v1::StoreRecord& store) {
  if (std::ranges::any_of(records.stores, [&](const auto& other) {
        return other.first != store.id() && !other.second.draining() && !other.second.removed();
      })) {
    return {};
  }
  return Error(
      ErrorCode::kInvalid,
      fmt::format("no other store could take the history in '{}'; first run `ark store add`",
                  store.name()));
}

Result<v1::ChangeStoreResponse> AlterStore(const v1::ChangeStoreRequest& request,
                                           const Leader& leader, Change& change) {
  const Records& records = leader.records();
  const auto found = std::ranges::find_if(records.stores, [&](const auto& entry) {
    return entry.second.name() == request.store() && !entry.second.removed();
  });
  if (found == records.stores.end()) {
    return Error(ErrorCode::kNotFound, fmt::format("store {} does not exist; see `ark store ls`",
                                                   Quote(request.store())));
  }
  v1::StoreRecord store = found->second;
  if (request.action() == v1::ChangeStoreRequest::DRAIN) {
    ARK_TRY(CheckDrain(records, store));
    store.set_draining(true);
  } else if (request.action() == v1::ChangeStoreRequest::UNDRAIN) {
    store.set_draining(false);
  } else if (request.action() != v1::ChangeStoreRequest::REMOVE) {
    return Error(ErrorCode::kUnsupported, "this manager does not know that change to a store");
  } else if (leader.stores().at(store.id()).up && IsHome(records, store.id())) {
    return Error(ErrorCode::kBusy,
                 fmt::format("store '{0}' is still a home of some history; run `ark store drain "
                             "{0}` and `ark wait` first",
                             store.name()));
  } else {
    store.set_removed(true);
  }
  change.Put(store);
  v1::ChangeStoreResponse response;
  response.set_name(store.name());
  response.set_path(store.path());
  return response;
}

}  // namespace

bool IsHome(const Records& records, std::uint32_t store) {
  return std::ranges::any_of(records.volume_ids, [&](const auto& named) {
    return std::ranges::any_of(records.volumes.at(named.second).lanes(), [&](const auto& lane) {
      return std::ranges::count(lane.stores(), store) > 0;
    });
  });
}

std::uint64_t DigestOfHomes(const Records& records) {
  std::string all;
  for (const auto& [id, store] : records.stores) store.AppendToString(&all);
  for (const auto& [name, id] : records.volume_ids) {
    for (const v1::LaneHomes& lane : records.volumes.at(id).lanes()) lane.AppendToString(&all);
  }
  return std::hash<std::string>()(all);
}

HomePlanner::HomePlanner(const Leader& leader) : leader_(leader), records_(leader.records()) {
  for (const auto& [id, store] : records_.stores) {
    if (!store.draining() && !store.removed()) takers_.push_back(id);
  }
}

bool HomePlanner::Takes(std::uint32_t store) const {
  return std::ranges::count(takers_, store) > 0;
}

std::size_t HomePlanner::HomesWanted() const {
  if (records_.stores.size() < leader_.options().expected_stores) return 0;
  return std::min(takers_.size(), kHomesPerLane);
}

void HomePlanner::Place(v1::VolumeRecord& volume) {
  if (volume.lanes().empty() && takers_.size() > kHomesPerLane) {
    const std::uint64_t lanes =
        std::min({takers_.size(), DivideUp(volume.size(), kLaneStripeBytes), kLanesPerVolumeMax});
    for (std::uint64_t lane = 0; lane < lanes; ++lane) volume.add_lanes();
  }
  for (v1::LaneHomes& lane : *volume.mutable_lanes()) {
    DropHomes(lane, [this](std::uint32_t store) { return !Takes(store); });
  }
  Review(volume);
}

bool HomePlanner::Settled(const v1::VolumeRecord& volume) const {
  if (volume.lanes().empty()) return HomesWanted() == 0;
  return std::ranges::all_of(volume.lanes(), [this](const v1::LaneHomes& lane) {
    return std::cmp_greater_equal(lane.stores_size(), HomesWanted()) &&
           std::ranges::all_of(lane.stores(), [this](std::uint32_t store) { return Takes(store); });
  });
}

bool HomePlanner::Review(v1::VolumeRecord& volume) {
  if (volume.lanes().empty() && HomesWanted() > 0) volume.add_lanes();
  bool changed = false;
  for (v1::LaneHomes& lane : *volume.mutable_lanes()) {
    changed |= DropHomes(lane, [this](auto store) { return records_.stores.at(store).removed(); });
    if (Fill(lane)) {
      changed = true;
    } else if (HomesWanted() > 0 && std::ranges::all_of(lane.stores(), [&](std::uint32_t store) {
                 return !Takes(store) || HasAll(store, volume);
               })) {
      changed |= DropHomes(lane, [this](std::uint32_t store) { return !Takes(store); });
    }
  }
  return changed;
}

bool HomePlanner::Fill(v1::LaneHomes& lane) {
  const auto has = [&](std::uint32_t store) {
    return std::ranges::count(lane.stores(), store) > 0;
  };
  auto homes = static_cast<std::size_t>(std::ranges::count_if(takers_, has));
  if (homes >= HomesWanted()) return false;
  if (load_.empty()) {
    for (const auto& [name, id] : records_.volume_ids) {
      for (const v1::LaneHomes& other : records_.volumes.at(id).lanes()) {
        for (const std::uint32_t store : other.stores()) ++load_[store];
      }
    }
  }
  const auto cost = [&](std::uint32_t store) {
    const bool shares_host = std::ranges::any_of(lane.stores(), [&](std::uint32_t home) {
      return Takes(home) && records_.stores.at(home).host() == records_.stores.at(store).host();
    });
    return std::tuple(has(store), !leader_.stores().at(store).up, shares_host, load_[store]);
  };
  for (; homes < HomesWanted(); ++homes) {
    const std::uint32_t best = std::ranges::min(takers_, {}, cost);
    lane.add_stores(best);
    ++load_[best];
  }
  return true;
}

// A store lists a past that it has yet to fetch as work, from when it learns of the volume.
bool HomePlanner::HasAll(std::uint32_t store, const v1::VolumeRecord& volume) const {
  const auto& presence = leader_.stores().at(store);
  return presence.up && presence.heartbeat->revision() >= volume.revision() &&
         presence.heartbeat->work().empty() && presence.heartbeat->problems().empty();
}

Task<Result<v1::ChangeStoreResponse>> Manager::ChangeStore(v1::ChangeStoreRequest request) {
  return Mutate(AsLeader(), std::move(request), AlterStore);
}

}  // namespace ark
