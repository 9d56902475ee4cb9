#include "client/backends/backends.h"

#include "client/chunk/chunk_backend.h"
#include "client/rados/rados_backend.h"

namespace ark {
namespace {

template <typename T = void>
Task<Result<T>> Fail(Error error) {
  co_return error;
}

// The servers check tickets, free space and report their health by themselves.
class ChunkBackend final : public Backend {
 public:
  explicit ChunkBackend(ClusterClient& cluster) : cluster_(cluster) {}

  std::unique_ptr<BlockDevice> Open(BackendOptions options) override {
    return OpenChunkVolume(cluster_, options);
  }
  Task<Result<WritableDevice>> OpenWriter(BackendOptions options, Duration limit) override {
    ARK_CO_TRY(co_await Fence(options.volume, options.writer, limit));
    co_return WritableDevice{Open(options)};
  }
  Task<Status> Fence(VolumeId volume, WriterEpoch writer, Duration limit) override {
    return FenceOlderWriters(cluster_, volume, writer, limit);
  }
  Task<Result<std::string>> Admit(VolumeId, WriterEpoch, Duration) override {
    co_return std::string();
  }
  Task<Status> Free(VolumeId, Duration) override { co_return Status(); }
  Task<Result<PoolReport>> Inspect(Duration) override { co_return PoolReport(); }

 private:
  ClusterClient& cluster_;
};

class UnusableDevice final : public BlockDevice {
 public:
  UnusableDevice(Error why, std::uint64_t size) : why_(std::move(why)), size_(size) {}

  std::uint64_t size() const override { return size_; }
  Task<Status> Read(ByteRange, ReadSink&) override { return Fail(why_); }
  Task<Status> Write(std::uint64_t, Buffer, Stamp) override { return Fail(why_); }
  Task<Status> Zero(ByteRange, Stamp) override { return Fail(why_); }
  Task<Status> WriteIfAbsent(std::uint64_t, Blocks) override { return Fail(why_); }
  Task<Status> Resize(std::uint64_t, Stamp) override { return Fail(why_); }
  Task<Result<std::vector<Extent>>> BlockStatus(ByteRange) override {
    return Fail<std::vector<Extent>>(why_);
  }
  Task<Result<std::vector<ByteRange>>> ChangedSince(Stamp) override {
    return Fail<std::vector<ByteRange>>(why_);
  }
  Task<Result<std::uint64_t>> AllocatedBytes() override { return Fail<std::uint64_t>(why_); }

 private:
  Error why_;
  std::uint64_t size_;
};

class UnusableBackend final : public Backend {
 public:
  explicit UnusableBackend(Error why) : why_(std::move(why)) {}

  std::unique_ptr<BlockDevice> Open(BackendOptions options) override {
    return std::make_unique<UnusableDevice>(why_, options.size);
  }
  Task<Result<WritableDevice>> OpenWriter(BackendOptions, Duration) override {
    return Fail<WritableDevice>(why_);
  }
  Task<Status> Fence(VolumeId, WriterEpoch, Duration) override { return Fail(why_); }
  Task<Result<std::string>> Admit(VolumeId, WriterEpoch, Duration) override {
    return Fail<std::string>(why_);
  }
  Task<Status> Free(VolumeId, Duration) override { return Fail(why_); }
  Task<Result<PoolReport>> Inspect(Duration) override { return Fail<PoolReport>(why_); }

 private:
  Error why_;
};

Result<std::unique_ptr<Backend>> OpenExternal(Reactor& reactor, ClusterId cluster, const Pool& pool,
                                              AskAccess ask) {
  ARK_ASSIGN(ceph::Locator locator, ceph::DecodeLocator(pool.external));
  return OpenRadosBackend(reactor, cluster, std::move(locator), pool.shard_bytes, std::move(ask));
}

}  // namespace

std::unique_ptr<Backend> BackendOf(Reactor& reactor, ClusterClient& cluster, PoolId pool,
                                   AskAccess ask) {
  const Pool* found = cluster.map().FindPool(pool);
  if (found == nullptr) {
    return std::make_unique<UnusableBackend>(
        Error(ErrorCode::kNotFound, "the volume's pool does not exist"));
  }
  if (found->external.empty()) return std::make_unique<ChunkBackend>(cluster);
  Result<std::unique_ptr<Backend>> backend =
      OpenExternal(reactor, cluster.map().cluster, *found, std::move(ask));
  if (!backend) return std::make_unique<UnusableBackend>(backend.error());
  return std::move(*backend);
}

}  // namespace ark
