#pragma once

// What the manager keeps in etcd, as described in docs/formats/etcd.md.

#include <map>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "proto/cluster_map.h"
#include "proto/control/admin.pb.h"
#include "proto/control/key_value_store.h"
#include "proto/control/manager.pb.h"

namespace ark {

inline constexpr const char* kLeaderKey = "/ark/leader";
inline constexpr const char* kRecordPrefix = "/ark/records/";
inline constexpr const char* kHeadKey = "/ark/records/head";
// A change to more records than this is split or refused, to stay within etcd's limit.
inline constexpr std::size_t kRecordsPerChangeMax = 64;

std::string EncodeValue(const google::protobuf::MessageLite& message);
Status DecodeValue(std::string_view key, std::string_view value,
                   google::protobuf::MessageLite& message);

// A copy of everything in etcd. The leader is the only writer, so its copy is always current.
class Records {
 public:
  static Result<Records> Load(const std::vector<KeyValueStore::Entry>& entries);
  // Takes in one committed write.
  Status Apply(std::string_view key, std::string_view value);

  // By id if that is not zero. Removed volumes are not found.
  Result<v1::VolumeRecord> FindVolume(std::uint64_t id, const std::string& name) const;
  const v1::PoolRecord* FindPool(const std::string& name) const;
  // By id, name or HOST:PATH.
  Result<v1::DeviceRecord> FindDevice(const std::string& text) const;
  bool InMaintenance(const std::string& host) const;
  // Whether this agent's name is recorded with its origin.
  bool Knows(const v1::AgentHeartbeat& heartbeat) const;
  // The answer that was given to this request, if it has been carried out lately.
  const std::string* FindReply(std::uint64_t request_id) const;
  // Of all keys and values.
  std::size_t stored_bytes() const { return stored_bytes_; }

  v1::HeadRecord head;
  KeyValueStore::Revision head_modified = 0;
  std::shared_ptr<const ClusterMap> map = std::make_shared<ClusterMap>();
  std::string encoded_map;
  std::map<std::uint32_t, v1::DeviceRecord> devices;
  std::map<std::uint32_t, v1::PoolRecord> pools;
  std::map<std::uint32_t, v1::StoreRecord> stores;
  std::map<std::uint64_t, v1::VolumeRecord> volumes;
  // Only the origin and the address with which each name was last claimed.
  std::map<std::string, v1::AgentHeartbeat> agents;
  std::set<ServerId> removed_servers;
  // Of the volumes that are not removed.
  std::map<std::string, std::uint64_t> volume_ids;
  std::set<std::uint64_t> staged_volumes;

 private:
  void Index(v1::VolumeRecord volume);

  std::map<std::string, std::uint64_t, std::less<>> request_in_slot_;
  std::map<std::uint64_t, std::string> replies_;
  std::map<std::string, std::size_t> bytes_by_key_;
  std::size_t stored_bytes_ = 0;
};

// The writes of one transaction.
class Change {
 public:
  explicit Change(const Records& base);

  v1::HeadRecord& head() { return head_; }
  // Raises its version.
  void Put(ClusterMap map);
  void Put(const v1::DeviceRecord& device);
  void Put(const v1::PoolRecord& pool);
  void Put(const v1::StoreRecord& store);
  // Sets its revision.
  void Put(v1::VolumeRecord& volume);
  void PutAgent(const v1::AgentHeartbeat& heartbeat);
  void PutReply(std::uint64_t request_id, std::string response);
  void SetMaintenance(const std::string& host, bool active);
  void ErasePool(std::uint32_t id);
  void EraseVolume(std::uint64_t id);
  void EraseAgent(const std::string& name);

  bool empty() const;
  bool full() const { return writes_.size() >= kRecordsPerChangeMax; }
  // The head comes first.
  std::vector<KeyValueStore::Write> Finish(KeyValueStore::Revision term);

 private:
  const Records& base_;
  v1::HeadRecord head_;
  std::map<std::string, std::string> writes_;
};

// For messages: its name, or else HOST:PATH.
std::string DeviceLabel(const v1::DeviceRecord& device);

}  // namespace ark
