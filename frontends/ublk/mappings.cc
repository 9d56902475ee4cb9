#include "frontends/ublk/mappings.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/stat.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <cstdio>
#include <filesystem>
#include <fstream>
#include <sstream>
#include <thread>

#include "base/text/json.h"
#include "frontends/ublk/driver.h"

namespace ark::ublk {
namespace {

constexpr const char* kFolder = "/run/ark-ublk";
constexpr std::string_view kFormat = "ark-ublk-mapping";
constexpr std::uint64_t kVersion = 1;
// Longer than a server takes to give up on finishing its requests.
constexpr Duration kEndLimit = 15s;

std::string RecordPath(std::uint32_t device) { return fmt::format("{}/{}.json", kFolder, device); }

bool HasServer(std::uint32_t device) {
  const Fd file(open(RecordPath(device).c_str(), O_RDONLY | O_CLOEXEC));
  flock lock{.l_type = F_WRLCK};
  return file.valid() && fcntl(file.get(), F_OFD_GETLK, &lock) == 0 && lock.l_type != F_UNLCK;
}

Result<Fd> OpenLocked(const std::string& path, int flags) {
  Fd file(open(path.c_str(), flags | O_WRONLY | O_CLOEXEC, S_IRUSR | S_IWUSR));
  if (!file.valid()) return Error::FromErrno(errno, "cannot write " + path);
  flock lock{.l_type = F_WRLCK};
  if (fcntl(file.get(), F_OFD_SETLK, &lock) != 0) {
    return Error(ErrorCode::kBusy, "another server has just taken the device");
  }
  return file;
}

}  // namespace

std::string EncodeMapping(const Mapping& mapping) {
  return Json::Object({{"format", kFormat},
                       {"version", kVersion},
                       {"device", mapping.device},
                       {"token", mapping.token},
                       {"dir", mapping.ark_dir},
                       {"asked", mapping.asked},
                       {"name", mapping.name},
                       {"point_ns", mapping.point_ns},
                       {"size", mapping.size}})
      .Dump();
}

Result<Mapping> DecodeMapping(std::string_view text) {
  ARK_ASSIGN(const Json json, Json::Parse(text));
  if (json["format"].AsString() != kFormat || json["version"].AsUnsigned() != kVersion) {
    return Error(ErrorCode::kUnsupported, "it is no mapping of version 1; upgrade Ark");
  }
  const auto number = [&json](std::string_view key) { return json[key].AsUnsigned().value_or(0); };
  const auto words = [&json](std::string_view key) { return json[key].AsString().value_or(""); };
  return Mapping{.device = static_cast<std::uint32_t>(number("device")),
                 .token = number("token"),
                 .ark_dir = words("dir"),
                 .asked = words("asked"),
                 .name = words("name"),
                 .point_ns = static_cast<std::int64_t>(number("point_ns")),
                 .size = number("size")};
}

std::string LogPath(std::uint32_t device) { return fmt::format("{}/{}.log", kFolder, device); }

Result<std::vector<Mapping>> ListMappings(Driver& driver) {
  namespace fs = std::filesystem;
  std::vector<Mapping> mappings;
  std::error_code error;
  for (fs::directory_iterator file(kFolder, error); file != fs::directory_iterator();
       file.increment(error)) {
    const std::ifstream record(file->path());
    if (file->path().extension() != ".json" || !record) continue;
    std::ostringstream text;
    text << record.rdbuf();
    Result<Mapping> mapping = DecodeMapping(text.str());
    if (!mapping) return mapping.error().While("reading " + file->path().string());
    // First, so that a server that is just finishing its start is not taken for a failed one.
    mapping->has_server = HasServer(mapping->device);
    const auto info = driver.Describe(mapping->device);
    if (!info && !info.Is(ErrorCode::kNotFound)) return info.error();
    if (!info || info->ublksrv_flags != mapping->token) continue;
    mapping->queues = info->nr_hw_queues;
    mapping->has_disk = info->state != UBLK_S_DEV_DEAD;
    if (mapping->has_server && info->state == UBLK_S_DEV_LIVE && info->ublksrv_pid > 0) {
      mapping->pid = info->ublksrv_pid;
    }
    mappings.push_back(std::move(*mapping));
  }
  if (error && error.value() != ENOENT) {
    return Error::FromErrno(error.value(), fmt::format("cannot read {}", kFolder));
  }
  std::ranges::sort(mappings, {}, &Mapping::device);
  return mappings;
}

Result<Fd> RecordMapping(const Mapping& mapping) {
  const std::string path = RecordPath(mapping.device);
  const std::string draft = path + ".new";
  const std::string text = EncodeMapping(mapping);
  mkdir(kFolder, S_IRWXU);
  ARK_ASSIGN(Fd file, OpenLocked(draft, O_CREAT | O_TRUNC));
  errno = ENOSPC;  // A short write sets none.
  if (write(file.get(), text.data(), text.size()) != std::ssize(text) ||
      std::rename(draft.c_str(), path.c_str()) != 0) {
    return Error::FromErrno(errno, "cannot write " + path);
  }
  return file;
}

Result<Fd> AdoptMapping(const Mapping& mapping) {
  return OpenLocked(RecordPath(mapping.device), 0);
}

bool AwaitServersEnd(const Mapping& mapping, Duration limit) {
  const BootTime deadline = SystemClock().Now() + limit;
  while (HasServer(mapping.device)) {
    if (SystemClock().Now() >= deadline) return false;
    std::this_thread::sleep_for(10ms);
  }
  return true;
}

Status StopServer(const Mapping& mapping) {
  if (!HasServer(mapping.device)) return {};
  if (!mapping.pid) {
    return Error(ErrorCode::kBusy, fmt::format("the server of {} is still starting; try again",
                                               DiskPath(mapping.device)));
  }
  for (const int number : {SIGTERM, SIGKILL}) {
    kill(*mapping.pid, number);
    if (AwaitServersEnd(mapping, kEndLimit)) return {};
  }
  return Error(ErrorCode::kBusy, fmt::format("cannot stop the server of {}, pid {}",
                                             DiskPath(mapping.device), *mapping.pid));
}

// The record goes first: afterwards its name may be another device's.
Status RemoveMapping(Driver& driver, const Mapping& mapping) {
  unlink(LogPath(mapping.device).c_str());
  unlink(RecordPath(mapping.device).c_str());
  return driver.Delete(mapping.device);
}

}  // namespace ark::ublk
