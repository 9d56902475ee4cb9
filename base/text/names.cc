#include "base/text/names.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/text/ascii.h"
#include "base/text/quantities.h"

namespace ark {
namespace {

bool IsNameCharacter(char c) {
  return IsLetter(c) || IsDigit(c) || c == '.' || c == '_' || c == '-';
}

Error BadName(std::string_view kind, std::string_view name, std::string_view rule) {
  return {ErrorCode::kInvalid, fmt::format("invalid {} name {}: {}", kind, Quote(name), rule)};
}

}  // namespace

Status CheckName(std::string_view name, std::string_view kind) {
  if (name.size() > kNameBytesMax) {
    return BadName(kind, name, fmt::format("use at most {} characters", kNameBytesMax));
  }
  if (name.empty() || !(IsLetter(name[0]) || IsDigit(name[0])) ||
      !std::ranges::all_of(name, IsNameCharacter)) {
    return BadName(kind, name,
                   "use letters, digits, '.', '_' and '-', starting with a letter or digit");
  }
  return {};
}

Status CheckSnapshotName(std::string_view name) {
  ARK_TRY(CheckName(name, "snapshot"));
  if (!IsLetter(name[0])) {
    return BadName("snapshot", name, "start it with a letter, or it would read as a time");
  }
  if (name == "latest") {
    return BadName("snapshot", name, "that word means the newest point; choose another");
  }
  return {};
}

Result<PointName> ParsePoint(std::string_view text, const TimeContext& context) {
  const std::size_t at = text.find('@');
  PointName point{.volume = std::string(text.substr(0, at))};
  ARK_TRY(CheckName(point.volume));
  if (at == std::string_view::npos) return point;

  const std::string_view when = Trim(text.substr(at + 1));
  if (when == "latest") {
    point.kind = PointName::Kind::kLatest;
  } else if (CheckSnapshotName(when)) {
    point.kind = PointName::Kind::kSnapshot;
    point.snapshot = when;
  } else {
    point.kind = PointName::Kind::kTime;
    ARK_ASSIGN(point.time, ParseTime(when, context));
  }
  return point;
}

std::string FormatPoint(const PointName& point) {
  switch (point.kind) {
    case PointName::Kind::kLatest:
      return point.volume + "@latest";
    case PointName::Kind::kSnapshot:
      return point.volume + "@" + point.snapshot;
    case PointName::Kind::kTime:
      return point.volume + "@" + FormatUnixSeconds(point.time);
    case PointName::Kind::kLive:
      break;
  }
  return point.volume;
}

}  // namespace ark
