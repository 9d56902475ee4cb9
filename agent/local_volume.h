#pragma once

#include <memory>
#include <optional>

#include "agent/history/protector.h"
#include "agent/host.h"
#include "proto/agent/meter.h"
#include "proto/agent/socket.h"

namespace ark {

// A volume that this agent looks after: the manager's record of it, its writer if that is
// connected here, and the protector of its history with the real cluster as its surroundings.
class LocalVolume final : private Surroundings {
 public:
  LocalVolume(Host& host, const v1::VolumeRecord& record);

  // Ignores a record older than the one it has.
  void Update(const v1::VolumeRecord& record);
  const v1::VolumeRecord& record() const { return record_; }
  // Null while protection is off. Hold it for as long as one of its tasks runs.
  const std::shared_ptr<Protector>& protector() const { return protector_; }

  // These name the writer by its socket, and do nothing for one that has been replaced.
  void Connect(AgentSocket& socket, const Lease& lease, bool bulk);
  Result<Fd> NewRing(const AgentSocket& socket);
  Result<Fd> NewMeter(const AgentSocket& socket);
  // `ended` says that the writer will submit nothing more. Returns whether the epoch was sealed.
  bool Disconnect(const AgentSocket& socket, bool ended);
  bool IsWriter(const AgentSocket& socket) const { return writer_ && writer_->socket == &socket; }
  bool connected() const { return writer_.has_value(); }
  MeterReader& meter() { return meter_; }

  // Taken by whoever may raise the writer epoch, so that a catch-up does not race a real writer.
  Turnstile& epoch_line() { return epoch_line_; }

 private:
  struct Writer {
    AgentSocket* socket;
    Lease lease;
    bool bulk;
  };

  Task<Result<StreamPosition>> OpenHistory(LaneHome home) override;
  Task<Result<StreamPosition>> Append(LaneHome home, std::uint64_t serial,
                                      std::vector<SharedBatch> batches) override;
  std::unique_ptr<BlockDevice> OpenDisk(std::uint64_t size) override;
  Task<Result<std::vector<ByteRange>>> AskWriter(Stamp since) override;
  Task<Result<WriterEpoch>> NewestEpoch() override;
  Task<Result<Fenced>> FenceDeadWriter() override;

  template <typename Call>
  Task<Result<StreamPosition>> CallStore(StoreId store, Call call);
  Task<Result<Fenced>> TakeEpochFromDeadWriter();
  VolumeId id() const { return VolumeId(record_.id()); }

  Host& host_;
  v1::VolumeRecord record_;
  std::optional<Writer> writer_;
  MeterReader meter_;
  Turnstile epoch_line_;
  std::shared_ptr<Protector> protector_;
};

}  // namespace ark
