// ark top

#include <fmt/core.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <future>
#include <sstream>
#include <thread>

#include "agent/agent.pb.h"
#include "base/text/quantities.h"
#include "cli/command.h"
#include "cli/terminal.h"
#include "cli/top_view.h"
#include "proto/control/manager_client.h"

namespace ark {
namespace {

constexpr const char* kActivityMethod = "/ark.v1.Agent/GetActivity";
constexpr Duration kAnswerLimit = 3s;
constexpr Duration kIntervalMin = 100ms;
constexpr int kProblemsShown = 3;

using Activities = std::map<std::string, v1::agent::Activity>;  // By agent.

struct Frame {
  std::optional<v1::ClusterStatus> status{};
  std::vector<TopVolume> volumes{};
  std::vector<std::string> warnings{};  // Whatever is missing from it, and why.
};

IoCounts<std::uint64_t> CountsOf(const v1::agent::VolumeActivity& volume, std::size_t kind) {
  if (std::cmp_greater_equal(kind, volume.io_size())) return {};
  const v1::agent::IoActivity& io = volume.io(static_cast<int>(kind));
  IoCounts<std::uint64_t> counts{
      .microseconds = io.microseconds(), .bytes = io.bytes(), .failures = io.failures()};
  std::copy_n(io.requests().begin(), std::min<int>(io.requests_size(), kLatencyBuckets),
              counts.requests.begin());
  return counts;
}

void AddVolumes(const std::string& agent, const v1::agent::Activity& before,
                const v1::agent::Activity& after, Frame& frame) {
  std::map<std::uint64_t, v1::agent::VolumeActivity> earlier;
  for (const auto& volume : before.volumes()) earlier[volume.id()] = volume;
  for (const auto& volume : after.volumes()) {
    TopVolume row{.name = volume.name(),
                  .agent = agent,
                  .attached = volume.attached(),
                  .pending = volume.pending(),
                  .longest_wait = Duration(volume.longest_wait_ns()),
                  .protection = static_cast<Protection>(volume.protection())};
    if (volume.has_point_age_ns()) row.point_age = Duration(volume.point_age_ns());
    for (std::size_t kind = 0; kind < kIoKinds; ++kind) {
      row.io[kind] = RatesBetween(CountsOf(earlier[volume.id()], kind), CountsOf(volume, kind),
                                  Duration(after.now_ns() - before.now_ns()));
    }
    frame.volumes.push_back(std::move(row));
  }
}

// Asks every agent for its counters. Once it knows them it goes on without a manager, as guests do.
class Sampler {
 public:
  explicit Sampler(const std::string& ark_dir) : manager_(ark_dir) {}

  Status Start() {
    ARK_TRY(FindAgents(ManagerClient::kCallLimit));
    Frame unused;
    last_ = AskAgents(unused);
    return {};
  }

  // What has happened since the call before.
  Frame Next() {
    Frame frame;
    auto status = manager_.Call(manager_rpc::kGetStatus, {}, kAnswerLimit);
    const Status found = status ? FindAgents(kAnswerLimit) : status.error();
    if (!found) frame.warnings.push_back(found.error().message());
    if (status) {
      // The catalog soon forgets a dead agent, whose guests may well be running.
      for (const v1::MemberStatus& member : status->members()) {
        if (member.role() == "agent") addresses_.try_emplace(member.name());
      }
      frame.status = std::move(*status);
    }
    Activities now = AskAgents(frame);
    for (const auto& [agent, activity] : now) {
      if (const auto before = last_.find(agent); before != last_.end()) {
        AddVolumes(agent, before->second, activity, frame);
      } else {
        frame.warnings.push_back(fmt::format("agent '{}' has answered only once so far", agent));
      }
    }
    last_ = std::move(now);
    return frame;
  }

 private:
  Status FindAgents(Duration limit) {
    ARK_ASSIGN(const v1::Catalog catalog, manager_.Call(manager_rpc::kGetCatalog, {}, limit));
    addresses_.clear();
    for (int i = 0; i < std::min(catalog.live_agents_size(), catalog.agent_addresses_size()); ++i) {
      addresses_[catalog.live_agents(i)] = catalog.agent_addresses(i);
    }
    return {};
  }

  // All at once, so that silent ones cost one wait together.
  Activities AskAgents(Frame& frame) {
    std::map<std::string, std::future<Result<v1::agent::Activity>>> calls;
    for (const auto& [agent, address] : addresses_) {
      calls[agent] = std::async(std::launch::async, Ask, address);
    }
    Activities activities;
    for (auto& [agent, call] : calls) {
      if (Result<v1::agent::Activity> activity = call.get()) {
        activities[agent] = std::move(*activity);
      } else {
        frame.warnings.push_back(fmt::format("the volumes of agent '{}' are missing: {}", agent,
                                             activity.error().message()));
      }
    }
    return activities;
  }

  static Result<v1::agent::Activity> Ask(const std::string& address) {
    if (address.empty()) return Error(ErrorCode::kUnavailable, "it is not running");
    v1::agent::Activity activity;
    ARK_TRY(RpcChannel::To(address, Role::kHypervisor)
                ->Call(kActivityMethod, v1::agent::ActivityRequest(), activity, kAnswerLimit));
    return activity;
  }

  ManagerClient manager_;
  std::map<std::string, std::string> addresses_;
  Activities last_;
};

const char* HealthOf(const Frame& frame) {
  if (!frame.status || frame.status->health() == v1::HEALTH_UNAVAILABLE) return "unavailable";
  return frame.status->health() == v1::HEALTH_OK ? "ok" : "degraded";
}

Json AsJson(const Frame& frame) {
  return Json::Object({{"time", SystemClock().WallNow()},
                       {"health", HealthOf(frame)},
                       {"capacity", frame.status ? Json(frame.status->capacity_bytes()) : Json()},
                       {"used", frame.status ? Json(frame.status->used_bytes()) : Json()},
                       {"warnings", frame.warnings},
                       {"volumes", VolumesAsJson(frame.volumes)}});
}

std::string Heading(const Frame& frame) {
  std::string text = fmt::format("Health: {}.", HealthOf(frame));
  if (const auto& status = frame.status) {
    text += fmt::format(" {} of {} used.", FormatSize(status->used_bytes()),
                        FormatSize(status->capacity_bytes()));
    for (int i = 0; i < std::min(status->problems_size(), kProblemsShown); ++i) {
      text += "\n  " + status->problems(i).summary();
    }
  }
  for (const std::string& warning : frame.warnings) text += "\n  " + warning;
  return text + "\n\n";
}

// Replaces the screen with as much as fits it.
void Draw(const Frame& frame) {
  winsize size{};
  const int height =
      ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_row > 0 ? size.ws_row : 24;
  const std::string heading = Heading(frame);
  // The table's own heading, its last line, and the cursor.
  const auto rows = std::max<std::ptrdiff_t>(height - std::ranges::count(heading, '\n') - 3, 1);
  std::istringstream lines(heading + VolumesAsText(frame.volumes, static_cast<std::size_t>(rows)));
  const std::size_t columns = TerminalColumns(STDOUT_FILENO);
  std::string screen = "\x1b[H";
  for (std::string line; std::getline(lines, line);) {
    screen += "\x1b[K" + line.substr(0, columns) + "\n";
  }
  (void)std::fputs((screen + "\x1b[J").c_str(), stdout);
}

Status Top(Invocation& call) {
  ARK_ASSIGN(const Duration interval, call.Interval("--interval"));
  if (interval < kIntervalMin) return call.WrongUsage("--interval must be at least 100ms");
  ARK_ASSIGN(const std::string key,
             call.Choice("--sort", {"iops", "bandwidth", "latency", "age", "name"}));
  const bool live = !call.json() && isatty(STDOUT_FILENO) != 0;
  std::uint64_t count = live ? UINT64_MAX : 1;
  if (call.Has("--count")) {
    ARK_ASSIGN(count, call.Number("--count", 1, UINT32_MAX));
  }
  Sampler sampler(call.ark_dir());
  ARK_TRY(sampler.Start());
  for (std::uint64_t shown = 0; shown < count; ++shown) {
    std::this_thread::sleep_for(interval);
    Frame frame = sampler.Next();
    SortVolumes(frame.volumes, key);
    if (live) {
      Draw(frame);
    } else {
      call.Report(AsJson(frame), Heading(frame) + VolumesAsText(frame.volumes, SIZE_MAX));
    }
    // main() reports it.
    if (std::fflush(stdout) != 0) break;
  }
  return {};
}

const CommandFamily kFamily(Section::kOperations, [] {
  return std::vector<Command>{
      {"top",
       "Show each volume's load, latency and history, as guests feel them",
       Top,
       {Option("--interval", "DURATION", "What each report covers").Default("2s"),
        Option("--count", "N", "Of reports; by default 1, or on a terminal until Ctrl-C"),
        Option("--sort", "KEY", "iops, bandwidth, latency, age or name").Default("iops")}}};
});

}  // namespace
}  // namespace ark
