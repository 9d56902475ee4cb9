#include "agent/local_volume.h"

#include <fmt/core.h>

#include "agent/parents.h"
#include "base/log.h"
#include "client/backends/backends.h"
#include "proto/history/cluster_history.h"

namespace ark {
namespace {

// 160 ms of a writer at 200 MB/s; the tee's backlog holds more behind it.
constexpr std::uint64_t kRingBytes = 32 * kMiB;
constexpr Duration kDiskLimit = 10s;
constexpr Duration kWriterLimit = 2s;
constexpr Duration kManagerLimit = 500ms;

}  // namespace

LocalVolume::LocalVolume(Host& host, const v1::VolumeRecord& record)
    : host_(host), epoch_line_(host.reactor) {
  Update(record);
}

void LocalVolume::Update(const v1::VolumeRecord& record) {
  if (record.revision() < record_.revision()) return;
  const bool new_settings = SettingsOf(record) != SettingsOf(record_);
  record_ = record;
  if (!record.protect()) {
    // A task may hold on to it a little longer.
    if (protector_) protector_->SetHomes({});
    protector_.reset();
  } else {
    if (!protector_) {
      protector_ = std::make_shared<Protector>(host_.reactor, host_.wall, host_.budget,
                                               static_cast<Surroundings&>(*this),
                                               std::max(record.lanes_size(), 1));
    }
    std::vector<LaneHome> homes;
    for (int lane = 0; lane < record.lanes_size(); ++lane) {
      for (const std::uint32_t store : record.lanes(lane).stores()) {
        homes.push_back({static_cast<std::uint32_t>(lane), StoreId(store)});
      }
    }
    protector_->NoteEpoch(WriterEpoch(record.writer_epoch()));
    protector_->SetHomes(homes);
  }
  if (writer_ && new_settings) {
    writer_->socket->Notify(AgentOp::kSettings, EncodeBody(SettingsOf(record)));
  }
}

void LocalVolume::Connect(AgentSocket& socket, const Lease& lease, bool bulk) {
  if (writer_) Disconnect(*writer_->socket, false);
  writer_ = Writer{&socket, lease, bulk};
  host_.locks.SetConnected(lease.token, true);
}

Result<Fd> LocalVolume::NewRing(const AgentSocket& socket) {
  if (!IsWriter(socket)) return Error(ErrorCode::kFenced, "a newer writer holds the volume");
  if (!protector_) return Error(ErrorCode::kInvalid, "the volume keeps no history");
  ARK_ASSIGN(Fd file, RingMemory::Create(kRingBytes));
  ARK_ASSIGN(RingMemory ring, RingMemory::Map(file));
  protector_->Attach(writer_->lease.epoch, std::move(ring), writer_->bulk);
  return file;
}

Result<Fd> LocalVolume::NewMeter(const AgentSocket& socket) {
  if (!IsWriter(socket)) return Error(ErrorCode::kFenced, "a newer writer holds the volume");
  ARK_ASSIGN(Fd file, CreateMeter());
  ARK_ASSIGN(MeterMapping page, MapMeter(file));
  meter_.Follow(std::move(page));
  return file;
}

bool LocalVolume::Disconnect(const AgentSocket& socket, bool ended) {
  if (!IsWriter(socket)) return false;
  host_.locks.SetConnected(writer_->lease.token, false);
  writer_.reset();
  meter_.Follow(nullptr);
  return protector_ && protector_->Detach(ended);
}

template <typename Call>
Task<Result<StreamPosition>> LocalVolume::CallStore(StoreId store, Call call) {
  const auto found = host_.stores.find(store);
  if (found == host_.stores.end()) {
    co_return Error(ErrorCode::kUnavailable, "the manager has not said where the stores are");
  }
  Host::Store& target = found->second;
  const Task<Result<StreamPosition>> task =
      target.workers.Run([api = target.api, call = std::move(call)] { return call(*api); });
  const Result<StreamPosition> reply = co_await task;
  if (reply) co_return reply;
  Log(LogLevel::kDebug, "volume '{}', {}: {}", record_.name(), target.record.name(),
      reply.error().message());
  co_return reply.error().While(target.record.name());
}

Task<Result<StreamPosition>> LocalVolume::OpenHistory(LaneHome home) {
  return CallStore(home.store, [home, facts = FactsOf(record_, host_.cluster->map().cluster, {})](
                                   StoreApi& api) { return api.Open(facts, home.lane); });
}

Task<Result<StreamPosition>> LocalVolume::Append(LaneHome home, std::uint64_t serial,
                                                 std::vector<SharedBatch> batches) {
  const HistoryKey key{.cluster = host_.cluster->map().cluster, .volume = id(), .lane = home.lane};
  return CallStore(home.store, [key, serial, batches = std::move(batches)](StoreApi& api) {
    if (batches.size() == 1) return api.Append(key, serial, std::span(batches[0].get(), 1));
    std::vector<std::string> copies;
    copies.reserve(batches.size());
    for (const SharedBatch& batch : batches) copies.push_back(*batch);
    return api.Append(key, serial, copies);
  });
}

std::unique_ptr<BlockDevice> LocalVolume::OpenDisk(std::uint64_t size) {
  auto own = BackendOf(host_.reactor, *host_.cluster, PoolOf(id()))
                 ->Open({.volume = id(),
                         .size = size,
                         .has_parent = record_.has_parent(),
                         .guest = false,
                         .stall_limit = kDiskLimit});
  return OverParent(std::move(own), host_, record_, kDiskLimit);
}

Task<Result<std::vector<ByteRange>>> LocalVolume::AskWriter(Stamp since) {
  if (!writer_ || writer_->lease.epoch != since.epoch) {
    co_return Error(ErrorCode::kNotFound, "the writer is not attached");
  }
  ARK_CO_ASSIGN(
      const AgentMessage reply,
      co_await writer_->socket->Call(AgentOp::kChanges, EncodeBody(since.sequence), kWriterLimit));
  co_return DecodeRanges(reply.body);
}

Task<Result<WriterEpoch>> LocalVolume::NewestEpoch() {
  const Result<v1::VolumeAndMap> found =
      co_await host_.GetVolume(id(), std::string(), kManagerLimit);
  if (found) co_return WriterEpoch(found->volume().writer_epoch());
  if (found.Is(ErrorCode::kNotFound)) co_return found.error();
  // Without the manager, the disk itself shows whether a later writer has touched it.
  const WriterEpoch known(record_.writer_epoch());
  const std::unique_ptr<BlockDevice> disk = OpenDisk(kVolumeBytesMax);
  const Stamp later{known.Next(), 0};
  ARK_CO_ASSIGN(const std::vector<ByteRange> changes, co_await disk->ChangedSince(later));
  if (!changes.empty()) co_return found.error();
  co_return known;
}

Task<Result<Surroundings::Fenced>> LocalVolume::FenceDeadWriter() {
  ARK_CO_ASSIGN(const Fenced fenced, co_await TakeEpochFromDeadWriter());
  const std::unique_ptr<Backend> backend = BackendOf(host_.reactor, *host_.cluster, PoolOf(id()));
  ARK_CO_TRY(co_await backend->Fence(id(), fenced.epoch, kDiskLimit));
  co_return fenced;
}

// An epoch without a holder was either released after its last change, or never had any.
Task<Result<Surroundings::Fenced>> LocalVolume::TakeEpochFromDeadWriter() {
  Turnstile::Turn turn(epoch_line_);
  co_await turn.Wait();
  const auto maybe_alive = [this](const v1::VolumeRecord& record) -> Status {
    if (!record.has_holder()) return {};
    if (record.holder().agent() != host_.name) {
      return Error(ErrorCode::kBusy,
                   fmt::format("its writer is on host '{}'", record.holder().agent()));
    }
    if (!host_.locks.IsAlive(record.holder().attachment())) return {};
    return Error(ErrorCode::kBusy, "its writer has not connected to the agent yet");
  };
  ARK_CO_TRY(maybe_alive(record_));
  ARK_CO_ASSIGN(v1::VolumeAndMap found, co_await host_.GetVolume(id(), std::string()));
  ARK_CO_TRY(maybe_alive(found.volume()));
  if (found.volume().has_holder()) {
    v1::AcquireWriterRequest request;
    request.set_id(id().value);
    request.mutable_holder()->set_agent(host_.name);
    request.mutable_holder()->set_attachment(NewRequestId());
    request.set_if_epoch(found.volume().writer_epoch());
    request.set_fence_only(true);
    ARK_CO_ASSIGN(found, co_await host_.Call(manager_rpc::kAcquireWriter, request));
    ARK_CO_TRY(host_.LearnMap(found.map()));
    Log(LogLevel::kInfo, "fenced the dead writer of volume '{}'", record_.name());
  }
  co_return Fenced{WriterEpoch(found.volume().writer_epoch()), found.volume().size()};
}

}  // namespace ark
