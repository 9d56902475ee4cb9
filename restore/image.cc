#include "restore/image.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <linux/fs.h>
#include <sys/ioctl.h>
#include <sys/stat.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <filesystem>

#include "base/text/ascii.h"
#include "base/text/quantities.h"
#include "restore/file_io.h"
#include "restore/image_writer.h"
#include "restore/qcow2.h"

namespace ark {
namespace {

class RawSource final : public CopySource {
 public:
  RawSource(std::string path, Fd file, std::uint64_t file_bytes)
      : path_(std::move(path)), file_(std::move(file)), file_bytes_(file_bytes) {}

  std::uint64_t size() const override { return RoundUp(file_bytes_, kSectorBytes); }

  Task<Result<std::vector<Extent>>> Map(ByteRange range) override {
    constexpr std::size_t kExtentsMax = 4096;
    std::vector<Extent> extents;
    for (std::uint64_t offset = range.offset;
         offset < range.end() && extents.size() < kExtentsMax;) {
      // Where holes cannot be found, everything is data.
      std::uint64_t data = offset;
      std::uint64_t hole = range.end();
      if (const off_t found = lseek(file_.get(), static_cast<off_t>(offset), SEEK_DATA);
          found >= 0) {
        data = std::min(static_cast<std::uint64_t>(found), range.end());
        const off_t next = lseek(file_.get(), found, SEEK_HOLE);
        if (next > found) hole = std::min(static_cast<std::uint64_t>(next), range.end());
      } else if (errno == ENXIO) {
        data = range.end();
      }
      AppendExtent(extents, {{offset, data - offset}, BlockState::kZero});
      AppendExtent(extents, {{data, hole - data}, BlockState::kData});
      offset = hole;
    }
    co_return extents;
  }

  Task<Status> Read(std::uint64_t offset, MutableBytes into) override {
    const std::size_t stored = std::min<std::uint64_t>(into.size(), file_bytes_ - offset);
    std::ranges::fill(into.subspan(stored), std::byte{0});
    co_return ReadFully(file_.get(), offset, into.first(stored), path_);
  }

 private:
  std::string path_;
  Fd file_;
  std::uint64_t file_bytes_;
};

class RawFileTarget final : public CopyTarget {
 public:
  explicit RawFileTarget(std::unique_ptr<PendingFile> file)
      : file_(std::move(file)), writer_(file_->fd(), file_->path()) {}
  Task<Status> Write(std::uint64_t offset, Buffer data) override {
    co_return writer_.Write(offset, std::move(data));
  }
  Task<Status> Finish() override {
    ARK_CO_TRY(writer_.Drain());
    co_return file_->Publish();
  }

 private:
  std::unique_ptr<PendingFile> file_;
  ImageWriter writer_;
};

// A block device or a stream: it has no holes, so it is given the zeros as well.
class DenseTarget final : public CopyTarget {
 public:
  DenseTarget(std::string path, Fd file, bool is_device, std::uint64_t size)
      : path_(std::move(path)), file_(std::move(file)), size_(size) {
    if (is_device) device_.emplace(file_.get(), path_);
  }

  Task<Status> Write(std::uint64_t offset, Buffer data) override {
    ARK_CO_TRY(ZeroUpTo(offset));
    co_return Append(std::move(data));
  }
  Task<Status> Finish() override {
    ARK_CO_TRY(ZeroUpTo(size_));
    if (device_) ARK_CO_TRY(device_->Drain());
    // Pipes cannot be synced, and need not be.
    if (fsync(file_.get()) != 0 && errno != EINVAL && errno != EROFS) {
      co_return Error::FromErrno(errno, "writing " + path_);
    }
    co_return Status{};
  }

 private:
  Status Append(Buffer data) {
    const std::uint64_t offset = std::exchange(position_, position_ + data.size());
    return device_ ? device_->Write(offset, std::move(data))
                   : WriteFully(file_.get(), std::nullopt, data.bytes(), path_);
  }

  Status ZeroUpTo(std::uint64_t end) {
    std::array<std::uint64_t, 2> range{position_, end - position_};
    if (device_ && end > position_ && ioctl(file_.get(), BLKZEROOUT, range.data()) == 0)
      position_ = end;
    while (position_ < end) {
      ARK_TRY(Append(zeros_.Slice(0, std::min(zeros_.size(), end - position_))));
    }
    return {};
  }

  std::string path_;
  Fd file_;
  std::optional<ImageWriter> device_;
  std::uint64_t size_;
  std::uint64_t position_ = 0;
  Buffer zeros_ = Buffer::Zeroed(kMiB);
};

Result<ImageFormat> GuessFormat(const std::string& path, bool is_device) {
  const std::string name = Lowercase(path);
  if (is_device || name.ends_with(".raw")) return ImageFormat::kRaw;
  const bool named_qcow2 = name.ends_with(".qcow2") || name.ends_with(".qcow");
  const auto refuse = [&path](std::string_view reason) {
    return Error(
        ErrorCode::kUnsupported,
        fmt::format("the image {} {}. If it is a raw disk, add --format raw", path, reason));
  };
  ARK_ASSIGN(const ProbedImage probed, ProbeImage(path));
  if (probed.format == "raw") {
    if (named_qcow2) return refuse("has no qcow2 header, so it is damaged or misnamed");
    return ImageFormat::kRaw;
  }
  if (probed.format != "qcow2") {
    return refuse(
        fmt::format("looks like {}; turn it into qcow2 with 'qemu-img convert'", probed.format));
  }
  if (!probed.backing_file.empty() && !named_qcow2) {
    return refuse(
        fmt::format("looks like qcow2 and asks for the backing file {}; to trust that, "
                    "add --format qcow2",
                    Quote(probed.backing_file)));
  }
  return ImageFormat::kQcow2;
}

Result<std::unique_ptr<CopyTarget>> OpenDense(const std::string& path, Destination destination,
                                              std::uint64_t size) {
  const bool is_device = destination == Destination::kBlockDevice;
  const bool is_stdout = destination == Destination::kStandardOutput;
  // O_EXCL refuses a device that is mounted.
  Fd file(is_stdout
              ? fcntl(STDOUT_FILENO, F_DUPFD_CLOEXEC, 0)
              : open(path.c_str(), O_WRONLY | O_CLOEXEC | O_NOCTTY | (is_device ? O_EXCL : 0)));
  if (!file.valid()) return Error::FromErrno(errno, "cannot open " + path);
  if (isatty(file.get()) != 0) {
    return Error(ErrorCode::kInvalid,
                 "a disk image is not written to a terminal; redirect the output");
  }
  if (is_device) {
    const auto room = static_cast<std::uint64_t>(lseek(file.get(), 0, SEEK_END));
    if (room < size) {
      return Error(ErrorCode::kNoSpace,
                   fmt::format("the device {} is too small: it holds {} bytes, and {} are needed",
                               path, room, size));
    }
  }
  return std::unique_ptr<CopyTarget>(std::make_unique<DenseTarget>(
      is_stdout ? "standard output" : path, std::move(file), is_device, size));
}

}  // namespace

Status CheckImageSize(const std::string& path, std::uint64_t size) {
  if (size == 0) return Error(ErrorCode::kInvalid, fmt::format("the image {} is empty", path));
  const Status fits = CheckVolumeSize(size);
  if (!fits) return fits.error().While("the image " + path);
  return {};
}

Result<OpenedImage> OpenImage(const std::string& path, std::optional<ImageFormat> format) {
  // Without O_NONBLOCK, a FIFO would hang here.
  Fd file(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  struct stat facts{};
  if (!file.valid() || fstat(file.get(), &facts) != 0) {
    return Error::FromErrno(errno, "cannot open the image " + Quote(path));
  }
  if (!S_ISREG(facts.st_mode) && !S_ISBLK(facts.st_mode)) {
    return Error(ErrorCode::kInvalid,
                 fmt::format("{} is neither a file nor a block device", Quote(path)));
  }
  const auto file_bytes = static_cast<std::uint64_t>(lseek(file.get(), 0, SEEK_END));
  const std::uint64_t size = RoundUp(file_bytes, kSectorBytes);
  if (size == 0) return CheckImageSize(path, size).error();

  std::error_code ignored;
  const std::string absolute = std::filesystem::absolute(path, ignored);
  if (!format) {
    ARK_ASSIGN(format, GuessFormat(absolute, S_ISBLK(facts.st_mode)));
  }
  if (format == ImageFormat::kQcow2) return OpenQcow2(absolute);
  ARK_TRY(CheckImageSize(path, size));
  posix_fadvise(file.get(), 0, 0, POSIX_FADV_SEQUENTIAL);
  return OpenedImage{.source = std::make_unique<RawSource>(path, std::move(file), file_bytes),
                     .padding_bytes = size - file_bytes};
}

Result<Destination> InspectDestination(const std::string& path) {
  if (path == "-" || path == "/dev/stdout" || path == "/dev/fd/1" || path == "/proc/self/fd/1") {
    return Destination::kStandardOutput;
  }
  const std::filesystem::path folder = (std::filesystem::path(".") / path).parent_path();
  struct stat facts{};
  if (stat(path.c_str(), &facts) != 0) {
    if (errno == ENOENT && !path.empty() && !path.ends_with('/') &&
        access(folder.c_str(), W_OK) == 0) {
      return Destination::kNothing;
    }
    return Error::FromErrno(errno, "cannot write " + Quote(path));
  }
  if (S_ISDIR(facts.st_mode)) return Error::FromErrno(EISDIR, "cannot write " + Quote(path));
  if (access(path.c_str(), W_OK) != 0)
    return Error::FromErrno(errno, "cannot write " + Quote(path));
  if (S_ISREG(facts.st_mode))
    return facts.st_size == 0 ? Destination::kEmptyFile : Destination::kFile;
  return S_ISBLK(facts.st_mode) ? Destination::kBlockDevice : Destination::kStream;
}

Result<std::unique_ptr<CopyTarget>> CreateImage(const std::string& path, Destination destination,
                                                ImageFormat format, std::uint64_t size) {
  if (IsWrittenInPlace(destination)) {
    if (format == ImageFormat::kRaw) return OpenDense(path, destination, size);
    return Error(
        ErrorCode::kUnsupported,
        fmt::format("qcow2 needs a regular file, and {} is none; use --format raw", Quote(path)));
  }
  ARK_ASSIGN(auto file, PendingFile::Create(path, destination != Destination::kNothing));
  if (format == ImageFormat::kQcow2) return CreateQcow2(std::move(file), size);
  if (ftruncate(file->fd(), static_cast<off_t>(size)) != 0) {
    const Error cause =
        Error::FromErrno(errno, fmt::format("cannot make {} {} long", path, FormatSize(size)));
    return Error(cause.code(), cause.message() + "; try --format qcow2");
  }
  return std::unique_ptr<CopyTarget>(std::make_unique<RawFileTarget>(std::move(file)));
}

}  // namespace ark
