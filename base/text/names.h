#pragma once

// Names of volumes, snapshots and points. Every failure is kInvalid.

#include <cstdint>
#include <string>
#include <string_view>

#include "base/result.h"
#include "base/text/times.h"

namespace ark {

inline constexpr std::size_t kNameBytesMax = 128;

// Letters, digits, '.', '_' and '-', starting with a letter or digit. `kind` is for the message.
Status CheckName(std::string_view name, std::string_view kind = "volume");
// Also starts with a letter and is not "latest", so that it cannot be taken for another WHEN.
Status CheckSnapshotName(std::string_view name);

// VOLUME, or VOLUME@WHEN with a time already resolved to an instant.
struct PointName {
  enum class Kind : std::uint8_t { kLive, kLatest, kSnapshot, kTime };

  std::string volume{};
  Kind kind = Kind::kLive;
  std::string snapshot{};  // For kSnapshot.
  WallTime time{};         // For kTime.
  friend bool operator==(const PointName&, const PointName&) = default;
};

// A bare VOLUME is kLive.
Result<PointName> ParsePoint(std::string_view text, const TimeContext& context);
// Parses back to the same point at any later time and in any zone: a time becomes Unix seconds.
std::string FormatPoint(const PointName& point);

}  // namespace ark
