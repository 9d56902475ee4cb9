#include "cli/timeline_view.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>

#include "base/text/quantities.h"
#include "cli/terminal.h"

namespace ark {
namespace {

using Seconds = std::chrono::duration<double>;

constexpr std::size_t kLabelColumns = 10;
constexpr std::size_t kPlotColumnsMin = 10;
constexpr std::size_t kPlotColumnsMax = 150;
constexpr std::size_t kListedMax = 40;
// Smaller writes say nothing about compressibility.
constexpr std::uint64_t kBurstBytesMin = 4 * kMiB;

// To whole units, if it holds any.
template <typename Unit>
TimeRange Narrow(const TimeRange& range) {
  const TimeRange narrow{std::chrono::ceil<Unit>(range.from), std::chrono::floor<Unit>(range.to)};
  return narrow.from <= narrow.to ? narrow : range;
}

bool IsIncompressible(const TimelineActivity& activity) {
  return activity.stored_bytes * 10 >= activity.written_bytes * 9;
}

// Where the newest run of incompressible writes began, if compressible ones came before it: the
// look of a disk that is being encrypted.
std::optional<WallTime> FindBurst(const Timeline& timeline) {
  std::optional<WallTime> burst;
  std::optional<WallTime> run_start;
  std::uint64_t run_bytes = 0;
  bool seen_compressible = false;
  for (const TimelineActivity& activity : timeline.activity) {
    if (activity.written_bytes == 0) continue;
    if (!IsIncompressible(activity)) {
      seen_compressible = true;
      run_start.reset();
      run_bytes = 0;
    } else if (seen_compressible) {
      run_start = run_start.value_or(activity.time.from);
      run_bytes += activity.written_bytes;
      if (run_bytes >= kBurstBytesMin) burst = run_start;
    }
  }
  return burst;
}

std::optional<TimeRange> Span(const Timeline& timeline) {
  std::optional<TimeRange> span;
  const auto cover = [&span](WallTime from, WallTime to) {
    span =
        span ? TimeRange{std::min(span->from, from), std::max(span->to, to)} : TimeRange{from, to};
  };
  for (const TimeRange& range : timeline.ranges) cover(range.from, range.to);
  for (const TimelineGap& gap : timeline.gaps) cover(gap.from, gap.to);
  for (const TimelinePoint& point : timeline.points) cover(point.at, point.at);
  return span;
}

class Plot {
 public:
  Plot(TimeRange span, std::size_t width)
      : span_(span), width_(width), step_(std::max<Seconds>(span.to - span.from, 1ms) / width) {}

  // Write rate, and the share of it that is left after compression.
  std::string Activity(const std::vector<TimelineActivity>& activity) const {
    std::vector<double> written(width_);
    std::vector<double> stored(width_);
    for (const TimelineActivity& piece : activity) {
      const std::size_t first = Column(piece.time.from);
      const std::size_t last = std::max(first, Column(piece.time.to - Duration(1)));
      const auto count = static_cast<double>(last - first + 1);
      for (std::size_t i = first; i <= last; ++i) {
        written[i] += static_cast<double>(piece.written_bytes) / count;
        stored[i] += static_cast<double>(piece.stored_bytes) / count;
      }
    }
    const double peak = std::ranges::max(written);
    if (peak == 0) return "";
    std::string rates;
    std::string shares;
    for (std::size_t i = 0; i < width_; ++i) {
      rates += written[i] > 0 ? Bar(written[i] / peak) : " ";
      shares += written[i] > 0 ? Bar(stored[i] / written[i]) : " ";
    }
    return Row("writes", rates) + Row("entropy", shares) +
           fmt::format("{:{}}(peak {}; a full entropy bar does not compress)\n", "", kLabelColumns,
                       FormatRate(static_cast<std::uint64_t>(peak / step_.count())));
  }

  std::string Coverage(const Timeline& timeline, std::optional<WallTime> burst) const {
    std::string cells(width_, ' ');
    const auto paint = [&](WallTime from, WallTime to, char mark) {
      for (std::size_t i = Column(from); i <= Column(to); ++i) cells[i] = mark;
    };
    for (const TimeRange& range : timeline.ranges) paint(range.from, range.to, '=');
    for (const TimelinePoint& point : timeline.points) paint(point.at, point.at, 'o');
    for (const TimelineGap& gap : timeline.gaps) paint(gap.from, gap.to, 'x');
    for (const TimelinePoint& point : timeline.points) {
      if (point.tier == "snapshot") paint(point.at, point.at, 'S');
    }
    if (burst) paint(*burst, *burst, '!');
    return Row("history", cells) +
           fmt::format("{:{}}(= any moment, o point, S snapshot, x gap, ! burst)\n", "",
                       kLabelColumns);
  }

 private:
  static std::string Row(std::string_view label, std::string_view cells) {
    return fmt::format("{:<{}}|{}|\n", label, kLabelColumns - 1, cells);
  }
  static std::string_view Bar(double height) {
    constexpr std::array<std::string_view, 8> kBars{"▁", "▂", "▃", "▄", "▅", "▆", "▇", "█"};
    return kBars.at(std::min(static_cast<std::size_t>(height * kBars.size()), kBars.size() - 1));
  }
  std::size_t Column(WallTime time) const {
    const double column = std::max(0.0, (time - span_.from) / step_);
    return std::min(static_cast<std::size_t>(column), width_ - 1);
  }

  TimeRange span_;
  std::size_t width_;
  Seconds step_;
};

// The newest entries, in the order of time.
std::string Listing(const Timeline& timeline, std::optional<WallTime> burst,
                    const std::string& zone) {
  std::vector<std::pair<WallTime, Table::value_type>> entries;
  const auto add_span = [&](std::string kind, const TimeRange& exact, const std::string& remark) {
    const TimeRange range = Narrow<std::chrono::milliseconds>(exact);
    entries.push_back({range.from,
                       {std::move(kind), FormatTime(range.from, zone), FormatTime(range.to, zone),
                        FormatRoughDuration(range.to - range.from) + remark}});
  };
  const auto add_instant = [&](const std::string& kind, WallTime at, const std::string& remark) {
    entries.push_back({at, {kind, FormatTime(at, zone), "", remark}});
  };
  for (const TimelinePoint& point : timeline.points)
    add_instant(point.tier, point.at, point.snapshot);
  for (const TimeRange& range : timeline.ranges) add_span("restorable", range, "");
  for (const TimelineGap& gap : timeline.gaps)
    add_span("gap", {gap.from, gap.to}, ": " + gap.reason);
  for (const TimelineHold& hold : timeline.holds) {
    entries.push_back({hold.since.value_or(WallTime()),
                       {"hold", hold.since ? FormatTime(*hold.since, zone) : "", "", hold.tag}});
  }
  if (burst) add_instant("burst", *burst, "incompressible writes began");
  std::ranges::stable_sort(entries, {}, [](const auto& entry) { return entry.first; });

  const std::size_t skipped = entries.size() - std::min(entries.size(), kListedMax);
  Table table{{"KIND", "FROM", "TO", ""}};
  for (std::size_t i = skipped; i < entries.size(); ++i) table.push_back(entries[i].second);
  return FormatTable(table) +
         (skipped > 0 ? fmt::format("({} older entries are left out; --json has all)\n", skipped)
                      : "");
}

}  // namespace

Json TimelineAsJson(const Timeline& timeline) {
  std::vector<Json> ranges;
  std::vector<Json> points;
  std::vector<Json> gaps;
  std::vector<Json> holds;
  std::vector<Json> activity;
  for (const TimeRange& exact : timeline.ranges) {
    const TimeRange range = Narrow<std::chrono::microseconds>(exact);
    ranges.push_back(Json::Object({{"from", range.from}, {"to", range.to}}));
  }
  for (const TimelinePoint& point : timeline.points) {
    points.push_back(Json::Object({{"at", point.at}, {"tier", point.tier}}));
    if (!point.snapshot.empty()) points.back().Set("name", point.snapshot);
  }
  for (const TimelineGap& gap : timeline.gaps) {
    gaps.push_back(Json::Object({{"from", gap.from}, {"to", gap.to}, {"reason", gap.reason}}));
  }
  for (const TimelineHold& hold : timeline.holds) {
    holds.push_back(Json::Object({{"tag", hold.tag}, {"since", hold.since}}));
  }
  for (const TimelineActivity& piece : timeline.activity) {
    activity.push_back(Json::Object({{"from", piece.time.from},
                                     {"to", piece.time.to},
                                     {"written", piece.written_bytes},
                                     {"stored", piece.stored_bytes}}));
  }
  return Json::Object({{"name", timeline.name},
                       {"ranges", ranges},
                       {"points", points},
                       {"gaps", gaps},
                       {"holds", holds},
                       {"stored", timeline.stored_bytes},
                       {"burst", FindBurst(timeline)},
                       {"warnings", timeline.warnings},
                       {"activity", activity}});
}

std::string TimelineAsText(const Timeline& timeline, std::size_t columns, const std::string& zone) {
  std::string text;
  if (const auto span = Span(timeline)) {
    const std::size_t room = columns - std::min(columns, kLabelColumns + 2);
    const Plot plot(*span, std::clamp(room, kPlotColumnsMin, kPlotColumnsMax));
    const std::optional<WallTime> burst = FindBurst(timeline);
    text =
        fmt::format("{}: {} of history, taking {} in each copy\n\n", timeline.name,
                    FormatRoughDuration(span->to - span->from), FormatSize(timeline.stored_bytes)) +
        plot.Activity(timeline.activity) + plot.Coverage(timeline, burst) + "\n" +
        Listing(timeline, burst, zone);
  } else {
    text = fmt::format("{} has no history.\n", timeline.name);
  }
  for (const std::string& warning : timeline.warnings)
    text += fmt::format("warning: {}\n", warning);
  return text;
}

}  // namespace ark
