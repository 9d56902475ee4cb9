#include "base/reactor.h"

#include "base/result.h"

namespace ark {

Watch::Watch(Reactor& reactor, int fd, std::function<void(std::uint32_t)> on_events)
    : reactor_(reactor), fd_(fd), on_events_(std::move(on_events)) {
  ARK_CHECK(fd >= 0);
  const auto slot = static_cast<std::size_t>(fd);
  token_ = std::uint64_t{++reactor.serial_} << 32 | slot << 1 | 1;
  if (slot >= reactor.watches_.size()) reactor.watches_.resize(slot + 1);
  ARK_CHECK(reactor.watches_[slot] == nullptr);
  reactor.watches_[slot] = this;
  reactor.Arm(fd, token_);
}

Watch::~Watch() {
  reactor_.watches_[static_cast<std::size_t>(fd_)] = nullptr;
  reactor_.Disarm(fd_, token_);
}

Watch* Reactor::Find(std::uint64_t token) const {
  Watch* watch = watches_[static_cast<std::uint32_t>(token) >> 1];
  return watch != nullptr && watch->token_ == token ? watch : nullptr;
}

void Reactor::Dispatch(std::uint64_t token, std::uint32_t events) {
  if (const Watch* watch = Find(token)) watch->on_events_(events);
}

int Reactor::FdOf(std::uint64_t token) const {
  const Watch* watch = Find(token);
  return watch != nullptr ? watch->fd_ : -1;
}

}  // namespace ark
