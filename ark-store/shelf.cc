#include "ark-store/shelf.h"

#include <fmt/core.h>

#include <algorithm>
#include <charconv>

#include "base/text/quantities.h"

namespace ark {
namespace {

constexpr std::uint64_t kSegmentBytesMin = 256 * kKiB;
constexpr std::uint64_t kSegmentBytesMax = 256 * kMiB;
constexpr std::uint64_t kReserveBytesMax = kGiB;

std::uint64_t Less(std::uint64_t a, std::uint64_t b) { return a - std::min(a, b); }
std::uint64_t ReserveOf(std::uint64_t capacity) { return std::min(capacity / 8, kReserveBytesMax); }

std::string PrefixOf(const HistoryKey& key) {
  return fmt::format("{:016x}-{:016x}-{}", key.cluster.value, key.volume.value, key.lane);
}

// Takes a number and the character after it.
template <typename T>
T TakeNumber(std::string_view& text, int base) {
  T number = 0;
  const char* end = std::from_chars(text.begin(), text.end(), number, base).ptr;
  text = std::string_view(std::min(end + 1, text.end()), text.end());
  return number;
}

}  // namespace

Shelf::Shelf(StoreOptions options) : options_(std::move(options)) {
  if (options_.segment_bytes > 0) return;
  std::uint64_t capacity = folder().Space().value_or(FolderSpace{}).total_bytes;
  if (options_.quota_bytes > 0) capacity = std::min(capacity, options_.quota_bytes);
  options_.segment_bytes = std::clamp(capacity / 32, kSegmentBytesMin, kSegmentBytesMax);
}

std::uint64_t Shelf::Room() const {
  const FolderSpace space = folder().Space().value_or(FolderSpace{});
  const std::uint64_t room = Less(space.free_bytes, ReserveOf(space.total_bytes));
  const std::uint64_t quota = options_.quota_bytes;
  return quota == 0 ? room : std::min(room, Less(quota - ReserveOf(quota), used_bytes_));
}

bool Shelf::LayersFit() const {
  if (!has_layer_folder()) return false;
  const FolderSpace space = folder(true).Space().value_or(FolderSpace{});
  return space.free_bytes > std::max(ReserveOf(space.total_bytes), 2 * segment_bytes());
}

Status Shelf::Admit(std::uint64_t bytes) {
  if (bytes <= Room()) return {};
  refused_bytes_ = bytes;
  return Error(ErrorCode::kNoSpace,
               fmt::format("the store in {} is full, with {} of history and no room for {} more; "
                           "give it more space, or keep less with 'ark policy set'",
                           folder().PathOf(""), FormatSize(used_bytes_), FormatSize(bytes)));
}

void Shelf::Retain(const std::string& origin, std::uint64_t bytes) {
  const std::scoped_lock lock(users_mutex_);
  if (users_[origin]++ == 0) used_bytes_ += bytes;
}

void Shelf::Release(const std::string& origin, std::uint64_t bytes) {
  const std::scoped_lock lock(users_mutex_);
  if (--users_[origin] > 0) return;
  users_.erase(origin);
  used_bytes_ -= bytes;
}

std::string ManifestName(const HistoryKey& key) { return PrefixOf(key) + ".manifest"; }

std::string TableName(const HistoryKey& key, std::uint64_t number) {
  return fmt::format("{}.{:08}.table", PrefixOf(key), number);
}

std::optional<StoreFileName> ParseStoreFileName(const std::string& name) {
  std::string_view rest = name;
  StoreFileName file;
  file.key.cluster = ClusterId(TakeNumber<std::uint64_t>(rest, 16));
  file.key.volume = VolumeId(TakeNumber<std::uint64_t>(rest, 16));
  file.key.lane = TakeNumber<std::uint32_t>(rest, 10);
  file.table = TakeNumber<std::uint64_t>(rest, 10);
  const std::string manifest = ManifestName(file.key);
  if (name == manifest + "-a" || name == manifest + "-b") return file;
  if (file.table > 0 && name == TableName(file.key, file.table)) return file;
  return std::nullopt;
}

}  // namespace ark
