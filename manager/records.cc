#include "manager/records.h"

#include <fmt/core.h>

#include <algorithm>
#include <charconv>

#include "base/codec.h"
#include "base/text/quantities.h"

namespace ark {
namespace {

constexpr std::uint32_t kMagic = 0x454b5241;  // "ARKE"
constexpr std::uint32_t kVersion = 1;
// A reply outlives this many commits: seconds, at the fastest that etcd goes.
constexpr std::uint64_t kReplySlots = 4096;

template <typename Name>
std::string Key(std::string_view kind, const Name& name) {
  return fmt::format("{}{}/{}", kRecordPrefix, kind, name);
}

template <typename Record>
Status Store(std::string_view key, std::string_view value, std::map<std::uint32_t, Record>& table) {
  Record record;
  ARK_TRY(DecodeValue(key, value, record));
  table[record.id()] = record;
  return {};
}

}  // namespace

std::string EncodeValue(const google::protobuf::MessageLite& message) {
  Encoder out;
  out.Put(kMagic, kVersion);
  return out.Take() + message.SerializeAsString();
}

Status DecodeValue(std::string_view key, std::string_view value,
                   google::protobuf::MessageLite& message) {
  Decoder in(AsBytes(value));
  const auto magic = in.Get<std::uint32_t>();
  const auto version = in.Get<std::uint32_t>();
  if (magic == kMagic && version != kVersion) {
    return Error(ErrorCode::kUnsupported,
                 fmt::format("etcd key {} has format {}; this program reads format {}", Quote(key),
                             version, kVersion));
  }
  const std::string_view body = AsText(in.GetBytes(in.remaining()));
  if (magic != kMagic || !message.ParseFromArray(body.data(), static_cast<int>(body.size()))) {
    return Error(ErrorCode::kCorrupt,
                 fmt::format("etcd key {} is damaged, or is not Ark's", Quote(key)));
  }
  return {};
}

Result<Records> Records::Load(const std::vector<KeyValueStore::Entry>& entries) {
  Records records;
  for (const KeyValueStore::Entry& entry : entries) {
    ARK_TRY(records.Apply(entry.key, entry.value));
    if (entry.key == kHeadKey) records.head_modified = entry.modified;
  }
  // Starting afresh would make every chunk server drop its data.
  if (!entries.empty() && (records.head_modified == 0 || records.encoded_map.empty())) {
    return Error(ErrorCode::kCorrupt, "etcd has lost some of Ark's keys; restore it from a backup");
  }
  return records;
}

Status Records::Apply(std::string_view key, std::string_view value) {
  const std::string_view path = key.substr(std::string_view(kRecordPrefix).size());
  const std::string_view kind = path.substr(0, path.find('/'));
  const std::string_view name = path.substr(std::min(path.size(), kind.size() + 1));
  const std::size_t bytes = value.empty() ? 0 : key.size() + value.size();
  stored_bytes_ += bytes - std::exchange(bytes_by_key_[std::string(key)], bytes);
  if (bytes == 0) bytes_by_key_.erase(std::string(key));
  if (kind == "head") return DecodeValue(key, value, head);
  if (kind == "stores") return Store(key, value, stores);
  if (kind == "pools") {
    if (!value.empty()) return Store(key, value, pools);
    std::erase_if(pools, [&](const auto& pool) { return std::to_string(pool.first) == name; });
  } else if (kind == "devices") {
    v1::DeviceRecord device;
    ARK_TRY(DecodeValue(key, value, device));
    for (const v1::ServerRecord& server : device.servers()) {
      if (device.removed()) removed_servers.emplace(server.id());
    }
    devices[device.id()] = device;
  } else if (kind == "map") {
    ARK_ASSIGN(ClusterMap decoded, DecodeMap(value));
    map = std::make_shared<const ClusterMap>(std::move(decoded));
    encoded_map = value;
  } else if (kind == "volumes" && value.empty()) {
    std::uint64_t id = 0;
    std::from_chars(name.begin(), name.end(), id);
    volumes.erase(id);
  } else if (kind == "volumes") {
    v1::VolumeRecord volume;
    ARK_TRY(DecodeValue(key, value, volume));
    Index(std::move(volume));
  } else if (kind == "agents") {
    agents.erase(std::string(name));
    if (!value.empty()) return DecodeValue(key, value, agents[std::string(name)]);
  } else if (kind == "replies") {
    v1::ReplyRecord reply;
    ARK_TRY(DecodeValue(key, value, reply));
    replies_.erase(std::exchange(request_in_slot_[std::string(name)], reply.request_id()));
    replies_[reply.request_id()] = reply.response();
  } else {
    return Error(ErrorCode::kUnsupported,
                 fmt::format("etcd key {} is from a newer version of Ark", Quote(key)));
  }
  return {};
}

void Records::Index(v1::VolumeRecord volume) {
  v1::VolumeRecord& kept = volumes[volume.id()];
  // In a swap, the other volume may already have taken the old name.
  if (const auto old = volume_ids.find(kept.name());
      old != volume_ids.end() && old->second == volume.id()) {
    volume_ids.erase(old);
  }
  kept = std::move(volume);
  staged_volumes.erase(kept.id());
  if (kept.removed_ns() != 0) return;
  volume_ids[kept.name()] = kept.id();
  if (!kept.staged_for().empty()) staged_volumes.insert(kept.id());
}

Result<v1::VolumeRecord> Records::FindVolume(std::uint64_t id, const std::string& name) const {
  if (id == 0) {
    if (const auto found = volume_ids.find(name); found != volume_ids.end()) {
      return volumes.at(found->second);
    }
    return Error(ErrorCode::kNotFound,
                 fmt::format("volume {} does not exist; see `ark ls`", Quote(name)));
  }
  const auto found = volumes.find(id);
  if (found == volumes.end()) {
    return Error(ErrorCode::kNotFound, fmt::format("no volume has the id {:#x}", id));
  }
  if (found->second.removed_ns() != 0) {
    return Error(ErrorCode::kNotFound,
                 fmt::format("volume '{}' has been removed", found->second.name()));
  }
  return found->second;
}

const v1::PoolRecord* Records::FindPool(const std::string& name) const {
  for (const auto& [id, pool] : pools) {
    if (pool.name() == name) return &pool;
  }
  return nullptr;
}

Result<v1::DeviceRecord> Records::FindDevice(const std::string& text) const {
  const v1::DeviceRecord* match = nullptr;
  for (const auto& [id, device] : devices) {
    if (device.removed()) continue;
    if (text == std::to_string(id)) return device;
    if (device.overwritten() ||
        (text != DeviceLabel(device) && text != device.host() + ":" + device.path())) {
      continue;
    }
    if (match != nullptr) {
      return Error(ErrorCode::kInvalid,
                   fmt::format("several devices are called {}; give the id that `ark device ls` "
                               "shows",
                               Quote(text)));
    }
    match = &device;
  }
  if (match != nullptr) return *match;
  return Error(ErrorCode::kNotFound,
               fmt::format("device {} does not exist; see `ark device ls`", Quote(text)));
}

bool Records::InMaintenance(const std::string& host) const {
  return std::ranges::count(head.maintenance(), host) > 0;
}

bool Records::Knows(const v1::AgentHeartbeat& heartbeat) const {
  const auto found = agents.find(heartbeat.agent());
  return found != agents.end() && found->second.origin() == heartbeat.origin();
}

const std::string* Records::FindReply(std::uint64_t request_id) const {
  const auto found = replies_.find(request_id);
  return found == replies_.end() ? nullptr : &found->second;
}

Change::Change(const Records& base) : base_(base), head_(base.head) {}

void Change::Put(ClusterMap map) {
  map.version = base_.map->version + 1;
  writes_[fmt::format("{}map", kRecordPrefix)] = EncodeMap(map);
}

void Change::Put(const v1::DeviceRecord& device) {
  writes_[Key("devices", device.id())] = EncodeValue(device);
}

void Change::Put(const v1::PoolRecord& pool) {
  writes_[Key("pools", pool.id())] = EncodeValue(pool);
}

void Change::Put(const v1::StoreRecord& store) {
  writes_[Key("stores", store.id())] = EncodeValue(store);
}

void Change::Put(v1::VolumeRecord& volume) {
  volume.set_revision(base_.head.revision() + 1);
  writes_[Key("volumes", volume.id())] = EncodeValue(volume);
}

void Change::PutAgent(const v1::AgentHeartbeat& heartbeat) {
  v1::AgentHeartbeat claim;
  claim.set_origin(heartbeat.origin());
  claim.set_address(heartbeat.address());
  writes_[Key("agents", heartbeat.agent())] = EncodeValue(claim);
}

void Change::PutReply(std::uint64_t request_id, std::string response) {
  v1::ReplyRecord reply;
  reply.set_request_id(request_id);
  reply.set_response(std::move(response));
  writes_[Key("replies", base_.head.revision() % kReplySlots)] = EncodeValue(reply);
}

void Change::SetMaintenance(const std::string& host, bool active) {
  auto& hosts = *head_.mutable_maintenance();
  const auto found = std::ranges::find(hosts, host);
  if (active && found == hosts.end()) head_.add_maintenance(host);
  if (!active && found != hosts.end()) hosts.erase(found);
}

void Change::ErasePool(std::uint32_t id) { writes_[Key("pools", id)].clear(); }
void Change::EraseVolume(std::uint64_t id) { writes_[Key("volumes", id)].clear(); }
void Change::EraseAgent(const std::string& name) { writes_[Key("agents", name)].clear(); }

bool Change::empty() const {
  return writes_.empty() && head_.SerializeAsString() == base_.head.SerializeAsString();
}

std::vector<KeyValueStore::Write> Change::Finish(KeyValueStore::Revision term) {
  head_.set_revision(base_.head.revision() + 1);
  head_.set_term(term);
  std::vector<KeyValueStore::Write> writes{{kHeadKey, EncodeValue(head_)}};
  for (auto& [key, value] : writes_) writes.push_back({key, std::move(value)});
  return writes;
}

std::string DeviceLabel(const v1::DeviceRecord& device) {
  return device.name().empty() ? device.host() + ":" + device.path() : device.name();
}

}  // namespace ark
