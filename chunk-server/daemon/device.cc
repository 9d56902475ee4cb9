#include "chunk-server/daemon/device.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/file.h>
#include <sys/random.h>
#include <sys/stat.h>

#include <cerrno>
#include <cstdio>
#include <thread>

#include "base/codec.h"
#include "base/log.h"
#include "base/text/quantities.h"
#include "chunk-server/engine/layout.h"

namespace ark {
namespace {

// The kernel closes the files of a killed process's io_uring a moment after the process has gone.
constexpr Duration kLockPatience = 2s;
constexpr Duration kLockRetryInterval = 20ms;
// Filesystems, partition tables, RAID and volume managers all sign one end or the other.
constexpr std::uint64_t kEndBytes = kMiB;

struct Signature {
  std::size_t offset;
  std::string_view magic;
  std::string_view name;
};
constexpr std::array kSignatures = {
    Signature{1080, "\x53\xef", "an ext filesystem"},
    Signature{0, "XFSB", "an XFS filesystem"},
    Signature{65600, "_BHRfS_M", "a Btrfs filesystem"},
    Signature{0, "LUKS", "an encrypted volume"},
    Signature{512, "LABELONE", "an LVM volume"},
    Signature{0, "QFI\xfb", "a qcow2 image"},
    Signature{510, "\x55\xaa", "a partition table or a boot sector"},
};

Result<std::uint64_t> ShareBytes(std::uint64_t device_bytes, std::uint32_t threads) {
  const std::uint64_t least = Label::kHeadBytes + threads * engine::kDiskBytesMin;
  if (device_bytes < least) {
    return Error(ErrorCode::kInvalid,
                 fmt::format("{} is too small: with --threads {} it needs at least {}",
                             FormatSize(device_bytes), threads, FormatSize(least)));
  }
  const std::uint64_t share = RoundDown((device_bytes - Label::kHeadBytes) / threads, kMiB);
  if (share > engine::kDiskBytesMax) {
    return Error(ErrorCode::kInvalid, fmt::format("one thread serves at most {}; raise --threads",
                                                  FormatSize(engine::kDiskBytesMax)));
  }
  return share;
}

Result<DeviceFile> OpenAlone(const std::string& path) {
  for (Duration waited{};; waited += kLockRetryInterval) {
    Result<DeviceFile> file = DeviceFile::Open(path);
    if (file && flock(file->fd.get(), LOCK_EX | LOCK_NB) != 0) {
      if (errno != EWOULDBLOCK) return Error::FromErrno(errno, "locking it");
      file = Error(ErrorCode::kBusy, "it is in use by another process; stop that one first");
    }
    if (!file.Is(ErrorCode::kBusy) || waited >= kLockPatience) return file;
    std::this_thread::sleep_for(kLockRetryInterval);
  }
}

bool IsMissingOrEmpty(const std::string& path) {
  struct stat status{};
  if (lstat(path.c_str(), &status) != 0) return errno == ENOENT;
  return S_ISREG(status.st_mode) && status.st_size == 0;
}

Status SyncFolderOf(const std::string& path) {
  const std::size_t slash = path.rfind('/');
  const std::string name = slash == std::string::npos ? "." : path.substr(0, slash + 1);
  const Fd folder(open(name.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (!folder.valid() || fsync(folder.get()) != 0)
    return Error::FromErrno(errno, "syncing " + name);
  return {};
}

Status Preallocate(const DeviceFile& file, std::uint64_t bytes, bool prefill) {
  if (ftruncate(file.fd.get(), 0) != 0) return Error::FromErrno(errno, "emptying it");
  if (fallocate(file.fd.get(), 0, 0, static_cast<off_t>(bytes)) != 0) {
    if (errno != EOPNOTSUPP) return Error::FromErrno(errno, "reserving " + FormatSize(bytes));
    prefill = true;
  }
  if (prefill) ARK_TRY(file.WriteZeros({0, bytes}));
  return file.Sync();
}

// Under another name until it is whole, so that a crash leaves nothing in the next start's way.
Status Create(const DeviceOptions& options) {
  const std::uint64_t bytes = RoundDown(options.create_bytes.value_or(0), kBlockBytes);
  ARK_TRY(ShareBytes(bytes, options.threads.value_or(1)));
  const std::string draft = options.path + ".creating";
  if (!Fd(open(draft.c_str(), O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0600)).valid()) {
    return Error::FromErrno(errno, "creating it");
  }
  ARK_ASSIGN(const DeviceFile file, OpenAlone(draft));
  // Another process may have been first.
  const bool wanted = IsMissingOrEmpty(options.path);
  Status made = wanted ? Preallocate(file, bytes, options.prefill) : Status();
  if (wanted && made && std::rename(draft.c_str(), options.path.c_str()) != 0) {
    made = Error::FromErrno(errno, "naming it");
  }
  if (!wanted || !made) unlink(draft.c_str());
  ARK_TRY(made);
  return SyncFolderOf(options.path);
}

}  // namespace

Result<Device> Device::Claim(const DeviceOptions& options) {
  if (IsMissingOrEmpty(options.path)) {
    if (!options.create_bytes) {
      return Error(ErrorCode::kNotFound,
                   "it does not exist or is empty; add --create SIZE to make a file");
    }
    ARK_TRY(Create(options));
  }
  ARK_ASSIGN(DeviceFile file, OpenAlone(options.path));
  ARK_TRY(ShareBytes(file.size, options.threads.value_or(1)));
  Device device(std::move(file));

  const Status labelled = device.ReadLabel();
  if (labelled.Is(ErrorCode::kNotFound) || (labelled.Is(ErrorCode::kCorrupt) && options.force)) {
    if (!options.force) ARK_TRY(device.CheckBlank());
    ARK_TRY(device.Erase(options.threads.value_or(1)));
    return device;
  }
  ARK_TRY(labelled);
  const std::uint32_t threads = device.label_.threads;
  if (options.threads.value_or(threads) != threads) {
    return Error(ErrorCode::kInvalid,
                 fmt::format("it was formatted with --threads {}, which cannot change", threads));
  }
  return device;
}

Status Device::ReadLabel() {
  const auto read = [this](std::uint64_t offset) -> Result<Label> {
    ARK_ASSIGN(const Buffer block, file_.Read({offset, kBlockBytes}));
    return Label::Decode(block.bytes());
  };
  const Result<Label> first = read(Label::kOffsets[0]);
  const Result<Label> second = read(Label::kOffsets[1]);
  if (first.Is(ErrorCode::kUnsupported)) return first.error();
  if (second.Is(ErrorCode::kUnsupported)) return second.error();
  if (!first && !second) return first.Is(ErrorCode::kNotFound) ? second.error() : first.error();
  if (first.Is(ErrorCode::kNotFound)) {
    // Rot spoils a byte or a sector. A new filesystem over the old label is not ours to mend.
    ARK_ASSIGN(const Buffer head, file_.Read({0, Label::kOffsets[1]}));
    if (!IsAllZero(head.bytes().subspan(kSectorBytes))) return first.error();
  }
  label_ = first && (!second || first->serial >= second->serial) ? *first : *second;
  if (const std::uint64_t needed = label_.Share(label_.threads).offset; needed > file_.size) {
    return Error(ErrorCode::kCorrupt, fmt::format("it has shrunk from {} to {}", FormatSize(needed),
                                                  FormatSize(file_.size)));
  }
  return first && second && *first == *second ? Status() : Relabel(label_);
}

Status Device::CheckBlank() const {
  ARK_ASSIGN(const Buffer head, file_.Read({0, kEndBytes}));
  ARK_ASSIGN(const Buffer tail, file_.Read({file_.size - kEndBytes, kEndBytes}));
  if (IsAllZero(head.bytes()) && IsAllZero(tail.bytes())) return {};
  std::string_view contents = "data";
  for (const Signature& signature : kSignatures) {
    if (!AsText(head.bytes()).substr(signature.offset).starts_with(signature.magic)) continue;
    contents = signature.name;
    break;
  }
  return Error(ErrorCode::kExists, fmt::format("it already holds {}", contents));
}

Status Device::Relabel(Label label) {
  label.serial = label_.serial + 1;
  const Buffer block = label.Encode();
  for (const std::uint64_t offset : Label::kOffsets) {
    ARK_TRY(file_.Write(offset, block));
    ARK_TRY(file_.Sync());
  }
  label_ = label;
  return {};
}

Status Device::Erase(std::uint32_t threads) {
  Label label{.threads = threads};
  ARK_ASSIGN(label.share_bytes, ShareBytes(file_.size, threads));
  if (getentropy(label.uuid.data(), label.uuid.size()) != 0) {
    return Error::FromErrno(errno, "choosing its identity");
  }
  ARK_TRY(file_.WriteZeros({0, kEndBytes}));
  ARK_TRY(file_.WriteZeros({file_.size - kEndBytes, kEndBytes}));
  ARK_TRY(file_.Sync());
  Log(LogLevel::kInfo, "formatting a new device of {} as {}", FormatSize(file_.size),
      label.UuidText());
  return Relabel(label);
}

}  // namespace ark
