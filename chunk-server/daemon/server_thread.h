#pragma once

#include <future>
#include <memory>
#include <optional>
#include <string>
#include <thread>

#include "base/uring/device_file.h"
#include "chunk-server/daemon/tuning.h"
#include "chunk-server/replication/chunk_server.h"

namespace ark {

class ManagerClient;

// Serves one share of a device, with a reactor, an engine, a port and a link to the manager of its
// own. Its methods are called on one other thread, in the order in which they are listed.
class ServerThread {
 public:
  struct Options {
    ByteRange share{};
    bool format = false;
    std::string address{};
    std::optional<std::string> fallback_address{};
    std::optional<unsigned> cpu{};
    Duration spin{};
    std::optional<MemoryPlan> memory{};
    std::string ark_dir{};  // For the host's choice of RDMA. May be empty.
  };
  struct Offer {
    std::string address;
    std::uint64_t capacity_bytes = 0;
    std::string rdma_address;
  };

  // Begins to recover the share. The file must outlive this.
  ServerThread(const DeviceFile& file, Options options);
  ServerThread(const ServerThread&) = delete;
  ServerThread& operator=(const ServerThread&) = delete;

  Result<Offer> WaitUntilRecovered();
  // `on_refused` is called, on any thread, if the manager disowns the server.
  void Serve(ManagerClient& manager, ChunkServer::Identity identity,
             std::function<void(const Error&)> on_refused);
  // Hangs up on the manager, which then gives its groups to others. It serves on meanwhile.
  void Withdraw();
  // Stops serving. The result is ready once the device holds the proof of every change.
  std::future<void> Stop();
  // Waits for the device.
  ~ServerThread();

 private:
  class Parts;
  void Run(const DeviceFile& file, const Options& options);

  std::promise<Result<Offer>> recovered_;
  std::promise<void> stopped_;
  Parts* parts_ = nullptr;  // On the thread's stack, from a successful recovery to destruction.
  std::thread thread_;
};

}  // namespace ark
