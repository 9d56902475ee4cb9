#include "tests/sim/fake_disk.h"

#include <algorithm>
#include <array>

#include "base/units.h"

namespace ark {
namespace {

constexpr Duration kHangPollInterval = 100ms;

Buffer CopyOfBlock(const Buffer& block) {
  return block.empty() ? Buffer::Zeroed(kBlockBytes) : Buffer::CopyOf(block.bytes());
}

void CheckAligned(std::uint64_t offset, const Buffer& memory, std::uint64_t disk_bytes) {
  ARK_CHECK(offset % kBlockBytes == 0 && memory.size() % kBlockBytes == 0);
  ARK_CHECK(reinterpret_cast<std::uintptr_t>(memory.data()) % kBlockBytes == 0);
  ARK_CHECK(offset + memory.size() <= disk_bytes);
}

}  // namespace

// A write that has been issued and has not finished.
class FakeMedium::Flight : public Linked {
 public:
  Flight(FakeMedium& medium, std::uint64_t offset, std::span<const Buffer> parts)
      : medium_(medium), offset_(offset), parts_(parts.begin(), parts.end()) {}
  Flight(const Flight&) = delete;
  Flight& operator=(const Flight&) = delete;
  ~Flight() {
    if (!is_linked()) return;
    ++medium_.counts_.abandoned_writes;
    LandSome();
  }

  void LandSome() { Land(std::array{0.0, 0.5, 1.0}[medium_.random_() % 3]); }
  void Land(double share) {
    unlink();
    std::uint64_t offset = offset_;
    for (const Buffer& part : parts_) {
      for (std::size_t at = 0; at < part.size(); at += kBlockBytes, offset += kBlockBytes) {
        if (medium_.Chance(share)) medium_.Land(offset, part.Slice(at, kBlockBytes));
      }
    }
  }

 private:
  FakeMedium& medium_;
  std::uint64_t offset_;
  std::vector<Buffer> parts_;
};

bool FakeMedium::Chance(double probability) {
  if (probability <= 0 || probability >= 1) return probability >= 1;
  return static_cast<double>(random_() >> 11) * 0x1p-53 < probability;
}

void FakeMedium::Land(std::uint64_t offset, Buffer contents) {
  blocks_[offset].current = contents;
  unsynced_.push_back({++serial_, offset, std::move(contents)});
}

void FakeMedium::Harden(std::uint64_t through_serial) {
  auto next = unsynced_.begin();
  for (; next != unsynced_.end() && next->serial <= through_serial; ++next) {
    blocks_[next->offset].durable = std::move(next->contents);
  }
  unsynced_.erase(unsynced_.begin(), next);
}

void FakeMedium::LoseSomeUnsynced() {
  // Losing nearly nothing finds other bugs than losing nearly everything.
  const double intact = std::array{0.0, 0.5, 0.9, 1.0}[random_() % 4];
  for (const Unsynced& write : std::exchange(unsynced_, {})) {
    Block& block = blocks_[write.offset];
    if (Chance(intact)) {
      block.durable = write.contents;
    } else if (Chance(0.5)) {
      ++counts_.lost_blocks;
    } else {
      ++counts_.torn_blocks;
      block.durable = CopyOfBlock(block.durable);
      const std::uint64_t kept = 1 + random_() % 254;
      for (std::size_t sector = 0; sector < kBlockBytes / kSectorBytes; ++sector) {
        if ((kept >> sector & 1) == 0) continue;
        const std::size_t at = sector * kSectorBytes;
        std::memcpy(block.durable.data() + at, write.contents.data() + at, kSectorBytes);
      }
    }
    block.current = block.durable;
  }
}

void FakeMedium::CutPower() {
  ++counts_.power_cuts;
  while (!flights_.empty()) static_cast<Flight&>(flights_.front()).Land(1);
  LoseSomeUnsynced();
}

Buffer FakeMedium::Peek(std::uint64_t offset) const {
  const auto found = blocks_.find(offset);
  return CopyOfBlock(found == blocks_.end() ? Buffer() : found->second.current);
}

void FakeMedium::Poke(std::uint64_t offset, const Buffer& contents) {
  CheckAligned(offset, contents, size_);
  blocks_[offset] = {contents, contents};
  std::erase_if(unsynced_, [offset](const Unsynced& write) { return write.offset == offset; });
}

void FakeMedium::FlipBit(std::uint64_t offset) {
  const std::uint64_t start = RoundDown(offset, kBlockBytes);
  const Buffer block = Peek(start);
  block.data()[offset - start] ^= std::byte{1} << (random_() % 8);
  Poke(start, block);
  ++counts_.flipped_bits;
}

std::size_t FakeMedium::FlipBitInBlocksHolding(Bytes contents) {
  ARK_CHECK(contents.size() == kBlockBytes);
  std::vector<std::uint64_t> found;
  for (const auto& [offset, block] : blocks_) {
    if (block.current.empty()) continue;
    if (std::memcmp(block.current.data(), contents.data(), kBlockBytes) == 0) {
      found.push_back(offset);
    }
  }
  std::ranges::sort(found);
  for (const std::uint64_t offset : found) FlipBit(offset + random_() % kBlockBytes);
  return found.size();
}

std::vector<std::uint64_t> FakeMedium::WrittenOffsets() const {
  std::vector<std::uint64_t> offsets;
  offsets.reserve(blocks_.size());
  for (const auto& [offset, block] : blocks_) offsets.push_back(offset);
  std::ranges::sort(offsets);
  return offsets;
}

Task<> FakeDisk::Delay() {
  const FakeMedium::Behaviour& behaviour = medium_.behaviour_;
  const auto spread =
      static_cast<std::uint64_t>((behaviour.delay_max - behaviour.delay_min).count());
  co_await loop_.Sleep(behaviour.delay_min + Duration(medium_.random_() % (spread + 1)));
  if (behaviour.hung) ++medium_.counts_.hung_calls;
  while (behaviour.hung) co_await loop_.Sleep(kHangPollInterval);
  if (!powered()) co_await std::suspend_always();
}

Task<Status> FakeDisk::Read(std::uint64_t offset, Buffer into) {
  CheckAligned(offset, into, size());
  ++medium_.counts_.reads;
  co_await Delay();
  if (medium_.Chance(medium_.behaviour_.read_error)) {
    ++medium_.counts_.read_errors;
    co_return Error(ErrorCode::kIo, "simulated read error");
  }
  for (std::size_t at = 0; at < into.size(); at += kBlockBytes) {
    const auto found = medium_.blocks_.find(offset + at);
    if (found == medium_.blocks_.end() || found->second.current.empty()) {
      std::memset(into.data() + at, 0, kBlockBytes);
    } else {
      std::memcpy(into.data() + at, found->second.current.data(), kBlockBytes);
    }
  }
  co_return Status();
}

Task<Status> FakeDisk::Write(std::uint64_t offset, std::span<const Buffer> parts) {
  std::uint64_t end = offset;
  for (const Buffer& part : parts) {
    CheckAligned(end, part, size());
    end += part.size();
  }
  ++medium_.counts_.writes;
  medium_.counts_.written_bytes += end - offset;
  FakeMedium::Flight flight(medium_, offset, parts);
  if (powered()) medium_.flights_.push_back(flight);
  co_await Delay();
  if (medium_.Chance(medium_.behaviour_.write_error)) {
    ++medium_.counts_.write_errors;
    flight.LandSome();
    co_return Error(ErrorCode::kIo, "simulated write error");
  }
  flight.Land(1);
  co_return Status();
}

Task<Status> FakeDisk::Sync() {
  ++medium_.counts_.syncs;
  const std::uint64_t covered = medium_.serial_;
  co_await Delay();
  if (medium_.Chance(medium_.behaviour_.sync_error)) {
    ++medium_.counts_.sync_errors;
    medium_.LoseSomeUnsynced();
    co_return Error(ErrorCode::kIo, "simulated sync error");
  }
  if (!medium_.behaviour_.ignore_syncs) medium_.Harden(covered);
  co_return Status();
}

}  // namespace ark
