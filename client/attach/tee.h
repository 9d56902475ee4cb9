#pragma once

#include <boost/circular_buffer.hpp>
#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

#include "base/loop.h"
#include "client/block_device.h"
#include "proto/agent/ring.h"

namespace ark {

struct TeeOptions {
  WriterEpoch epoch{};
  // Finished changes that wait for room in the ring, or for an earlier change. With the ring, this
  // rides out an agent that is away for half a second at 250 MiB/s.
  std::uint64_t backlog_bytes_max = 96 * kMiB;
  std::function<void()> ring_doorbell{};
};

// Numbers one writer's changes, sends them to the device, and copies them into the ring.
//
// A change enters the ring once it and all before it are acknowledged, so the ring holds only an
// exact prefix of what the disk has. What cannot be kept or has failed is replaced by one record,
// which waits until all of it has finished: the barrier from which catch-up starts. No call ever
// waits for the ring. The device must already have fenced older writers.
class Tee {
 public:
  Tee(Loop& loop, BlockDevice& device, TeeOptions options);
  Tee(const Tee&) = delete;
  Tee& operator=(const Tee&) = delete;
  ~Tee() = default;

  Task<Status> Write(std::uint64_t offset, Buffer data);
  Task<Status> Zero(ByteRange range);
  // `record` tells the control plane a size. No other change may run at the same time.
  Task<Status> Resize(std::uint64_t size, std::function<Task<Status>(std::uint64_t)> record);

  // While unprotected nothing is kept, and there is no ring.
  void SetProtected(bool protect);
  void AttachRing(RingMemory memory);
  // Tells a reader that may still be there not to take the ring for the whole story.
  void AbandonRing();
  bool has_ring() const { return ring_.has_value(); }

  // The places of all changes after `sequence`, unordered. kOutOfRange if they are forgotten.
  Result<std::vector<ByteRange>> ChangesAfter(std::uint64_t sequence) const;

  // Whether there are finished changes that the ring has no room for.
  bool congested() const { return retry_.running(); }
  // Returns when that is over, or when the reader has taken nothing for `patience`.
  Task<> AwaitRoom(Duration patience);
  Task<> AwaitQuiet();
  // A change was given up that might yet reach the device, so no later state is known.
  bool in_doubt() const { return in_doubt_; }

 private:
  struct Change {
    RingRecord record;
    Buffer data;
    bool finished = false;
  };
  // Changes up to `record.sequence` that will not be in the ring.
  struct Loss {
    RingRecord record;
    BootTime since;
    std::size_t running = 0;
  };
  class Running;

  Task<Status> WriteOne(std::uint64_t offset, Buffer data);
  Task<Status> WriteInPieces(std::uint64_t offset, Buffer data);
  std::uint64_t Submit(RingKind kind, ByteRange range, ByteRange touched, const Buffer& data);
  void Finish(std::uint64_t sequence, const Status& outcome);
  void LoseAll(RingKind why);
  void Publish();
  // False if the ring is full.
  bool PushFinished();
  void ShowWithheld();
  void TrimRing();

  Loop& loop_;
  BlockDevice& device_;
  TeeOptions options_;
  std::optional<RingWriter> ring_;
  bool protect_ = true;
  bool dropping_ = false;  // The backlog overflowed, and the reader has not come back yet.
  bool in_doubt_ = false;
  bool started_ = false;  // The ring has its kStart.
  RingRecord start_;      // Where the backlog, or the loss before it, begins.
  std::optional<Loss> loss_;
  boost::circular_buffer<Change> backlog_;  // Unlike a deque, it allocates only to grow.
  std::uint64_t backlog_bytes_ = 0;
  std::uint64_t last_sequence_ = 0;
  BootTime last_submitted_;
  std::size_t running_ = 0;
  // The places of the changes that end with `last_sequence_`.
  boost::circular_buffer<ByteRange> recent_;
  BootTime last_pushed_;  // Kept only while congested.
  std::uint64_t pushed_at_trim_ = 0;
  WaitQueue progress_;
  Timer retry_;
  Timer trim_;
};

}  // namespace ark
