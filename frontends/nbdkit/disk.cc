#include "frontends/nbdkit/disk.h"

#include <poll.h>
#include <sys/eventfd.h>

#include <array>
#include <cerrno>
#include <condition_variable>
#include <optional>

namespace ark::gateway {
namespace {

struct Waiter {
  std::condition_variable finished;
  std::optional<Outcome> outcome;
};

// Runs under the disk's mutex, so the waiter cannot leave before it returns.
void OnDone(void* context, int result, const char* message) {
  auto& waiter = *static_cast<Waiter*>(context);
  waiter.outcome = Outcome{-result, message};
  waiter.finished.notify_one();
}

}  // namespace

Outcome Disk::Open(const std::string& ark_dir, const std::string& name,
                   std::shared_ptr<Disk>& opened) {
  auto disk = std::make_shared<Disk>();
  disk->stop_ = Fd(eventfd(0, EFD_CLOEXEC));
  if (!disk->stop_.valid()) return {errno, "cannot create an eventfd"};
  const ark_client_options options{.struct_size = sizeof options, .directory = ark_dir.c_str()};
  if (const int result = ark_client_create(&options, &disk->client_); result < 0) {
    return {-result, "cannot create an Ark client"};
  }
  const int result =
      ark_open(disk->client_, name.c_str(), nullptr, &disk->volume_, nullptr, nullptr);
  if (result < 0) return {-result, ark_last_error(disk->client_)};
  disk->id_ = ark_id(disk->volume_);
  disk->size_ = ark_size(disk->volume_);
  disk->pump_ = std::thread(&Disk::Pump, disk.get());
  opened = std::move(disk);
  return {};
}

Disk::~Disk() {
  if (pump_.joinable()) {
    eventfd_write(stop_.get(), 1);
    pump_.join();
  }
  if (volume_ != nullptr) ark_close(volume_, nullptr, nullptr);
  ark_client_destroy(client_);
}

Outcome Disk::Run(const Request& request) {
  Waiter waiter;
  std::unique_lock lock(mutex_);
  request(volume_, OnDone, &waiter);
  ark_submit(client_);
  while (!waiter.outcome) waiter.finished.wait(lock);
  return std::move(*waiter.outcome);
}

void Disk::Pump() {
  std::array<pollfd, 2> watched{{{stop_.get(), POLLIN}, {ark_client_fd(client_), POLLIN}}};
  while (poll(watched.data(), watched.size(), -1) < 0 || watched[0].revents == 0) {
    const std::lock_guard lock(mutex_);
    ark_poll(client_, 0);
  }
}

}  // namespace ark::gateway
