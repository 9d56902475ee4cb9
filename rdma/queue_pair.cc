#include "rdma/queue_pair.h"

#include <arpa/inet.h>
#include <fcntl.h>
#include <sys/mman.h>

#include <cerrno>

namespace ark::rdma {
namespace {

constexpr std::size_t kMemoryBytes =
    std::size_t{QueuePair::kReceiveSlots + QueuePair::kSendSlots} * Terms::kMessageBytes;
constexpr std::uint32_t kSendsMax = QueuePair::kSendSlots + Terms::kEmptiesMax + 1;

}  // namespace

Result<std::unique_ptr<QueuePair>> QueuePair::Create(Reactor& reactor, rdma_cm_id& id,
                                                     std::function<void()> on_completions) {
  auto pair = std::make_unique<QueuePair>(id);
  void* memory =
      mmap(nullptr, kMemoryBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) return Error::FromErrno(errno, "allocating RDMA buffers");
  pair->memory_ = static_cast<std::byte*>(memory);
  // Or every fork of the program would copy it.
  madvise(memory, kMemoryBytes, MADV_DONTFORK);
  pair->region_.reset(Lib().reg_mr(id.pd, memory, kMemoryBytes, IBV_ACCESS_LOCAL_WRITE));
  if (pair->region_ == nullptr) {
    return Error::FromErrno(errno, "registering RDMA buffers (see 'ulimit -l')");
  }
  pair->channel_.reset(Lib().create_comp_channel(id.verbs));
  if (pair->channel_ == nullptr || fcntl(pair->channel_->fd, F_SETFL, O_NONBLOCK) != 0) {
    return Error::FromErrno(errno, "creating an RDMA completion channel");
  }
  pair->completions_.reset(
      Lib().create_cq(id.verbs, kSendsMax + kReceiveSlots, nullptr, pair->channel_.get(), 0));
  if (pair->completions_ == nullptr || ibv_req_notify_cq(pair->completions_.get(), 0) != 0) {
    return Error::FromErrno(errno, "creating an RDMA completion queue");
  }
  ibv_qp_init_attr shape{.send_cq = pair->completions_.get(),
                         .recv_cq = pair->completions_.get(),
                         .cap = {.max_send_wr = kSendsMax,
                                 .max_recv_wr = kReceiveSlots,
                                 .max_send_sge = 1,
                                 .max_recv_sge = 1},
                         .qp_type = IBV_QPT_RC,
                         .sq_sig_all = 1};
  if (Lib().create_qp(&id, id.pd, &shape) != 0) {
    return Error::FromErrno(errno, "creating an RDMA queue pair");
  }
  for (std::uint32_t index = 0; index < kReceiveSlots; ++index) ARK_TRY(pair->PostReceive(index));
  pair->on_completions_ = std::move(on_completions);
  pair->watch_.emplace(reactor, pair->channel_->fd,
                       [self = pair.get()](std::uint32_t) { self->OnReadable(); });
  return pair;
}

// The device lets go of the memory before it is unmapped.
QueuePair::~QueuePair() {
  if (id_.qp != nullptr) Lib().destroy_qp(&id_);
  region_.reset();
  if (memory_ != nullptr) munmap(memory_, kMemoryBytes);
}

MutableBytes QueuePair::ReceiveSlot(std::uint32_t index) const {
  return {memory_ + std::size_t{index} * Terms::kMessageBytes, Terms::kMessageBytes};
}

Status QueuePair::PostReceive(std::uint32_t index) {
  ibv_sge piece{reinterpret_cast<std::uintptr_t>(ReceiveSlot(index).data()), Terms::kMessageBytes,
                region_->lkey};
  ibv_recv_wr request{.wr_id = index, .sg_list = &piece, .num_sge = 1};
  ibv_recv_wr* refused = nullptr;
  const int failure = ibv_post_recv(id_.qp, &request, &refused);
  return failure == 0 ? Status() : Error::FromErrno(failure, "posting an RDMA receive");
}

Status QueuePair::PostSend(Bytes message, std::uint32_t credits) {
  ibv_sge piece{reinterpret_cast<std::uintptr_t>(message.data()),
                static_cast<std::uint32_t>(message.size()), region_->lkey};
  ibv_send_wr request{.wr_id = message.empty() ? kSentEmpty : kSentData,
                      .sg_list = &piece,
                      .num_sge = message.empty() ? 0 : 1,
                      .opcode = IBV_WR_SEND_WITH_IMM};
  request.imm_data = htonl(credits);  // NOLINT(cppcoreguidelines-pro-type-union-access): a send's.
  return Post(request);
}

// A write of nothing needs no key.
Status QueuePair::PostProbe() {
  ibv_send_wr request{.wr_id = kSentProbe, .opcode = IBV_WR_RDMA_WRITE};
  return Post(request);
}

Status QueuePair::Post(ibv_send_wr& request) {
  ibv_send_wr* refused = nullptr;
  const int failure = ibv_post_send(id_.qp, &request, &refused);
  return failure == 0 ? Status() : Error::FromErrno(failure, "posting an RDMA send");
}

Result<std::span<ibv_wc>> QueuePair::Poll(std::span<ibv_wc> room) {
  const int count = ibv_poll_cq(completions_.get(), static_cast<int>(room.size()), room.data());
  if (count < 0) return Error(ErrorCode::kIo, "the RDMA completion queue has failed");
  return room.first(static_cast<std::size_t>(count));
}

// It is armed only after its event was read, so there is never a second one waiting.
void QueuePair::OnReadable() {
  ibv_cq* queue = nullptr;
  void* context = nullptr;
  if (Lib().get_cq_event(channel_.get(), &queue, &context) != 0) return;
  Lib().ack_cq_events(queue, 1);
  ibv_req_notify_cq(queue, 0);
  on_completions_();
}

}  // namespace ark::rdma
