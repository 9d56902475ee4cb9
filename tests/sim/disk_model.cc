#include "tests/sim/disk_model.h"

#include <fmt/core.h>

#include <algorithm>

namespace ark {
namespace {

std::uint64_t WordOf(DiskModel::ChangeId id, std::uint64_t sector) { return sector << 32 | id; }

}  // namespace

DiskModel::ChangeId DiskModel::Begin(ByteRange range, bool zeros) {
  const ChangeId id = ++now_;
  changes_[id] = {range};
  for (std::uint64_t at = range.offset; at < range.end(); at += kSectorBytes) {
    std::vector<Content>& history = sectors_[at / kSectorBytes];
    if (history.empty() && zeros) continue;
    if (history.empty()) history.emplace_back();
    history.push_back({id, zeros});
  }
  return id;
}

Buffer DiskModel::DataOf(ChangeId id, ByteRange range) {
  Buffer data = Buffer::Allocate(range.length);
  constexpr std::size_t kWords = kSectorBytes / sizeof(std::uint64_t);
  for (std::uint64_t i = 0; i < range.length / kSectorBytes; ++i) {
    std::ranges::fill(data.As<std::uint64_t>().subspan(i * kWords, kWords),
                      WordOf(id, range.offset / kSectorBytes + i));
  }
  return data;
}

void DiskModel::RuleOutBefore(std::vector<Content>& history, ChangeId change) const {
  const auto newer = std::ranges::lower_bound(history, change, {}, &Content::change);
  if (newer == history.end() || newer->change != change) return;
  for (auto older = history.begin(); older != newer; ++older) {
    older->ruled_out = std::min(older->ruled_out, now_);
  }
}

void DiskModel::Acknowledge(ChangeId id) {
  Close(id);
  const ByteRange range = changes_.at(id).range;
  for (std::uint64_t at = range.offset; at < range.end(); at += kSectorBytes) {
    RuleOutBefore(sectors_[at / kSectorBytes], id);
  }
}

void DiskModel::Close(ChangeId id) {
  std::uint32_t& closed = changes_.at(id).closed;
  closed = std::min(closed, ++now_);
}

void DiskModel::CloseAll() {
  for (const auto& [id, change] : changes_) Close(id);
}

std::optional<std::string> DiskModel::CheckRead(ReadStart start, ByteRange range, Bytes data) {
  ++now_;
  for (std::uint64_t done = 0; done < range.length; done += kSectorBytes) {
    const std::uint64_t sector = (range.offset + done) / kSectorBytes;
    std::uint64_t word = 0;
    if (!data.empty()) {
      const Bytes bytes = data.subspan(done, kSectorBytes);
      word = LoadAs<std::uint64_t>(bytes);
      if (std::memcmp(bytes.data(), bytes.data() + sizeof word, kSectorBytes - sizeof word) != 0) {
        return fmt::format("sector {} reads as garbage", sector);
      }
    }
    std::vector<Content>& history = sectors_[sector];
    if (history.empty() && word == 0) continue;
    const auto shows = [&](const Content& content) {
      return word == (content.zeros ? 0 : WordOf(content.change, sector));
    };
    const auto seen = std::ranges::find_if(history, [&](const Content& content) {
      return content.ruled_out >= start && shows(content);
    });
    if (seen == history.end()) {
      return fmt::format("sector {} reads as change {} of sector {}, which is stale or was undone",
                         sector, word & kNever, word >> 32);
    }
    RuleOutBefore(history, seen->change);
    for (auto later = seen + 1; later != history.end(); ++later) {
      if (later->ruled_out == kNever && !shows(*later) &&
          changes_.at(later->change).closed < start) {
        later->ruled_out = now_;
      }
    }
  }
  return std::nullopt;
}

}  // namespace ark
