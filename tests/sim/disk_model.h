#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "base/buffer.h"
#include "base/units.h"

namespace ark {

// What a volume may read as, sector by sector, given the changes that were begun, acknowledged and
// seen. A read must show a change that was the newest acknowledged or seen one at some moment of
// the read, or one still open then.
class DiskModel {
 public:
  // Both count on one logical clock.
  using ChangeId = std::uint32_t;
  using ReadStart = std::uint32_t;

  explicit DiskModel(std::uint64_t size) : sectors_(size / kSectorBytes) {}

  // In the order in which the changes must take effect.
  ChangeId Begin(ByteRange range, bool zeros);
  // The data of a change, unique to it and to each sector. An id from Begin() is not required.
  static Buffer DataOf(ChangeId id, ByteRange range);
  void Acknowledge(ChangeId id);
  // The change may have taken effect or not, but must not from now on.
  void Close(ChangeId id);
  void CloseAll();

  ReadStart BeginRead() { return ++now_; }
  // Empty `data` is zeros. Returns what is wrong, if anything.
  std::optional<std::string> CheckRead(ReadStart start, ByteRange range, Bytes data);

 private:
  static constexpr std::uint32_t kNever = ~std::uint32_t{0};
  struct Change {
    ByteRange range;
    std::uint32_t closed = kNever;
  };
  struct Content {
    ChangeId change = 0;
    bool zeros = true;
    std::uint32_t ruled_out = kNever;  // Reads that start later must not show it.
  };

  void RuleOutBefore(std::vector<Content>& history, ChangeId change) const;

  std::uint32_t now_ = 0;
  std::map<ChangeId, Change> changes_;
  std::vector<std::vector<Content>> sectors_;  // Empty while untouched.
};

}  // namespace ark
