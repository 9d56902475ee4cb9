#pragma once

#include <map>
#include <memory>
#include <vector>

#include "base/network.h"
#include "tests/sim/world.h"

namespace ark {

// The wires of a World. Like TCP, a connection delivers a prefix of what was sent, in order; while
// its hosts cannot hear each other it holds the bytes; and what was sent before a close may still
// arrive long after.
class Wires {
 public:
  explicit Wires(World& world) : world_(world) {}

  // Each acts on one connection, chosen at random among those that `from` opened (-1: anyone).
  void ResetOne(HostId from = -1);
  void CorruptOne();
  // Holds what the opener sends from now on.
  void HoldOne(Duration time, HostId from = -1);
  // The same for all of its open connections, but not for those that it opens later.
  void HoldAll(Duration time, HostId from);
  // The host's connections end without a word, once its process is destroyed.
  void Silence(HostId host);

 private:
  friend class FakeNetwork;
  struct Pipe;
  class End;
  class Port;

  std::vector<std::shared_ptr<Pipe>> OpenPipes(HostId from);

  World& world_;
  std::map<std::string, Port*> ports_;
  std::vector<std::weak_ptr<Pipe>> pipes_;
  TaskScope dialling_;
};

// One process's access to the wires. An address is any text.
class FakeNetwork final : public Network {
 public:
  FakeNetwork(Wires& wires, World::Process& process) : wires_(wires), process_(process) {}
  std::unique_ptr<Stream> Connect(const std::string& address) override;
  Result<std::unique_ptr<Listener>> Listen(const std::string& address,
                                           AcceptHandler on_accept) override;

 private:
  static Task<> Dial(Wires& wires, std::shared_ptr<Wires::Pipe> pipe, std::string address);

  Wires& wires_;
  World::Process& process_;
};

}  // namespace ark
