#include "proto/control/audit_log.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <map>
#include <mutex>
#include <set>

#include "base/clock.h"
#include "base/fd.h"
#include "base/log.h"
#include "base/text/json.h"

namespace ark {
namespace {

namespace apb = v1::access;

// Then it becomes NAME.1, in place of the last.
constexpr off_t kActsBytesMax = 16 << 20;
constexpr off_t kRefusalsBytesMax = 1 << 20;
constexpr std::size_t kTextBytesMax = 2000;
constexpr std::size_t kEntriesPerReplyMax = 10'000;
constexpr Duration kRefusalLogInterval = 1s;
// A daemon that is shut out asks again and again, and must not push the others out of the log.
constexpr Duration kRepeatWindow = 60s;
constexpr std::size_t kRepeatsRememberedMax = 4096;

struct AuditLog {
  std::mutex mutex;
  std::string folder;
  BootTime next_refusal_log{};
  BootTime window_end{};
  std::set<std::string> refused_in_window;
};

AuditLog& TheLog() {
  static AuditLog& log = *new AuditLog();
  return log;
}

bool IsRepeat(AuditLog& log, const apb::AuditEntry& refusal, BootTime now) {
  if (now >= log.window_end || log.refused_in_window.size() >= kRepeatsRememberedMax) {
    log.refused_in_window.clear();
    log.window_end = now + kRepeatWindow;
  }
  return !log.refused_in_window.insert(refusal.serial() + refusal.act().substr(0, 200)).second;
}

std::string Quoted(const std::string& text) { return Json(text.substr(0, kTextBytesMax)).Dump(); }

Status Append(const std::string& path, std::string line, bool refusal) {
  const Fd file(open(path.c_str(), O_RDWR | O_CREAT | O_APPEND | O_CLOEXEC, 0600));
  if (!file.valid()) return Error::FromErrno(errno, path);
  const off_t size = lseek(file.get(), 0, SEEK_END);
  // A crash or a full disk may have cut the last line short.
  if (char last = 0; size > 0 && pread(file.get(), &last, 1, size - 1) == 1 && last != '\n') {
    line = fmt::format("\n{}", line);
  }
  errno = ENOSPC;  // For a short write.
  if (write(file.get(), line.data(), line.size()) != std::ssize(line) ||
      (!refusal && fsync(file.get()) != 0)) {
    return Error::FromErrno(errno, path);
  }
  if (size > (refusal ? kRefusalsBytesMax : kActsBytesMax)) {
    (void)std::rename(path.c_str(), (path + ".1").c_str());
  }
  return {};
}

apb::AuditEntry Decode(const Json& json) {
  const auto text = [&json](const char* key) { return json[key].AsString().value_or(""); };
  apb::AuditEntry entry;
  entry.set_time_ns(static_cast<std::int64_t>(json["time_ns"].AsUnsigned().value_or(0)));
  entry.set_caller(text("caller"));
  entry.set_role(text("role"));
  entry.set_serial(text("serial"));
  entry.set_address(text("address"));
  entry.set_act(text("act"));
  entry.set_outcome(text("outcome"));
  entry.set_error(text("error"));
  return entry;
}

}  // namespace

void SetAuditFolder(std::string folder) {
  const std::scoped_lock lock(TheLog().mutex);
  TheLog().folder = std::move(folder);
}

void WriteAudit(const apb::AuditEntry& entry) {
  const bool refusal = entry.outcome() == "refused";
  const std::string line = fmt::format(
      R"({{"ark_audit":1,"time_ns":{},"caller":{},"role":{},"serial":{},"address":{},"act":{},)"
      R"("outcome":{},"error":{}}})",
      entry.time_ns(), Quoted(entry.caller()), Quoted(entry.role()), Quoted(entry.serial()),
      Quoted(entry.address()), Quoted(entry.act()), Quoted(entry.outcome()), Quoted(entry.error()));
  AuditLog& log = TheLog();
  const std::scoped_lock lock(log.mutex);
  const BootTime now = SystemClock().Now();
  if (refusal && IsRepeat(log, entry, now)) return;
  const bool aloud = !refusal || now >= log.next_refusal_log;
  if (aloud) Log(LogLevel::kInfo, "audit: {}", line);
  if (aloud && refusal) log.next_refusal_log = now + kRefusalLogInterval;
  if (log.folder.empty()) return;
  const Status written =
      Append(log.folder + (refusal ? "/refusals.log" : "/audit.log"), line + "\n", refusal);
  if (!written && aloud) {
    Log(LogLevel::kWarning, "the audit log lacks that entry: {}", written.error().message());
  }
}

apb::AuditReply ReadAudit(const apb::AuditRequest& request) {
  std::unique_lock lock(TheLog().mutex);
  const std::string folder = TheLog().folder;
  std::vector<std::ifstream> files;
  for (const char* name : {"/audit.log.1", "/audit.log", "/refusals.log.1", "/refusals.log"}) {
    if (!folder.empty()) files.emplace_back(folder + name);
  }
  lock.unlock();
  const std::size_t limit = std::min<std::size_t>(request.limit(), kEntriesPerReplyMax);
  std::multimap<std::int64_t, apb::AuditEntry> newest;
  for (std::ifstream& file : files) {
    for (std::string line; std::getline(file, line);) {
      const Result<Json> json = Json::Parse(line);
      if (!json || (*json)["ark_audit"].AsUnsigned() != 1) continue;
      const apb::AuditEntry entry = Decode(*json);
      if (entry.time_ns() >= request.since_ns()) newest.emplace(entry.time_ns(), entry);
      if (newest.size() > limit) newest.erase(newest.begin());
    }
  }
  apb::AuditReply reply;
  for (const auto& [time, entry] : newest) *reply.add_entries() = entry;
  return reply;
}

}  // namespace ark
