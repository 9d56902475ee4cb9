#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "ark-store/files.h"
#include "base/clock.h"
#include "proto/history/point.h"

namespace ark {

struct StoreOptions {
  std::shared_ptr<Folder> folder{};
  std::shared_ptr<Folder> layer_folder{};  // Optional: for merged layers.
  const Clock* clock = &SystemClock();
  bool read_only = false;
  std::uint64_t quota_bytes = 0;    // Zero leaves it to the filesystem.
  std::uint64_t segment_bytes = 0;  // Zero suits it to the capacity.
};

// Where all of a store's histories lie, and how much room is left there. Safe on any thread.
//
// New history stops short of the capacity. The rest is a reserve for merging, which has to write a
// little before it can free more.
class Shelf {
 public:
  explicit Shelf(StoreOptions options);

  Folder& folder(bool for_layers = false) const {
    return for_layers && has_layer_folder() ? *options_.layer_folder : *options_.folder;
  }
  bool has_layer_folder() const { return options_.layer_folder != nullptr; }
  const Clock& clock() const { return *options_.clock; }
  bool read_only() const { return options_.read_only; }
  std::uint64_t segment_bytes() const { return options_.segment_bytes; }

  std::uint64_t used_bytes() const { return used_bytes_; }
  // What is used, and what new history may still take.
  std::uint64_t capacity_bytes() const { return used_bytes_ + Room(); }
  // kNoSpace if new history of this size does not fit.
  Status Admit(std::uint64_t bytes);
  // Whether the last thing refused would still be refused.
  bool full() const { return Room() < refused_bytes_; }
  bool tight() const { return Room() < 8 * segment_bytes(); }
  // Whether a new layer goes to the layers' folder. Once that is full, the journal's reserve has to
  // do, or nothing could ever expire.
  bool LayersFit() const;
  // A history's files went from one total size to another.
  void Account(std::uint64_t before, std::uint64_t after) { used_bytes_ += after - before; }
  // A history took up a table's file or let it go. One that several share counts once.
  void Retain(const std::string& origin, std::uint64_t bytes);
  void Release(const std::string& origin, std::uint64_t bytes);

 private:
  std::uint64_t Room() const;

  StoreOptions options_;
  std::atomic<std::uint64_t> used_bytes_ = 0;
  std::atomic<std::uint64_t> refused_bytes_ = 1;
  std::mutex users_mutex_;
  std::map<std::string, std::size_t> users_;
};

// A history's files are CLUSTER-VOLUME-LANE.manifest-a, .manifest-b, and .NUMBER.table.
std::string ManifestName(const HistoryKey& key);
std::string TableName(const HistoryKey& key, std::uint64_t number);

struct StoreFileName {
  HistoryKey key{};
  std::uint64_t table = 0;  // Zero for a manifest.
};
// Nothing for any other file.
std::optional<StoreFileName> ParseStoreFileName(const std::string& name);

}  // namespace ark
