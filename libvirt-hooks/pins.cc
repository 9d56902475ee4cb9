#include "libvirt-hooks/pins.h"

#include <fmt/format.h>
#include <unistd.h>

#include <filesystem>
#include <iterator>
#include <sstream>

#include "base/log.h"
#include "base/text/times.h"
#include "libvirt-hooks/state.h"

namespace ark::virt {
namespace {

constexpr Duration kPinLimit = 5s;
constexpr Duration kRetryDelay = 1s;
constexpr const char* kSuffix = ".pin";

Status Keep(const std::string& ark_dir, const std::string& path) {
  const Result<std::string> bytes = ReadFile(path);
  if (!bytes) return Error(ErrorCode::kUnavailable, bytes.error().message());
  const std::optional<Record> record = Record::Check(*bytes);
  if (!record) return Error(ErrorCode::kCorrupt, path + " is damaged");
  ARK_ASSIGN(Fields fields, record->Unpack());
  std::istringstream words(fields["disks"]);
  const Names disks{std::istream_iterator<std::string>(words), {}};
  const std::string what = fmt::format("snapshot {} of {} at {}", fields["name"], fields["disks"],
                                       FormatTime(record->time));
  const Status pinned = PinSnapshot(ark_dir, disks, fields["name"], record->time, kPinLimit);
  if (!pinned) return pinned.error().While(what);
  Log(LogLevel::kInfo, "kept {}", what);
  return {};
}

}  // namespace

Pins::Pins(std::string ark_dir)
    : ark_dir_(std::move(ark_dir)),
      folder_(ark_dir_ + "/libvirt"),
      thread_([this](const std::stop_token& stop) { Run(stop); }) {}

Status Pins::Owe(const Names& disks, const std::string& snapshot, WallTime time) {
  const Fields fields{{"name", snapshot}, {"disks", fmt::format("{}", fmt::join(disks, " "))}};
  ARK_ASSIGN(const Record record, Record::Pack(Record::Kind::kSnapshot, time, fields));
  ARK_TRY(
      ReplaceFile(fmt::format("{}/{}@{}{}", folder_, disks.at(0), FormatUnixSeconds(time), kSuffix),
                  record.bytes, 0600));
  const std::lock_guard lock(mutex_);
  ++owed_;
  changed_.notify_all();
  return {};
}

void Pins::AwaitAttempt(Duration limit) {
  std::unique_lock lock(mutex_);
  changed_.wait_for(lock, limit, [this, owed = owed_] { return tried_ >= owed; });
}

void Pins::Run(const std::stop_token& stop) {
  for (std::unique_lock lock(mutex_); !stop.stop_requested();) {
    const std::uint64_t owed = owed_;
    lock.unlock();
    const bool left = Attempt();
    lock.lock();
    tried_ = owed;
    changed_.notify_all();
    changed_.wait_for(lock, stop, left ? kRetryDelay : std::chrono::hours(1),
                      [&] { return owed_ != owed; });
  }
}

bool Pins::Attempt() {
  namespace fs = std::filesystem;
  std::string failure;
  std::error_code ignored;
  for (fs::directory_iterator file(folder_, ignored); file != fs::directory_iterator();
       file.increment(ignored)) {
    if (file->path().extension() != kSuffix) continue;
    const Status kept = Keep(ark_dir_, file->path());
    if (kept.Is(ErrorCode::kTimedOut) || kept.Is(ErrorCode::kUnavailable) ||
        kept.Is(ErrorCode::kBehind) || kept.Is(ErrorCode::kNoSpace)) {
      failure = kept.error().message();
      continue;
    }
    if (!kept) Log(LogLevel::kWarning, "cannot keep {}", kept.error().message());
    unlink(file->path().c_str());
  }
  if (std::exchange(last_failure_, failure) != failure && !failure.empty()) {
    Log(LogLevel::kWarning, "still waiting to keep {}", failure);
  }
  return !failure.empty();
}

}  // namespace ark::virt
