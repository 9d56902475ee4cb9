#include "rdma/events.h"

#include <fcntl.h>

#include <cerrno>

namespace ark::rdma {

Result<std::shared_ptr<Events>> Events::Open(Reactor& reactor) {
  ARK_TRY(LoadLibrary());
  Owned<rdma_event_channel> channel(Lib().create_event_channel());
  if (channel == nullptr && (errno == ENODEV || errno == ENOENT || errno == ENOSYS)) {
    return Error(ErrorCode::kUnsupported, "there is no RDMA device, or no /dev/infiniband/rdma_cm");
  }
  if (channel == nullptr || fcntl(channel->fd, F_SETFL, O_NONBLOCK) != 0) {
    return Error::FromErrno(errno, "opening /dev/infiniband/rdma_cm");
  }
  return std::make_shared<Events>(reactor, std::move(channel));
}

Events::Events(Reactor& reactor, Owned<rdma_event_channel> channel)
    : reactor_(reactor),
      channel_(std::move(channel)),
      watch_(reactor, channel_->fd, [this](std::uint32_t) { Dispatch(); }) {}

Result<Owned<rdma_cm_id>> Events::NewId(Handler& handler) {
  rdma_cm_id* id = nullptr;
  if (Lib().create_id(channel_.get(), &id, &handler, RDMA_PS_TCP) != 0) {
    return Error::FromErrno(errno, "creating an RDMA identifier");
  }
  return Owned<rdma_cm_id>(id);
}

void Events::Dispatch() {
  for (rdma_cm_event* next = nullptr; Lib().get_cm_event(channel_.get(), &next) == 0;) {
    Event event{.type = next->event, .status = next->status, .id = next->id};
    // NOLINTNEXTLINE(cppcoreguidelines-pro-type-union-access): all our ids are connections.
    if (const rdma_conn_param& given = next->param.conn; given.private_data != nullptr) {
      event.private_data.assign(static_cast<const char*>(given.private_data),
                                given.private_data_len);
    }
    // First, since destroying an id waits for it. A request's id has its listener's context.
    Lib().ack_cm_event(next);
    static_cast<Handler*>(event.id->context)->OnEvent(event);
  }
}

}  // namespace ark::rdma
