#pragma once

// libark for nbdkit, which gives each request a thread and expects it to block.

#include <ark/ark.h>

#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <thread>

#include "base/fd.h"
#include "base/result.h"

namespace ark::gateway {

// One client of libark's, and the thread that polls it. Safe on any thread.
class Hub {
 public:
  using Request = std::function<void(ark_client*, ark_callback*, void* context)>;

  static Result<std::shared_ptr<Hub>> Create(const std::string& ark_dir);
  Hub() = default;
  Hub(const Hub&) = delete;
  Hub& operator=(const Hub&) = delete;
  ~Hub();

  // Makes one request and waits for it. Those of other threads run meanwhile.
  Status Run(const Request& request);

 private:
  void Pump();

  std::mutex mutex_;  // For the client.
  ark_client* client_ = nullptr;
  Fd stop_;
  std::thread pump_;
};

// One open volume or point. Safe on any thread.
class Disk {
 public:
  using Request = std::function<void(ark_volume*, ark_callback*, void* context)>;

  static Result<std::shared_ptr<Disk>> Open(std::shared_ptr<Hub> hub, const std::string& name);
  Disk() = default;
  Disk(const Disk&) = delete;
  Disk& operator=(const Disk&) = delete;
  ~Disk();

  // As they were at the open: NBD cannot tell a client of a new size.
  std::uint64_t id() const { return id_; }
  std::uint64_t size() const { return size_; }

  Status Run(const Request& request);

 private:
  std::shared_ptr<Hub> hub_;
  ark_volume* volume_ = nullptr;
  std::uint64_t id_ = 0;
  std::uint64_t size_ = 0;
};

}  // namespace ark::gateway
