#pragma once

// The page in which libark counts one writer's requests for the agent; see docs/formats/meter.md.
// libark alone writes it, so counting takes no lock and no atomic read-modify-write.

#include <algorithm>
#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>

#include "base/clock.h"
#include "base/fd.h"
#include "base/result.h"

namespace ark {

enum class IoKind : std::uint8_t { kRead = 0, kWrite = 1, kZero = 2 };
inline constexpr std::array kIoKindNames{"read", "write", "zero"};
inline constexpr std::size_t kIoKinds = kIoKindNames.size();

// The upper ends of the latency buckets, included. One more bucket takes the rest.
inline constexpr std::array<Duration, 18> kLatencyBounds{25us,   50us,  100us, 250us,  500us, 1ms,
                                                         2500us, 5ms,   10ms,  25ms,   50ms,  100ms,
                                                         250ms,  500ms, 1s,    2500ms, 5s,    10s};
inline constexpr std::size_t kLatencyBuckets = kLatencyBounds.size() + 1;

inline std::size_t LatencyBucketOf(Duration latency) {
  return static_cast<std::size_t>(std::ranges::lower_bound(kLatencyBounds, latency) -
                                  kLatencyBounds.begin());
}

// The finished requests of one kind.
template <typename Count>
struct IoCounts {
  std::array<Count, kLatencyBuckets> requests{};  // Failed ones too.
  Count microseconds{};                           // The sum of their latencies.
  Count bytes{};                                  // Of those that succeeded.
  Count failures{};
};
using IoTotals = std::array<IoCounts<std::uint64_t>, kIoKinds>;

struct MeterPage {
  static constexpr std::uint32_t kMagic = 0x4d4b5241;  // "ARKM"
  static constexpr std::uint32_t kVersion = 1;
  static constexpr std::size_t kBytes = 4096;

  std::uint32_t magic = kMagic;
  std::uint32_t version = kVersion;
  std::atomic<std::uint64_t> pending = 0;
  // The boot time at which the oldest pending request began, or zero.
  std::atomic<std::int64_t> oldest_since_ns = 0;
  std::array<IoCounts<std::atomic<std::uint64_t>>, kIoKinds> finished{};
};
static_assert(offsetof(MeterPage, finished) == 24 && sizeof(MeterPage) == 552);

struct UnmapMeter {
  void operator()(MeterPage* page) const;
};
using MeterMapping = std::unique_ptr<MeterPage, UnmapMeter>;

// A memfd whose size is sealed, so that its other user cannot make this one fault.
Result<Fd> CreateMeter();
Result<MeterMapping> MapMeter(const Fd& file);

// Adds up the pages of one volume's successive writers. It trusts nothing in them: whatever a page
// holds, no total ever falls or overflows, so a writer can misreport only its own volume.
class MeterReader {
 public:
  struct Reading {
    IoTotals totals{};
    std::uint64_t pending = 0;
    Duration longest_wait{};  // Of those.
  };

  // Keeps what the page before it counted. Null lets go.
  void Follow(MeterMapping page);
  Reading Read(BootTime now);
  bool ever_followed() const { return ever_followed_; }

 private:
  void Collect();

  MeterMapping page_;
  bool ever_followed_ = false;
  IoTotals seen_{};  // The most that each counter of the page has shown.
  IoTotals totals_{};
};

}  // namespace ark
