#include "client/attach/awaited.h"

#include <type_traits>

#include "base/log.h"

namespace ark {
namespace {

template <typename T>
Task<Result<T>> Finished(Result<T> outcome) {
  co_return outcome;
}

class AwaitedVolume final : public Volume {
 public:
  AwaitedVolume(Loop& loop, const Preview& preview, OpenOptions options, Error refusal,
                VolumeOpener open)
      : loop_(loop),
        preview_(preview),
        options_(options),
        failure_(std::move(refusal)),
        open_(std::move(open)),
        tried_(loop),
        trying_(Try()) {}

  VolumeId id() const override { return volume_ ? volume_->id() : VolumeId(); }
  std::uint64_t size() const override { return volume_ ? volume_->size() : preview_.size; }
  std::optional<WallTime> point_time() const override {
    if (volume_) return volume_->point_time();
    if (preview_.point_ns == 0) return std::nullopt;
    return WallTime(Duration(preview_.point_ns));
  }

  Task<Status> Read(ByteRange range, ReadSink& sink) override {
    if (!volume_ && !std::exchange(has_read_, true) && IsGeometryProbe(range)) {
      return Finished<void>(failure_);
    }
    return WhenOpen([range, &sink](Volume& volume) { return volume.Read(range, sink); });
  }
  Task<Status> Write(std::uint64_t offset, Buffer data) override {
    return WhenOpen([offset, data = std::move(data)](Volume& volume) mutable {
      return volume.Write(offset, std::move(data));
    });
  }
  Task<Status> Zero(ByteRange range) override {
    return WhenOpen([range](Volume& volume) { return volume.Zero(range); });
  }
  Task<Status> Resize(std::uint64_t size) override {
    return WhenOpen([size](Volume& volume) { return volume.Resize(size); });
  }
  Task<Result<std::vector<Extent>>> BlockStatus(ByteRange range) override {
    return WhenOpen([range](Volume& volume) { return volume.BlockStatus(range); });
  }
  // libvirt may ask for this before it has recorded the disk.
  Task<Result<std::uint64_t>> AllocatedBytes() override {
    return volume_ ? volume_->AllocatedBytes() : Finished<std::uint64_t>(failure_);
  }
  Task<Status> Activate(Tenure tenure) override {
    return WhenOpen([tenure](Volume& volume) { return volume.Activate(tenure); });
  }
  Task<Status> Deactivate() override {
    if (volume_) return WhenOpen([](Volume& volume) { return volume.Deactivate(); });
    options_.activate = false;
    trying_ = {};
    tried_.WakeAll();
    return Finished<void>({});
  }

 private:
  template <typename Call>
  std::invoke_result_t<Call&, Volume&> WhenOpen(Call call) {
    return volume_ && waiting_ == 0 ? call(*volume_) : Later(std::move(call));
  }

  // Keeps the order in which the requests were made.
  template <typename Call>
  std::invoke_result_t<Call&, Volume&> Later(Call call) {
    ++waiting_;
    if (!volume_ && !trying_.running()) trying_ = Try();
    if (trying_.running()) {
      co_await tried_.Wait();
    } else {
      co_await loop_.Yield();
    }
    --waiting_;
    if (!volume_) co_return failure_;
    co_return co_await call(*volume_);
  }

  Task<> Try() {
    const BootTime deadline = loop_.Now() + kGrantPatience;
    for (;;) {
      Result<std::unique_ptr<Volume>> opened = co_await open_(options_);
      if (opened) {
        volume_ = std::move(*opened);
        break;
      }
      failure_ = opened.error();
      // The disk has turned out to be a read-only one.
      if (opened.Is(ErrorCode::kReadOnly) && std::exchange(options_.activate, false)) continue;
      if (loop_.Now() >= deadline) {
        Log(LogLevel::kWarning, "{}", failure_.message());
        break;
      }
      co_await loop_.Sleep(kGrantRecheck);
    }
    tried_.WakeAll();
  }

  Loop& loop_;
  Preview preview_;
  OpenOptions options_;
  Error failure_;
  VolumeOpener open_;
  std::unique_ptr<Volume> volume_;
  bool has_read_ = false;
  std::size_t waiting_ = 0;
  WaitQueue tried_;
  Task<> trying_;
};

}  // namespace

std::unique_ptr<Volume> AwaitGrant(Loop& loop, const Preview& preview, OpenOptions options,
                                   Error refusal, VolumeOpener open) {
  return std::make_unique<AwaitedVolume>(loop, preview, options, std::move(refusal),
                                         std::move(open));
}

}  // namespace ark
