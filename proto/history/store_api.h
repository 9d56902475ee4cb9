#pragma once

// One store, near or far. ark-store/store.h implements it, and store_client.h reaches one by gRPC.

#include <cstdint>
#include <span>
#include <string>

#include "base/clock.h"
#include "base/result.h"
#include "proto/history/point.h"

namespace ark {

namespace v1::store {
class DiffReply;
class DiffRequest;
class FetchReply;
class FetchRequest;
class KeepRequest;
class QueryReply;
class QueryRequest;
class VerifyReply;
class VerifyRequest;
}  // namespace v1::store
namespace spb = v1::store;

// What the manager knew of a volume at one moment. Stores keep it, so that they stand alone.
struct VolumeFacts {
  ClusterId cluster{};
  VolumeId volume{};
  std::string name{};
  std::uint64_t size = 0;
  WallTime created{};
  WriterEpoch writer_epoch{};  // The newest that was given out, or zero.
  // A time no later than the reading of `writer_epoch`, or zero if that may be out of date. If the
  // history is sealed in that epoch, nothing changed until then: this is how a detached volume
  // stays restorable up to now.
  WallTime as_of{};
  std::uint64_t revision = 0;      // Of the record. The highest decides the name and policy.
  std::string policy{};            // As for `ark policy set --keep`. Empty is the default.
  std::uint64_t created_size = 0;  // Zero means `size`.
  std::uint32_t lanes = 1;         // Fixed for the volume's life.
  WallTime removed{};              // Zero while it exists.
  bool staged = false;             // Its name is made up: it is still being imported.
  bool restored = false;           // It was never empty, so its history's stamp zero is no point.
  // If restored: the pin of its point, and the epoch in which a history that shares it starts.
  std::string parent_pin{};
  WriterEpoch first_epoch{};
  std::string group{};
};

// Where a history stands.
struct StreamPosition {
  std::uint64_t serial = 0;  // Counts the batches stored; those of ticks alone are not.
  Stamp head{};              // Of the last record.
  Stamp complete{};          // The newest point: the head, unless in a gap.
  bool in_gap = false;
  bool sealed = false;  // The head's epoch has ended.
  std::uint64_t size = 0;
  WallTime time{};  // Of the newest point.
  std::string resume{};
  friend bool operator==(const StreamPosition&, const StreamPosition&) = default;
};

// Every call blocks, and is safe on any thread. store.proto describes them.
class StoreApi {
 public:
  virtual ~StoreApi() = default;

  virtual Result<StreamPosition> Open(const VolumeFacts& facts, std::uint32_t lane) = 0;
  // `serial` is the position's, or the result is kStale; but repeating the last append that was
  // stored succeeds and does nothing. kNoSpace from a full store. After any failure, Open() again.
  // Send at most 16 MiB in a call.
  virtual Result<StreamPosition> Append(const HistoryKey& key, std::uint64_t serial,
                                        std::span<const std::string> batches) = 0;

  virtual Result<spb::QueryReply> Query(const spb::QueryRequest& request) = 0;
  virtual Status Keep(const spb::KeepRequest& request) = 0;
  virtual Result<spb::VerifyReply> Verify(const spb::VerifyRequest& request) = 0;
  virtual Result<spb::DiffReply> Diff(const spb::DiffRequest& request) = 0;
  virtual Result<spb::FetchReply> Fetch(const spb::FetchRequest& request) = 0;
};

}  // namespace ark
