#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "ark-store/stream_state.h"
#include "ark-store/table.h"

namespace ark {

struct ParsedBatch {
  Batch batch;
  Bytes bytes;
};

// The journal segment that takes a history's appends. Its index is in memory until Close() writes
// it behind the batches, which makes the file a table. Not thread-safe.
class Segment {
 public:
  static Result<Segment> Create(Folder& folder, const std::string& name, std::uint64_t number);
  // Applies each whole batch to `state`, which is the one before the segment. A torn end is
  // dropped; if more than that is unreadable, the segment ends there and damage() says so. Changes
  // no file.
  static Result<Segment> Recover(Folder& folder, const std::string& name, std::uint64_t number,
                                 spb::StreamState& state);

  // Drops whatever the file holds past the last batch taken, and makes the rest durable.
  Status CutTail();
  // Makes the batches durable, and applies them to `state`, which must take them. After a failure
  // neither has changed, but a crash may still bring back a prefix of the batches.
  Status Append(std::span<const ParsedBatch> batches, spb::StreamState& state);
  // `head` is the history's. After a failure, or if the result is not committed, it can go on.
  Result<spb::TableInfo> Close(Stamp head);
  std::shared_ptr<const Table> Snapshot(Stamp head);

  bool has_file() const { return file_ != nullptr; }
  std::uint64_t bytes() const { return bytes_; }
  std::size_t index_items() const { return entries_.size() + marks_.size(); }
  const std::optional<Error>& damage() const { return damage_; }

 private:
  Segment(std::shared_ptr<File> file, std::string path, std::uint64_t number)
      : file_(std::move(file)), path_(std::move(path)), number_(number) {}
  Status RecoverBatch(std::uint64_t synced_bytes, std::uint64_t end, spb::StreamState& state);
  // Indexes and applies the batch that lies at the segment's end.
  void Take(const Batch& batch, Bytes bytes, spb::StreamState& state);
  void Index(const Batch& batch, std::uint64_t size);
  spb::TableInfo Describe(Stamp head) const;

  std::shared_ptr<File> file_;
  std::string path_;
  std::uint64_t number_;
  std::uint64_t bytes_ = sizeof(TableHeader);
  bool has_tail_ = false;  // The file may go on past `bytes_`.
  std::optional<Error> damage_;
  std::vector<Entry> entries_;
  std::vector<BatchMark> marks_;
  std::weak_ptr<const Table> snapshot_;
};

}  // namespace ark
