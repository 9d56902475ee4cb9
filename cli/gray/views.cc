#include "cli/gray/views.h"

#include <fmt/format.h>

#include <algorithm>
#include <optional>
#include <vector>

#include "base/text/ascii.h"
#include "base/text/quantities.h"
#include "base/text/times.h"
#include "cli/terminal.h"

namespace ark::gray {
namespace {

template <typename Texts>
Json List(const Texts& texts) {
  return std::vector<std::string>(texts.begin(), texts.end());
}

Json OrNull(const std::string& text) { return text.empty() ? Json() : Json(text); }

std::string StateOf(const Rollout& rollout) {
  std::string state = Lowercase(Rollout::Phase_Name(rollout.phase()));
  std::ranges::replace(state, '_', '-');
  return state;
}

std::optional<Duration> HoldOf(const StageSummary& stage) {
  if (!stage.has_hold_ms()) return std::nullopt;
  return std::chrono::milliseconds(stage.hold_ms());
}

// Nothing while the service has no stages.
template <typename WithStages>
const StageSummary& StageOf(const WithStages& status) {
  const auto index = static_cast<int>(status.rollout().stage());
  return index >= 0 && index < status.stages_size() ? status.stages(index)
                                                    : StageSummary::default_instance();
}

template <typename WithStages>
Json StagesJson(const WithStages& status) {
  Json stages = Json::Array();
  for (const StageSummary& stage : status.stages()) {
    stages.Push(Json::Object(
        {{"name", stage.name()}, {"selects", stage.selects()}, {"hold", HoldOf(stage)}}));
  }
  return stages;
}

template <typename WithStages>
std::string StagesText(const WithStages& status) {
  Table table{{"", "STAGE", "ADDS", "THEN"}};
  const Rollout::Phase phase = status.rollout().phase();
  for (const StageSummary& stage : status.stages()) {
    const bool here = &stage == &StageOf(status) && phase != Rollout::ROLLED_BACK;
    const auto hold = HoldOf(stage);
    table.push_back({here ? ">" : " ", stage.name(), stage.selects(),
                     hold ? "holds for " + FormatDuration(*hold) : "waits to be promoted"});
  }
  return FormatListing(table);
}

template <typename Tables>
Json TablesJson(const Tables& tables) {
  Json list = Json::Array();
  for (const TableUse& table : tables) {
    list.Push(
        Json::Object({{"name", table.name()}, {"used", table.used()}, {"size", table.size()}}));
  }
  return list;
}

template <typename Tables>
std::string Fullest(const Tables& tables) {
  const auto fullest = std::ranges::max_element(tables, {}, [](const TableUse& table) {
    return static_cast<double>(table.used()) / static_cast<double>(table.size() + 1);
  });
  if (fullest == tables.end()) return "-";
  return fmt::format("{} ({} of {})", fullest->name(), fullest->used(), fullest->size());
}

// Blocks of whole lines, with an empty line between them.
void AddBlock(std::string& text, const std::string& block) {
  if (block.empty()) return;
  if (!text.empty()) text += '\n';
  text += block.ends_with('\n') ? block : block + '\n';
}

const char* RoleOf(const Report& sidecar) {
  if (sidecar.switch_name().empty()) return "xds";
  return sidecar.primary() ? "primary" : sidecar.standby() ? "standby" : "waiting";
}

std::string ServiceText(const ServiceStatus& status, bool with_history) {
  std::string text = Headline(status) + "\n";
  if (!status.vips().empty()) {
    text += fmt::format("VIP {}, announced by {}.\n", fmt::join(status.vips(), ", "),
                        status.announced_by().empty()
                            ? "no switch"
                            : fmt::format("{}", fmt::join(status.announced_by(), " and ")));
  }
  for (const std::string& name : status.retirable()) {
    text += fmt::format("Switch {} is drained of it; apply a file without that switch.\n", name);
  }
  AddBlock(text, StagesText(status));
  Table backends{{"BACKEND", "VERSION", "HEALTH"}};
  for (const BackendStatus& backend : status.backends()) {
    backends.push_back({backend.name(), backend.gray() ? "gray" : "stable", backend.health()});
  }
  AddBlock(text, FormatListing(backends));
  if (!with_history) return text;
  Table history{{"WHEN", "WHAT"}};
  for (const Event& event : status.rollout().history()) {
    const auto when = std::chrono::floor<std::chrono::seconds>(Duration(event.at_ns()));
    history.push_back({FormatTime(WallTime(when)), event.text()});
  }
  AddBlock(text, FormatListing(history));
  return text;
}

}  // namespace

Json JsonOf(const Plan& plan) {
  Json switches = Json::Array();
  for (const Plan::SwitchUse& use : plan.switches()) {
    switches.Push(
        Json::Object({{"name", use.switch_name()}, {"tables", TablesJson(use.tables())}}));
  }
  return Json::Object({{"service", plan.rollout().service()},
                       {"changes", plan.changes()},
                       {"differences", List(plan.differences())},
                       {"outcome", plan.outcome()},
                       {"state", StateOf(plan.rollout())},
                       {"stage", OrNull(StageOf(plan).name())},
                       {"stages", StagesJson(plan)},
                       {"switches", switches}});
}

std::string TextOf(const Plan& plan) {
  std::string text = fmt::format("Service {}: {}{}.\n", plan.rollout().service(),
                                 plan.changes() ? "" : "nothing changes; ", plan.outcome());
  AddBlock(text, fmt::format("{}", fmt::join(plan.differences(), "\n")));
  AddBlock(text, StagesText(plan));
  Table switches{{"SWITCH", "FULLEST TABLE, AT ANY STAGE"}};
  for (const Plan::SwitchUse& use : plan.switches()) {
    switches.push_back({use.switch_name(), Fullest(use.tables())});
  }
  AddBlock(text, FormatListing(switches));
  return text;
}

Json JsonOf(const ServiceStatus& status) {
  Json backends = Json::Array();
  for (const BackendStatus& backend : status.backends()) {
    backends.Push(Json::Object({{"name", backend.name()},
                                {"version", backend.gray() ? "gray" : "stable"},
                                {"health", backend.health()}}));
  }
  Json history = Json::Array();
  for (const Event& event : status.rollout().history()) {
    history.Push(Json::Object({{"at", Duration(event.at_ns())}, {"what", event.text()}}));
  }
  return Json::Object({{"service", status.rollout().service()},
                       {"version", OrNull(status.version())},
                       {"state", StateOf(status.rollout())},
                       {"stage", OrNull(StageOf(status).name())},
                       {"reason", OrNull(status.rollout().reason())},
                       {"pending", OrNull(status.pending())},
                       {"note", OrNull(status.note())},
                       {"vips", List(status.vips())},
                       {"announced_by", List(status.announced_by())},
                       {"retirable", List(status.retirable())},
                       {"stages", StagesJson(status)},
                       {"backends", backends},
                       {"history", history}});
}

std::string Headline(const ServiceStatus& status) {
  const Rollout& rollout = status.rollout();
  const StageSummary& stage = StageOf(status);
  std::string state = "all traffic goes to the stable backends";
  if (rollout.phase() == Rollout::PROBING) {
    state = fmt::format("stage {} is being probed", stage.name());
  } else if (rollout.phase() == Rollout::PASSED) {
    state = fmt::format("stage {} has passed, and {}", stage.name(),
                        stage.has_hold_ms() ? "is holding" : "waits for 'ark gray promote'");
  } else if (rollout.phase() == Rollout::COMPLETE) {
    state = "the rollout is complete, and all traffic goes to the gray backends";
  } else if (rollout.phase() == Rollout::ROLLED_BACK) {
    state = fmt::format("rolled back from stage {}: {}", stage.name(), rollout.reason());
  }
  const std::string& aside = status.pending().empty() ? status.note() : status.pending();
  return fmt::format("Service {}{}: {}{}.", rollout.service(),
                     status.version().empty() ? "" : ", version " + status.version(), state,
                     aside.empty() ? "" : " (" + aside + ")");
}

Json JsonOf(const Overview& overview) {
  Json services = Json::Array();
  for (const ServiceStatus& status : overview.services()) services.Push(JsonOf(status));
  Json sidecars = Json::Array();
  for (const Report& sidecar : overview.sidecars()) {
    sidecars.Push(Json::Object({{"name", sidecar.sidecar()},
                                {"switch", OrNull(sidecar.switch_name())},
                                {"role", RoleOf(sidecar)},
                                {"ready", sidecar.ready()},
                                {"problem", OrNull(sidecar.problem())},
                                {"tables", TablesJson(sidecar.tables())}}));
  }
  return Json::Object({{"services", services}, {"sidecars", sidecars}});
}

std::string TextOf(const Overview& overview, bool with_history) {
  std::string text = overview.services().empty() ? "There is no service.\n" : "";
  for (const ServiceStatus& status : overview.services()) {
    AddBlock(text, ServiceText(status, with_history));
  }
  Table sidecars{{"SIDECAR", "SWITCH", "ROLE", "FULLEST TABLE", "PROBLEM"}};
  for (const Report& sidecar : overview.sidecars()) {
    sidecars.push_back({sidecar.sidecar(),
                        sidecar.switch_name().empty() ? "-" : sidecar.switch_name(),
                        RoleOf(sidecar), Fullest(sidecar.tables()),
                        sidecar.problem().empty() ? "-" : sidecar.problem()});
  }
  AddBlock(text, FormatListing(sidecars));
  return text;
}

Json JsonOf(const Answer& answer) {
  Json verdicts = Json::Array();
  for (const Verdict& verdict : answer.verdicts()) {
    verdicts.Push(Json::Object({{"subject", verdict.subject()},
                                {"version", verdict.version()},
                                {"backend", OrNull(verdict.backend())},
                                {"why", verdict.why()}}));
  }
  return Json::Object({{"service", answer.service()}, {"verdicts", verdicts}});
}

std::string TextOf(const Answer& answer) {
  std::string text;
  for (const Verdict& verdict : answer.verdicts()) {
    text += fmt::format("In {}, {} goes to {}{}: {}.\n", answer.service(), verdict.subject(),
                        verdict.version() == "either" ? "either version" : verdict.version(),
                        verdict.backend().empty() ? "" : " backend " + verdict.backend(),
                        verdict.why());
  }
  return text;
}

}  // namespace ark::gray
