#pragma once

// libark for nbdkit, which gives each request a thread and expects it to block.

#include <ark/ark.h>

#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <thread>

#include "base/fd.h"

namespace ark::gateway {

struct Outcome {
  int error = 0;  // A positive errno.
  std::string message{};
  explicit operator bool() const { return error == 0; }
};

// One open volume or point, with a client and a polling thread of its own. Safe on any thread.
class Disk {
 public:
  using Request = std::function<void(ark_volume*, ark_callback*, void* context)>;

  static Outcome Open(const std::string& ark_dir, const std::string& name,
                      std::shared_ptr<Disk>& opened);
  Disk() = default;
  Disk(const Disk&) = delete;
  Disk& operator=(const Disk&) = delete;
  ~Disk();

  // As they were at the open: NBD cannot tell a client of a new size.
  std::uint64_t id() const { return id_; }
  std::uint64_t size() const { return size_; }

  // Makes one request and waits for it. Those of other threads run meanwhile.
  Outcome Run(const Request& request);

 private:
  void Pump();

  std::mutex mutex_;  // For the client.
  ark_client* client_ = nullptr;
  ark_volume* volume_ = nullptr;
  std::uint64_t id_ = 0;
  std::uint64_t size_ = 0;
  Fd stop_;
  std::thread pump_;
};

}  // namespace ark::gateway
