// The manager's calls about volumes and their writers.

#include <fmt/core.h>

#include <algorithm>
#include <set>

#include "base/text/names.h"
#include "base/text/quantities.h"
#include "manager/bounds.h"
#include "manager/leader.h"
#include "manager/stores.h"

namespace ark {
namespace {

constexpr std::size_t kRetentionBytesMax = 1024;
constexpr std::size_t kNumbersBytes = 48;

Error NameTaken(const std::string& name) {
  return {ErrorCode::kExists,
          fmt::format("volume '{}' already exists; choose another name, or remove it with `ark rm`",
                      name)};
}

Status CheckTexts(const std::string& retention, const std::string& group) {
  if (retention.size() > kRetentionBytesMax) {
    return Error(ErrorCode::kInvalid, "the retention policy is too long");
  }
  return group.empty() ? Status() : CheckName(group, "group");
}

Result<v1::PoolRecord> ChoosePool(const Leader& leader, const std::string& name) {
  const Records& records = leader.records();
  const ManagerOptions& options = leader.options();
  if (records.stores.size() < options.expected_stores ||
      (records.head.last_pool() == 0 && options.default_pool_devices != 0)) {
    return Error(ErrorCode::kBehind, "the cluster's chunk servers and stores have not all started");
  }
  if (records.pools.empty()) {
    return Error(ErrorCode::kNotFound, "the cluster has no pool; make one with `ark pool create`");
  }
  if (name.empty()) return records.pools.begin()->second;
  if (const v1::PoolRecord* pool = records.FindPool(name)) return *pool;
  return Error(ErrorCode::kNotFound,
               fmt::format("pool {} does not exist; see `ark pool ls`", Quote(name)));
}

// A second try at an import should not have to wait for the space of the first.
void RemoveAbandonedTries(const Leader& leader, const std::string& name, Change& change) {
  for (const std::uint64_t id : leader.records().staged_volumes) {
    v1::VolumeRecord volume = leader.records().volumes.at(id);
    if (volume.staged_for() != name || volume.writer_epoch() == 0 ||
        leader.WriterSeemsAlive(volume) || change.full()) {
      continue;
    }
    MarkRemoved(volume, leader.WallNs());
    change.Put(volume);
  }
}

// The caller has checked that the name is free, and stores the record.
Result<v1::VolumeRecord> NewVolume(const v1::CreateVolumeRequest& request, const Leader& leader,
                                   Change& change) {
  const Records& records = leader.records();
  ARK_TRY(CheckName(request.name()));
  ARK_TRY(CheckVolumeSize(request.size()));
  ARK_TRY(CheckTexts(request.retention(), request.group()));
  ARK_ASSIGN(const v1::PoolRecord pool, ChoosePool(leader, request.pool()));
  ARK_TRY(MakeRoomForVolume(records, leader.WallNs(), change));

  const std::uint64_t serial = change.head().next_volume_serial();
  change.head().set_next_volume_serial(serial + 1);
  v1::VolumeRecord volume;
  volume.set_id(MakeVolumeId(PoolId(static_cast<std::uint16_t>(pool.id())), serial).value);
  volume.set_name(request.name());
  volume.set_pool(pool.name());
  volume.set_size(request.size());
  volume.set_created_size(request.size());
  volume.set_created_ns(leader.WallNs());
  volume.set_released_ns(volume.created_ns());
  volume.set_protect(!request.unprotected());
  volume.set_retention(request.retention());
  volume.set_group(request.group());
  if (request.has_parent()) {
    *volume.mutable_parent() = request.parent();
    volume.set_writer_epoch(request.parent().first_epoch());
    // A clone's history refers to its parent's, so it lives in the same stores.
    const auto parent = records.volumes.find(request.parent().volume());
    if (parent != records.volumes.end()) *volume.mutable_lanes() = parent->second.lanes();
  }
  HomePlanner(leader).Place(volume);
  if (request.staged()) {
    RemoveAbandonedTries(leader, request.name(), change);
    volume.set_staged_for(request.name());
    std::uint64_t number = serial;
    do {
      volume.set_name(fmt::format("partial-{}", number++));
    } while (records.volume_ids.contains(volume.name()) || volume.name() == request.name());
  }
  ARK_TRY(CheckRecord(volume));
  return volume;
}

Result<v1::VolumeRecord> Create(const v1::CreateVolumeRequest& request, const Leader& leader,
                                Change& change) {
  std::set<std::string> names;
  const auto add = [&](const v1::CreateVolumeRequest& one) -> Result<v1::VolumeRecord> {
    if (leader.records().volume_ids.contains(one.name()) || !names.insert(one.name()).second) {
      return NameTaken(one.name());
    }
    for (const auto& [name, id] : leader.records().volume_ids) {
      if (leader.records().volumes.at(id).group() != one.name()) continue;
      return Error(ErrorCode::kExists,
                   fmt::format("{} is the name of a group; choose another", Quote(one.name())));
    }
    if (change.full()) return Error(ErrorCode::kInvalid, "too many volumes for one step");
    ARK_ASSIGN(v1::VolumeRecord volume, NewVolume(one, leader, change));
    change.Put(volume);
    return volume;
  };
  for (const v1::CreateVolumeRequest& other : request.others()) ARK_TRY(add(other));
  return add(request);
}

Status Succeed(const v1::VolumeRecord& old, v1::CreateVolumeRequest request, const Leader& leader,
               Change& change) {
  request.set_name(old.name());
  request.set_pool(old.pool());
  request.set_unprotected(!old.protect());
  request.set_retention(old.retention());
  request.set_group(old.group());
  request.clear_staged();
  ARK_ASSIGN(v1::VolumeRecord volume, NewVolume(request, leader, change));
  // At every instant the name stands for exactly one of the two.
  volume.set_created_ns(old.removed_ns() + 1);
  volume.set_released_ns(volume.created_ns());
  volume.set_iops_limit(old.iops_limit());
  volume.set_bytes_per_second_limit(old.bytes_per_second_limit());
  change.Put(volume);
  return {};
}

Result<v1::VolumeRecord> Resize(const v1::ResizeVolumeRequest& request, const Leader& leader,
                                Change& change) {
  ARK_TRY(CheckVolumeSize(request.size()));
  ARK_ASSIGN(v1::VolumeRecord volume, leader.records().FindVolume(request.id(), ""));
  if (volume.writer_epoch() != request.writer_epoch()) {
    return Error(ErrorCode::kFenced,
                 fmt::format("cannot resize volume '{}': it has a newer writer", volume.name()));
  }
  volume.set_size(request.size());
  if (volume.has_parent()) {
    volume.mutable_parent()->set_size(std::min(volume.parent().size(), request.size()));
  }
  change.Put(volume);
  return volume;
}

Status ApplyTo(v1::VolumeRecord& volume, const v1::VolumeChange& edit, const Records& records) {
  ARK_TRY(CheckTexts(edit.retention(), edit.group()));
  const std::size_t bytes_before = volume.ByteSizeLong();
  if (edit.publish() && !volume.staged_for().empty()) {
    volume.set_name(volume.staged_for());
    volume.clear_staged_for();
  }
  if (edit.has_new_name()) {
    ARK_TRY(CheckName(edit.new_name()));
    volume.set_name(edit.new_name());
  }
  if (edit.has_protect()) volume.set_protect(edit.protect());
  if (edit.has_retention()) volume.set_retention(edit.retention());
  if (edit.has_iops_limit()) volume.set_iops_limit(edit.iops_limit());
  if (edit.has_bytes_per_second_limit()) {
    volume.set_bytes_per_second_limit(edit.bytes_per_second_limit());
  }
  if (edit.has_group()) volume.set_group(edit.group());
  if (edit.parent_filled() && volume.has_parent()) volume.mutable_parent()->set_filled(true);
  if (edit.has_fill_paused() && volume.has_parent()) {
    volume.mutable_parent()->set_fill(true);
    volume.mutable_parent()->set_paused(edit.fill_paused());
  }
  if (edit.has_fill_bytes_per_second() && volume.has_parent()) {
    volume.mutable_parent()->set_fill_bytes_per_second(edit.fill_bytes_per_second());
  }
  for (const v1::LaneHomes& lane : edit.lanes()) {
    for (const std::uint32_t store : lane.stores()) {
      if (records.stores.contains(store)) continue;
      return Error(ErrorCode::kNotFound, fmt::format("store {} does not exist", store));
    }
  }
  if (!edit.lanes().empty()) *volume.mutable_lanes() = edit.lanes();
  // A flag or a number must stay settable, as when a fill ends.
  if (volume.ByteSizeLong() > bytes_before + kNumbersBytes) ARK_TRY(CheckRoom(records));
  return CheckRecord(volume);
}

Status MarkFreed(std::uint64_t id, const Records& records, Change& change) {
  const auto found = records.volumes.find(id);
  if (found == records.volumes.end() || found->second.removed_ns() == 0) {
    return Error(ErrorCode::kInvalid, "only a volume that was removed can have been freed");
  }
  v1::VolumeRecord volume = found->second;
  volume.set_freed(true);
  change.Put(volume);
  return {};
}

Result<v1::VolumeList> Update(const v1::UpdateVolumesRequest& request, const Leader& leader,
                              Change& change) {
  const Records& records = leader.records();
  if (std::cmp_greater(request.changes_size(), kRecordsPerChangeMax)) {
    return Error(ErrorCode::kInvalid,
                 fmt::format("at most {} volumes can be changed at once", kRecordsPerChangeMax));
  }
  v1::VolumeList changed;
  std::set<std::uint64_t> ids;
  for (const v1::VolumeChange& edit : request.changes()) {
    if (edit.freed()) {
      ARK_TRY(MarkFreed(edit.id(), records, change));
      continue;
    }
    ARK_ASSIGN(v1::VolumeRecord volume, records.FindVolume(edit.id(), edit.name()));
    if (!ids.insert(volume.id()).second) {
      return Error(ErrorCode::kInvalid, fmt::format("volume '{}' is named twice", volume.name()));
    }
    ARK_TRY(ApplyTo(volume, edit, records));
    change.Put(volume);
    *changed.add_volumes() = std::move(volume);
  }
  std::set<std::string> names;
  for (const v1::VolumeRecord& volume : changed.volumes()) {
    const auto owner = records.volume_ids.find(volume.name());
    if (!names.insert(volume.name()).second ||
        (owner != records.volume_ids.end() && !ids.contains(owner->second))) {
      return NameTaken(volume.name());
    }
  }
  return changed;
}

Result<v1::VolumeRecord> Release(const v1::ReleaseWriterRequest& request, const Leader& leader,
                                 Change& change) {
  ARK_ASSIGN(v1::VolumeRecord volume, leader.records().FindVolume(request.id(), ""));
  if (volume.has_holder() && volume.writer_epoch() == request.writer_epoch()) {
    volume.clear_holder();
    volume.set_released_ns(leader.WallNs());
    change.Put(volume);
  }
  return volume;
}

// Runs `edit` on the volume once its writer is known to be gone, unless that is `asking` itself.
template <typename Request>
Task<Result<v1::VolumeRecord>> WithoutWriter(
    std::shared_ptr<Leader> leader, const Request& request, v1::WriterHolder asking,
    std::function<Status(const Leader&, v1::VolumeRecord&, Change&)> edit) {
  v1::VolumeRecord checked;
  if (leader->records().FindReply(request.request_id()) == nullptr) {
    ARK_CO_ASSIGN(checked, leader->records().FindVolume(request.id(), request.name()));
    if (checked.holder().SerializeAsString() != asking.SerializeAsString()) {
      const Status gone = co_await leader->CheckWriterGone(checked);
      // An earlier copy of this request may have succeeded meanwhile.
      if (!gone && leader->records().FindReply(request.request_id()) == nullptr) {
        co_return gone.error();
      }
    }
  }
  const Leader::Edit<v1::VolumeRecord> guarded =
      [request, checked, edit](const Leader& now, Change& change) -> Result<v1::VolumeRecord> {
    ARK_ASSIGN(v1::VolumeRecord volume, now.records().FindVolume(request.id(), request.name()));
    if (volume.has_holder() &&
        (volume.id() != checked.id() || volume.writer_epoch() != checked.writer_epoch())) {
      return Error(ErrorCode::kBehind,
                   fmt::format("volume '{}' has just got a new writer", volume.name()));
    }
    ARK_TRY(edit(now, volume, change));
    change.Put(volume);
    return volume;
  };
  co_return co_await leader->Mutate(request.request_id(), guarded);
}

Status Acquire(const v1::AcquireWriterRequest& request, const Leader& leader,
               v1::VolumeRecord& volume, Change& /*change*/) {
  if (request.has_if_epoch() && request.if_epoch() != volume.writer_epoch()) {
    return Error(ErrorCode::kStale,
                 fmt::format("volume '{}' has had another writer since", volume.name()));
  }
  if (request.resume() && (request.tenure() == 0 || request.tenure() != volume.tenure())) {
    return Error(ErrorCode::kFenced,
                 fmt::format("volume '{}' has had another writer since", volume.name()));
  }
  if (!request.fence_only()) volume.set_tenure(request.tenure());
  volume.set_writer_epoch(volume.writer_epoch() + 1);
  volume.set_last_agent(request.holder().agent());
  volume.set_acquired_ns(leader.WallNs());
  volume.set_released_ns(request.fence_only() ? volume.acquired_ns() : 0);
  volume.clear_holder();
  if (!request.fence_only()) *volume.mutable_holder() = request.holder();
  return {};
}

Status Remove(const v1::RemoveVolumeRequest& request, const Leader& leader, std::int64_t now_ns,
              v1::VolumeRecord& volume, Change& change) {
  MarkRemoved(volume, now_ns);
  return request.has_successor() ? Succeed(volume, request.successor(), leader, change) : Status();
}

// `dead` has the id and epoch of each of the others whose writer is known to be gone.
Status RemoveAll(const v1::RemoveVolumeRequest& request,
                 const std::set<std::pair<std::uint64_t, std::uint64_t>>& dead,
                 const Leader& leader, v1::VolumeRecord& volume, Change& change) {
  // One instant for all, or a point of a reverted group could mix old disks with new ones.
  const std::int64_t now_ns = leader.WallNs();
  std::set<std::uint64_t> ids{volume.id()};
  for (const v1::RemoveVolumeRequest& one : request.others()) {
    ARK_ASSIGN(v1::VolumeRecord other, leader.records().FindVolume(one.id(), one.name()));
    if (!ids.insert(other.id()).second) {
      return Error(ErrorCode::kInvalid, fmt::format("volume '{}' is named twice", other.name()));
    }
    if (other.has_holder() && !dead.contains({other.id(), other.writer_epoch()})) {
      return Error(ErrorCode::kBehind,
                   fmt::format("volume '{}' has just got a new writer", other.name()));
    }
    ARK_TRY(Remove(one, leader, now_ns, other, change));
    change.Put(other);
  }
  return Remove(request, leader, now_ns, volume, change);
}

void AddStores(const Leader& leader, google::protobuf::RepeatedPtrField<v1::StoreRecord>& out) {
  for (const auto& [id, store] : leader.records().stores) {
    if (store.removed()) continue;
    v1::StoreRecord& added = *out.Add() = store;
    added.set_up(leader.stores().at(id).up);
  }
}

v1::VolumeAndMap WithMap(const Leader& leader, const v1::VolumeRecord& volume) {
  v1::VolumeAndMap out;
  *out.mutable_volume() = volume;
  out.set_map(leader.records().encoded_map);
  out.set_revision(leader.records().head.revision());
  AddStores(leader, *out.mutable_stores());
  return out;
}

}  // namespace

Task<Result<v1::VolumeRecord>> Manager::CreateVolume(v1::CreateVolumeRequest request) {
  return Mutate(AsLeader(), std::move(request), Create);
}

Task<Result<v1::VolumeRecord>> Manager::ResizeVolume(v1::ResizeVolumeRequest request) {
  return Mutate(AsLeader(), std::move(request), Resize);
}

Task<Result<v1::VolumeList>> Manager::UpdateVolumes(v1::UpdateVolumesRequest request) {
  return Mutate(AsLeader(), std::move(request), Update);
}

Task<Result<v1::VolumeRecord>> Manager::ReleaseWriter(v1::ReleaseWriterRequest request) {
  return Mutate(AsLeader(), std::move(request), Release);
}

Task<Result<v1::VolumeRecord>> Manager::RemoveVolume(v1::RemoveVolumeRequest request) {
  ARK_CO_ASSIGN(const auto leader, AsLeader());
  if (std::cmp_greater(2 * (request.others_size() + 1), kRecordsPerChangeMax)) {
    co_return Error(ErrorCode::kInvalid, "too many volumes for one step");
  }
  std::set<std::pair<std::uint64_t, std::uint64_t>> dead;
  for (const v1::RemoveVolumeRequest& one : request.others()) {
    if (leader->records().FindReply(request.request_id()) != nullptr) break;
    ARK_CO_ASSIGN(const v1::VolumeRecord other, leader->records().FindVolume(one.id(), one.name()));
    ARK_CO_TRY(co_await leader->CheckWriterGone(other));
    dead.emplace(other.id(), other.writer_epoch());
  }
  const auto removing =
      WithoutWriter(leader, request, v1::WriterHolder(), std::bind_front(RemoveAll, request, dead));
  co_return co_await removing;
}

Task<Result<v1::VolumeAndMap>> Manager::AcquireWriter(v1::AcquireWriterRequest request) {
  ARK_CO_ASSIGN(const auto leader, AsLeader());
  ARK_CO_TRY(CheckHolder(request.holder()));
  const auto acquiring =
      WithoutWriter(leader, request, request.holder(), std::bind_front(Acquire, request));
  ARK_CO_ASSIGN(const v1::VolumeRecord volume, co_await acquiring);
  // The map may be newer than the epoch, which is as safe: every later primary knows the epoch.
  co_return WithMap(*leader, volume);
}

Result<v1::VolumeAndMap> Manager::GetVolume(const v1::GetVolumeRequest& request) const {
  ARK_ASSIGN(const auto leader, AsLeader());
  const auto live = leader->records().FindVolume(request.id(), request.name());
  if (live) return WithMap(*leader, *live);
  if (!request.include_removed()) return live.error();
  const v1::VolumeRecord* last = nullptr;
  for (const auto& [id, volume] : leader->records().volumes) {
    if (request.id() != 0 ? id != request.id() : volume.name() != request.name()) continue;
    if (last == nullptr || volume.revision() > last->revision()) last = &volume;
  }
  if (last == nullptr) return live.error();
  return WithMap(*leader, *last);
}

Result<v1::VolumeList> Manager::ListVolumes(const v1::ListVolumesRequest& request) const {
  ARK_ASSIGN(const auto leader, AsLeader());
  std::map<std::pair<std::string_view, std::uint64_t>, const v1::VolumeRecord*> sorted;
  for (const auto& [id, volume] : leader->records().volumes) {
    if ((volume.removed_ns() == 0 || request.include_removed()) &&
        (volume.staged_for().empty() || request.include_staged()) &&
        (request.name().empty() || request.name() == volume.name())) {
      sorted[{volume.name(), SerialOf(VolumeId(id))}] = &volume;
    }
  }
  v1::VolumeList list;
  for (const auto& [order, volume] : sorted) *list.add_volumes() = *volume;
  return list;
}

Result<v1::Catalog> Manager::GetCatalog(const v1::Nothing& /*request*/) const {
  ARK_ASSIGN(const auto leader, AsLeader());
  const Records& records = leader->records();
  v1::Catalog catalog;
  catalog.set_revision(records.head.revision());
  catalog.set_cluster(records.head.cluster());
  catalog.set_map(records.encoded_map);
  AddStores(*leader, *catalog.mutable_stores());
  for (const auto& [id, volume] : records.volumes) *catalog.add_volumes() = volume;
  for (const auto& [name, agent] : leader->agents()) {
    if (!agent.presumed_alive) continue;
    catalog.add_live_agents(name);
    catalog.add_agent_addresses(agent.heartbeat ? agent.heartbeat->address() : "");
  }
  return catalog;
}

}  // namespace ark
