#pragma once

#include <memory>
#include <string>

#include "chunk-server/replication/chunk_server.h"
#include "tests/sim/control.h"
#include "tests/sim/fake_disk.h"
#include "tests/sim/fake_network.h"

namespace ark {

// A host with one device, and the chunk server that runs on it: the production engine and
// replication, started and linked to the manager as ark-chunk does it.
class Node {
 public:
  Node(World& world, Wires& wires, Control& control, HostId its_host, std::uint64_t disk_bytes);
  Node(const Node&) = delete;
  Node& operator=(const Node&) = delete;
  ~Node();

  // Each does nothing if it is already so.
  void Start();
  void Kill();
  void CutPower();
  void Freeze(bool frozen);

  // The manager has a new state.
  void Notify();
  bool running() const { return daemon_ != nullptr; }
  // Running, and able to finish what it writes.
  bool Works();
  // Null until it has recovered and registered.
  ChunkServer* server();
  Engine* engine();

  const HostId host;
  FakeMedium medium;
  ServerId id{};  // Once it has registered.
  DeviceId device{};

 private:
  struct Daemon;

  World& world_;
  Wires& wires_;
  Control& control_;
  bool formatted_ = false;
  std::unique_ptr<Daemon> daemon_;
};

}  // namespace ark
