#include "restore/overlay.h"

#include <fmt/core.h>

#include <thread>
#include <tuple>

#include "base/text/quantities.h"
#include "restore/file_io.h"
#include "restore/subprocess.h"

namespace ark {
namespace {

constexpr std::string_view kScheme = "ark://";

std::string NameInQemu(const PointName& point) { return std::string(kScheme) + FormatPoint(point); }

Result<std::string> RunQemuImg(std::vector<std::string> words, std::string_view doing) {
  words.insert(words.begin(), "qemu-img");
  ARK_ASSIGN(const ProgramOutput output, RunProgram(std::move(words)));
  if (output.ExitedWith(0)) return output.out;
  return Error(ErrorCode::kIo, output.Complaint()).While(doing);
}

Result<std::string> FindNode(Qmp& monitor, const PointName& backing) {
  ARK_ASSIGN(const Json nodes,
             monitor.Call("query-named-block-nodes", Json::Object({{"flat", true}})));
  for (const Json& node : nodes.Elements()) {
    if (node["backing_file"].AsString() == NameInQemu(backing) &&
        node["drv"].AsString() == "qcow2") {
      return node["node-name"].AsString().value_or("");
    }
  }
  return Error(ErrorCode::kNotFound, "that QEMU does not have the file open; leave out --qmp");
}

Result<std::optional<Json>> FindJob(Qmp& monitor, const std::string& id) {
  ARK_ASSIGN(const Json jobs, monitor.Call("query-jobs"));
  for (const Json& job : jobs.Elements()) {
    if (job["id"].AsString() == id) return std::optional(job);
  }
  return std::optional<Json>();
}

Status AwaitJob(Qmp& monitor, const std::string& id, const StreamProgress& progress) {
  for (;; std::this_thread::sleep_for(50ms)) {
    ARK_ASSIGN(const std::optional<Json> job, FindJob(monitor, id));
    if (!job) return Error(ErrorCode::kIo, "somebody else ended QEMU's copy");
    if ((*job)["status"].AsString() == "concluded") {
      ARK_TRY(monitor.Call("job-dismiss", Json::Object({{"id", id}})));
      const std::optional<std::string> failure = (*job)["error"].AsString();
      return failure ? Error(ErrorCode::kIo, "QEMU's copy failed: " + *failure) : Status();
    }
    ARK_TRY(progress((*job)["current-progress"].AsUnsigned().value_or(0),
                     (*job)["total-progress"].AsUnsigned().value_or(0)));
  }
}

// Ends the job if there is one, as there is after this program was killed.
void CancelJob(Qmp& monitor, const std::string& id) {
  std::ignore = monitor.Call("job-cancel", Json::Object({{"id", id}}));
  const BootTime deadline = SystemClock().Now() + 5s;
  std::ignore = AwaitJob(monitor, id, [deadline](std::uint64_t, std::uint64_t) {
    return SystemClock().Now() < deadline ? Status() : Error(ErrorCode::kTimedOut, "it goes on");
  });
}

}  // namespace

Status CreateOverlay(const std::string& path, bool replace, const PointName& backing,
                     std::uint64_t size) {
  ARK_ASSIGN(const auto file, PendingFile::Create(path, replace));
  ARK_TRY(RunQemuImg({"create", "-q", "-f", "qcow2", "-u", "-F", "raw", "-b", NameInQemu(backing),
                      file->PathForOthers(), std::to_string(size)},
                     "cannot create " + Quote(path)));
  return file->Publish();
}

Result<std::optional<PointName>> BackingPointOf(const std::string& path) {
  ARK_ASSIGN(const std::string text,
             RunQemuImg({"info", "-U", "-f", "qcow2", "--output=json", "--", path},
                        "cannot read " + Quote(path)));
  ARK_ASSIGN(const Json info, Json::Parse(text));
  const std::optional<std::string> backing = info["backing-filename"].AsString();
  if (!backing) return std::optional<PointName>();
  if (backing->starts_with(kScheme)) {
    const auto point = ParsePoint(backing->substr(kScheme.size()), TimeContext::Current());
    if (point && point->kind != PointName::Kind::kLive) return std::optional(*point);
  }
  return Error(ErrorCode::kInvalid,
               fmt::format("the backing file of {} is {}, which is no Ark point; use qemu-img",
                           Quote(path), Quote(*backing)));
}

Status StreamOverlay(Qmp& monitor, const PointName& backing, std::uint64_t bytes_per_second,
                     const StreamProgress& progress) {
  ARK_ASSIGN(const std::string node, FindNode(monitor, backing));
  // Names that QEMU makes up start with '#', which a job's may not hold.
  const std::string id = "ark-flatten-" + node.substr(node.starts_with('#') ? 1 : 0);
  CancelJob(monitor, id);
  ARK_TRY(monitor.Call("block-stream", Json::Object({{"job-id", id},
                                                     {"device", node},
                                                     {"speed", bytes_per_second},
                                                     {"auto-dismiss", false}})));
  if (const Status copied = AwaitJob(monitor, id, progress); !copied) {
    CancelJob(monitor, id);
    return copied;
  }
  // The job leaves the tables that map the copied data in QEMU's cache, and QMP has no flush.
  ARK_ASSIGN(const Json said,
             monitor.Call("human-monitor-command",
                          Json::Object({{"command-line", fmt::format("qemu-io {} flush", node)}})));
  const std::string complaint = said.AsString().value_or("");
  if (complaint.empty()) return {};
  return Error(ErrorCode::kIo, "QEMU cannot flush the file: " + complaint);
}

}  // namespace ark
