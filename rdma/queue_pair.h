#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>

#include "base/reactor.h"
#include "rdma/library.h"
#include "rdma/terms.h"

namespace ark::rdma {

// One connection's queues and registered memory. The peer gets no key to that memory: it can only
// send into the slots that are posted for it.
class QueuePair {
 public:
  static constexpr std::uint32_t kReceiveSlots = Terms::kCredits + Terms::kEmptiesMax;
  static constexpr std::uint32_t kSendSlots = Terms::kCredits;
  // A completion's wr_id is the index of a receive slot, or one of these.
  static constexpr std::uint64_t kSentData = kReceiveSlots;
  static constexpr std::uint64_t kSentEmpty = kSentData + 1;
  static constexpr std::uint64_t kSentProbe = kSentData + 2;

  // Posts every receive slot. `on_completions` is called from the loop. `id` outlives the result.
  static Result<std::unique_ptr<QueuePair>> Create(Reactor& reactor, rdma_cm_id& id,
                                                   std::function<void()> on_completions);
  explicit QueuePair(rdma_cm_id& id) : id_(id) {}
  QueuePair(const QueuePair&) = delete;
  QueuePair& operator=(const QueuePair&) = delete;
  ~QueuePair();

  MutableBytes ReceiveSlot(std::uint32_t index) const;
  MutableBytes SendSlot(std::uint32_t index) const { return ReceiveSlot(kReceiveSlots + index); }

  Status PostReceive(std::uint32_t index);
  // `message` is the start of a send slot, or empty. At most Terms::kEmptiesMax may be outstanding.
  Status PostSend(Bytes message, std::uint32_t credits);
  // Fails in the end unless the peer's device answers. Its program sees nothing. One at a time.
  Status PostProbe();
  // The part of `room` that was filled.
  Result<std::span<ibv_wc>> Poll(std::span<ibv_wc> room);

 private:
  Status Post(ibv_send_wr& request);
  void OnReadable();

  rdma_cm_id& id_;
  std::function<void()> on_completions_;
  std::byte* memory_ = nullptr;
  Owned<ibv_mr> region_;
  Owned<ibv_comp_channel> channel_;
  Owned<ibv_cq> completions_;
  std::optional<Watch> watch_;
};

}  // namespace ark::rdma
