#include <fmt/core.h>
#include <unistd.h>

#include <cstdlib>
#include <cstring>
#include <tuple>

#include "base/tcp.h"
#include "base/text/names.h"
#include "base/text/quantities.h"
#include "base/turnstile.h"
#include "client/attach/awaited.h"
#include "client/attach/throttle.h"
#include "client/attach/writer.h"
#include "client/create_client.h"
#include "client/point/point_device.h"
#include "rdma/setting.h"

namespace ark {
namespace {

// How long a bulk change waits for an agent that takes nothing from the ring.
constexpr Duration kBulkPatience = 10s;
// Longer than the agent waits for the manager, so that the right one is blamed.
constexpr Duration kOpenLimit = 20s;
// Longer than the agent waits for the stores.
constexpr Duration kSnapshotLimit = 75s;

Task<Result<std::optional<Ticket>>> AskForTicket(Reactor& reactor, std::string ark_dir,
                                                 Keyring::Wish wish) {
  const Lease lease{wish.volume, wish.writer, wish.token};
  ARK_CO_ASSIGN(const std::string reply, co_await AskAgent(reactor, ark_dir, AgentOp::kTicket,
                                                           EncodeBody(lease), kOpenLimit));
  if (reply.empty()) co_return std::optional<Ticket>();
  ARK_CO_ASSIGN(const Ticket ticket, DecodeTicket(reply));
  co_return std::optional(ticket);
}

// What the volumes of one client share.
struct Shared {
  Reactor& reactor;
  std::string ark_dir;
  std::unique_ptr<Network> network;
  Keyring keyring{reactor,
                  [this](Keyring::Wish wish) { return AskForTicket(reactor, ark_dir, wish); }};
  std::optional<ClusterClient> cluster{};
};

// A point, or a volume with or without its writer.
class OpenVolume final : public Volume {
 public:
  OpenVolume(Shared& shared, std::string name, const VolumeInfo& info, OpenOptions options,
             Keyring::Hold ticket)
      : OpenVolume(shared, std::move(name),
                   OpenForReading(shared.reactor, shared.ark_dir, *shared.cluster, info, options),
                   {}) {
    id_ = info.lease.volume;
    options_ = options;
    ticket_ = std::move(ticket);
    throttle_.SetLimits(info.settings.iops_limit, info.settings.bytes_per_second_limit);
  }
  OpenVolume(Shared& shared, std::string name, std::unique_ptr<BlockDevice> device,
             std::optional<WallTime> point_time)
      : shared_(shared),
        name_(std::move(name)),
        point_time_(point_time),
        throttle_(shared.reactor),
        meter_(shared.reactor.clock()),
        line_(shared.reactor),
        device_(std::move(device)) {}

  VolumeId id() const override { return id_; }
  std::uint64_t size() const override { return device_->size(); }
  std::optional<WallTime> point_time() const override { return point_time_; }

  Task<Status> Read(ByteRange range, ReadSink& sink) override {
    Meter::Request request(meter_, IoKind::kRead, range.length);
    if (throttle_.active()) co_await throttle_.Admit(range.length);
    ARK_CO_TRY(CheckRange(range));
    if (range.length == 0) co_return request.Finish({});
    const std::shared_ptr<BlockDevice> device = device_;
    co_return request.Finish(co_await device->Read(range, sink));
  }

  Task<Status> Write(std::uint64_t offset, Buffer data) override {
    const ByteRange range{offset, data.size()};
    return Change(range, std::move(data));
  }
  Task<Status> Zero(ByteRange range) override { return Change(range, {}); }

  Task<Status> Resize(std::uint64_t size) override {
    Turnstile::Turn turn(line_);
    co_await turn.Wait();
    ARK_CO_TRY(CheckWritable());
    ARK_CO_TRY(CheckVolumeSize(size));
    if (size == device_->size()) co_return Status();
    co_await writer_->tee().AwaitQuiet();
    co_return co_await writer_->Resize(size);
  }

  Task<Result<std::vector<Extent>>> BlockStatus(ByteRange range) override {
    ARK_CO_TRY(CheckRange(range));
    if (range.length == 0) co_return std::vector<Extent>();
    const std::shared_ptr<BlockDevice> device = device_;
    co_return co_await device->BlockStatus(range);
  }

  Task<Result<std::uint64_t>> AllocatedBytes() override {
    const std::shared_ptr<BlockDevice> device = device_;
    co_return co_await device->AllocatedBytes();
  }

  Task<Status> Activate(Tenure tenure) override {
    Turnstile::Turn turn(line_);
    co_await turn.Wait();
    if (point_time_ || writer_) co_return CheckWritable();
    auto writer = std::make_unique<Writer>(shared_.reactor, shared_.ark_dir, *shared_.cluster,
                                           throttle_, meter_, options_);
    ARK_CO_TRY(co_await writer->Start(id_, tenure));
    writer_ = std::move(writer);
    device_ = writer_->device();
    co_return Status();
  }

  Task<Status> Deactivate() override {
    Turnstile::Turn turn(line_);
    co_await turn.Wait();
    if (!writer_) co_return Status();
    co_await writer_->Stop();
    VolumeInfo info = writer_->info();
    info.lease = {.volume = id_};
    device_ = OpenForReading(shared_.reactor, shared_.ark_dir, *shared_.cluster, info, options_);
    writer_.reset();
    meter_.WriteTo(nullptr);
    co_return Status();
  }

 private:
  // Zeroes the range if there is no data.
  Task<Status> Change(ByteRange range, Buffer data) {
    Meter::Request request(meter_, data.empty() ? IoKind::kZero : IoKind::kWrite, range.length);
    std::optional<Turnstile::Turn> turn;
    // Once one change waits, all must, or overlapping ones would overtake it.
    if (!line_.idle() || throttle_.active() || options_.bulk) {
      co_await turn.emplace(line_).Wait();
      if (throttle_.active()) co_await throttle_.Admit(data.size());
      if (options_.bulk && writer_) co_await writer_->tee().AwaitRoom(kBulkPatience);
    }
    ARK_CO_TRY(CheckWritable());
    ARK_CO_TRY(CheckRange(range));
    if (range.length == 0) co_return request.Finish({});
    Tee& tee = writer_->tee();
    const Task<Status> change =
        data.empty() ? tee.Zero(range) : tee.Write(range.offset, std::move(data));
    turn.reset();
    co_return request.Finish(co_await change);
  }

  Status CheckWritable() const {
    if (writer_) return writer_->revoked() ? Status(*writer_->revoked()) : Status();
    if (point_time_) {
      return Error(ErrorCode::kReadOnly,
                   fmt::format("'{}' is a point in the past, and so read-only; open it read-only, "
                               "or copy it with 'ark restore'",
                               name_));
    }
    return Error(ErrorCode::kReadOnly, fmt::format("volume '{}' is not open for writing", name_));
  }

  Status CheckRange(ByteRange range) const {
    if (range.offset % kSectorBytes != 0 || range.length % kSectorBytes != 0) {
      return Error(ErrorCode::kInvalid,
                   fmt::format("{} bytes at {} of '{}' are not whole sectors of 512 bytes",
                               range.length, range.offset, name_));
    }
    if (range.length > size() || range.offset > size() - range.length) {
      return Error(ErrorCode::kOutOfRange,
                   fmt::format("{} bytes at {} are past the end of '{}', which has {}",
                               range.length, range.offset, name_, size()));
    }
    return {};
  }

  Shared& shared_;
  std::string name_;
  std::optional<WallTime> point_time_;
  VolumeId id_;
  OpenOptions options_;
  Keyring::Hold ticket_;  // For reading while it is not the writer.
  Throttle throttle_;
  Meter meter_;
  Turnstile line_;  // Orders changes that must wait with resizes and changes of writer.
  // Reads hold on to it, since activation replaces it.
  std::shared_ptr<BlockDevice> device_;
  std::unique_ptr<Writer> writer_;
};

class AgentClient final : public Client {
 public:
  AgentClient(Reactor& reactor, const std::string& ark_dir, std::unique_ptr<Network> network)
      : shared_{.reactor = reactor, .ark_dir = ark_dir, .network = std::move(network)} {}

  Task<Result<std::unique_ptr<Volume>>> Open(std::string name, OpenOptions options) override {
    // Here rather than in the agent, so that a time of day is in the caller's zone.
    const TimeContext context = TimeContext::Current();
    ARK_CO_ASSIGN(const PointName point, ParsePoint(name, context));
    const VolumeOpener open = [this, name, point](OpenOptions how) {
      return OpenGranted(name, point, how);
    };
    Result<std::unique_ptr<Volume>> volume = co_await open(options);
    if (!volume.Is(ErrorCode::kDenied)) co_return volume;
    const std::uint64_t writing = options.activate ? 1 : 0;
    const Result<std::string> reply =
        co_await Ask(AgentOp::kPreview, EncodeBody(writing, FormatPoint(point)));
    if (!reply) co_return reply.Is(ErrorCode::kDenied) ? reply.error() : volume.error();
    ARK_CO_ASSIGN(const auto preview, DecodeBody<Preview>(*reply));
    co_return AwaitGrant(shared_.reactor, preview.head, options, volume.error(), open);
  }

  Task<Result<std::unique_ptr<Volume>>> OpenGranted(std::string name, PointName point,
                                                    OpenOptions options) {
    std::unique_ptr<Volume> volume;
    if (point.kind == PointName::Kind::kLive) {
      ARK_CO_ASSIGN(const std::string reply, co_await Ask(AgentOp::kOpen, point.volume));
      ARK_CO_ASSIGN(const auto opened, DecodeBody<VolumeInfo>(reply));
      ARK_CO_TRY(LearnMap(opened.rest));
      const Keyring::Wish reading{.volume = opened.head.lease.volume};
      ARK_CO_ASSIGN(Keyring::Hold ticket, co_await shared_.keyring.Fetch(reading));
      volume = std::make_unique<OpenVolume>(shared_, name, opened.head, options, std::move(ticket));
    } else {
      ARK_CO_ASSIGN(volume, co_await OpenPast(name, point, options));
    }
    if (options.activate) ARK_CO_TRY(co_await volume->Activate({}));
    co_return volume;
  }

  Task<Status> CreateVolume(std::string name, std::uint64_t size) override {
    ARK_CO_TRY(CheckName(name));
    ARK_CO_TRY(CheckVolumeSize(size));
    ARK_CO_TRY(co_await Ask(AgentOp::kCreate, EncodeBody(size, name)));
    co_return Status();
  }

  Task<Result<std::vector<Listed>>> ListVolumes() override {
    return List(AgentOp::kListVolumes, {});
  }
  Task<Result<std::vector<Listed>>> ListSnapshots(std::string volume) override {
    return List(AgentOp::kListSnapshots, std::move(volume));
  }
  Task<Status> CreateSnapshot(std::string volume, std::string snapshot) override {
    return ChangeSnapshot(AgentOp::kCreateSnapshot, std::move(volume), std::move(snapshot));
  }
  Task<Status> RemoveSnapshot(std::string volume, std::string snapshot) override {
    return ChangeSnapshot(AgentOp::kRemoveSnapshot, std::move(volume), std::move(snapshot));
  }

 private:
  Task<Result<std::vector<Listed>>> List(AgentOp op, std::string body) {
    ARK_CO_ASSIGN(const std::string reply, co_await Ask(op, std::move(body)));
    std::vector<Listed> listing;
    for (std::string_view rest = reply; !rest.empty();) {
      ARK_CO_ASSIGN(const auto entry, DecodeBody<ListedName>(rest));
      const auto& name = entry.head.name;
      listing.push_back({std::string(name.data(), strnlen(name.data(), name.size())),
                         WallTime(Duration(entry.head.unix_ns))});
      rest = entry.rest;
    }
    co_return listing;
  }

  Task<Status> ChangeSnapshot(AgentOp op, std::string volume, std::string snapshot) {
    ARK_CO_TRY(CheckName(volume));
    ARK_CO_TRY(CheckSnapshotName(snapshot));
    ARK_CO_TRY(co_await AskAgent(shared_.reactor, shared_.ark_dir, op, volume + "@" + snapshot,
                                 kSnapshotLimit));
    co_return Status();
  }

  Task<Result<std::string>> Ask(AgentOp op, std::string body) {
    return AskAgent(shared_.reactor, shared_.ark_dir, op, std::move(body), kOpenLimit);
  }

  Task<Result<PointDescriptor>> Resolve(PointName point) {
    ARK_CO_ASSIGN(const std::string reply, co_await Ask(AgentOp::kOpenPoint, FormatPoint(point)));
    co_return DecodePoint(AsBytes(reply));
  }

  Task<Result<std::unique_ptr<Volume>>> OpenPast(std::string name, PointName point,
                                                 OpenOptions options) {
    ARK_CO_ASSIGN(PointDescriptor resolved, co_await Resolve(point));
    const WallTime time = resolved.time;
    if (point.kind == PointName::Kind::kLatest) {
      point.kind = PointName::Kind::kTime;
      point.time = time;
    }
    PointOptions point_options{.stall_limit = options.stall_limit,
                               .relocate = [this, point] { return Resolve(point); }};
    ARK_CO_ASSIGN(std::unique_ptr<BlockDevice> device,
                  co_await OpenPoint(shared_.reactor, *shared_.network, std::move(resolved),
                                     std::move(point_options)));
    co_return std::unique_ptr<Volume>(
        std::make_unique<OpenVolume>(shared_, std::move(name), std::move(device), time));
  }

  Status LearnMap(std::string_view encoded) {
    ARK_ASSIGN(ClusterMap map, DecodeMap(encoded));
    if (shared_.cluster) {
      shared_.cluster->OfferMap(std::move(map));
    } else {
      shared_.cluster.emplace(
          shared_.reactor, *shared_.network, std::move(map),
          [this] {
            if (!fetching_.running()) fetching_ = FetchMap();
          },
          &shared_.keyring);
      shared_.cluster->UseRdma(OpenRdma(shared_.reactor, shared_.ark_dir));
    }
    return {};
  }

  Task<> FetchMap() {
    const Result<std::string> map = co_await Ask(AgentOp::kMap, std::string());
    // The request that wanted it asks again.
    if (map) std::ignore = LearnMap(*map);
  }

  Shared shared_;
  Task<> fetching_;
};

}  // namespace

std::string DefaultArkDir() {
  const auto variable = [](const char* name) {
    const char* value = std::getenv(name);
    return std::string(value == nullptr ? "" : value);
  };
  if (std::string dir = variable("ARK_DIR"); !dir.empty()) return dir;
  // Where the packages' agent serves.
  std::string shared = "/var/lib/ark";
  const std::string data = variable("XDG_DATA_HOME");
  const std::string home = variable("HOME");
  std::string own = data.empty() ? home + "/.local/share/ark" : data + "/ark";
  const bool member =
      access(own.c_str(), F_OK) != 0 && access((shared + "/cluster.json").c_str(), F_OK) == 0;
  return member || (data.empty() && home.empty()) ? shared : own;
}

std::unique_ptr<Client> Client::Create(Reactor& reactor, const std::string& ark_dir) {
  return CreateClient(reactor, ark_dir, std::make_unique<TcpNetwork>(reactor));
}

std::unique_ptr<Client> CreateClient(Reactor& reactor, const std::string& ark_dir,
                                     std::unique_ptr<Network> network) {
  return std::make_unique<AgentClient>(reactor, ark_dir, std::move(network));
}

}  // namespace ark
