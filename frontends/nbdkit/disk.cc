#include "frontends/nbdkit/disk.h"

#include <poll.h>
#include <sys/eventfd.h>

#include <array>
#include <cerrno>
#include <condition_variable>
#include <optional>
#include <tuple>

namespace ark::gateway {
namespace {

struct Waiter {
  std::condition_variable finished;
  std::optional<Status> outcome;
};

// Runs under the hub's mutex, so the waiter cannot leave before it returns.
void OnDone(void* context, int result, const char* message) {
  auto& waiter = *static_cast<Waiter*>(context);
  waiter.outcome = result == 0 ? Status() : Error(Error::FromErrno(-result, "").code(), message);
  waiter.finished.notify_one();
}

}  // namespace

Result<std::shared_ptr<Hub>> Hub::Create(const std::string& ark_dir) {
  auto hub = std::make_shared<Hub>();
  hub->stop_ = Fd(eventfd(0, EFD_CLOEXEC));
  if (!hub->stop_.valid()) return Error::FromErrno(errno, "cannot create an eventfd");
  const ark_client_options options{.struct_size = sizeof options, .directory = ark_dir.c_str()};
  if (const int result = ark_client_create(&options, &hub->client_); result < 0) {
    return Error::FromErrno(-result, "cannot create an Ark client");
  }
  hub->pump_ = std::thread(&Hub::Pump, hub.get());
  return hub;
}

Hub::~Hub() {
  if (pump_.joinable()) {
    eventfd_write(stop_.get(), 1);
    pump_.join();
  }
  ark_client_destroy(client_);
}

Status Hub::Run(const Request& request) {
  Waiter waiter;
  std::unique_lock lock(mutex_);
  request(client_, OnDone, &waiter);
  ark_submit(client_);
  while (!waiter.outcome) waiter.finished.wait(lock);
  return std::move(*waiter.outcome);
}

void Hub::Pump() {
  std::array<pollfd, 2> watched{{{stop_.get(), POLLIN}, {ark_client_fd(client_), POLLIN}}};
  while (poll(watched.data(), watched.size(), -1) < 0 || watched[0].revents == 0) {
    const std::lock_guard lock(mutex_);
    ark_poll(client_, 0);
  }
}

Result<std::shared_ptr<Disk>> Disk::Open(std::shared_ptr<Hub> hub, const std::string& name) {
  auto disk = std::make_shared<Disk>();
  disk->hub_ = std::move(hub);
  ARK_TRY(disk->hub_->Run([&](ark_client* client, ark_callback* done, void* context) {
    ark_open(client, name.c_str(), nullptr, &disk->volume_, done, context);
  }));
  // Nothing changes a volume that has no request.
  disk->id_ = ark_id(disk->volume_);
  disk->size_ = ark_size(disk->volume_);
  return disk;
}

Disk::~Disk() {
  if (volume_ != nullptr) std::ignore = Run(ark_close);
}

Status Disk::Run(const Request& request) {
  return hub_->Run([&](ark_client* /*client*/, ark_callback* done, void* context) {
    request(volume_, done, context);
  });
}

}  // namespace ark::gateway
