#include "tests/sim/fake_network.h"

#include <algorithm>
#include <array>
#include <deque>

namespace ark {
namespace {
constexpr Duration kRetransmitPeriod = 100ms;

Duration Latency(World& world) { return world.Between(10us, world.Chance(0.01) ? 5ms : 200us); }
}  // namespace

// Side 0 opened it.
struct Wires::Pipe {
  struct Side {
    HostId host = -1;
    End* end = nullptr;
    std::deque<Buffer> sent{};  // By this side, and not yet delivered.
    bool closed = false;
    bool silent = false;
    bool corrupt_next = false;
    BootTime held_until{};
  };
  std::array<Side, 2> sides;
};

class Wires::End final : public Stream {
 public:
  End(World& world, World::Process& process, std::shared_ptr<Pipe> pipe, std::size_t side)
      : world_(world),
        pipe_(std::move(pipe)),
        mine_(pipe_->sides.at(side)),
        theirs_(pipe_->sides.at(1 - side)),
        arrival_(process, [this] { Deliver(); }) {
    mine_.host = process.host;
    mine_.end = this;
  }
  End(const End&) = delete;
  End& operator=(const End&) = delete;
  ~End() override {
    mine_.end = nullptr;
    mine_.closed = true;
    // What the kernel had not taken yet is lost.
    if (world_.Chance(0.3)) mine_.sent.resize(world_.Below(mine_.sent.size() + 1));
    if (theirs_.end != nullptr) theirs_.end->Expect();
  }

  void Start(Receiver& receiver) override {
    receiver_ = &receiver;
    Expect();
  }
  void SendCopy(Bytes bytes) override { Send(Buffer::CopyOf(bytes)); }
  void Send(Buffer buffer) override {
    if (buffer.empty() || mine_.closed) return;
    if (mine_.corrupt_next && world_.Chance(0.3)) {
      mine_.corrupt_next = false;
      buffer = Buffer::CopyOf(buffer.bytes());
      buffer.bytes()[world_.Below(buffer.size())] ^= std::byte{1} << world_.Below(8);
      world_.Reached("network: bit flipped");
    }
    mine_.sent.push_back(std::move(buffer));
    if (theirs_.end != nullptr) theirs_.end->Expect();
  }
  std::size_t unsent_bytes() const override { return 0; }
  void ResumeReceiving() override { Expect(); }

  void Expect() {
    if (receiver_ != nullptr && !arrival_.running()) arrival_.Start(Latency(world_));
  }

 private:
  void Deliver() {
    if (theirs_.sent.empty() && (!theirs_.closed || theirs_.silent)) return;
    if (!world_.Hears(theirs_.host, mine_.host) || world_.clock.Now() < theirs_.held_until) {
      arrival_.Start(kRetransmitPeriod);
      return;
    }
    // Often only a part has come.
    std::size_t pieces = world_.Chance(0.2) ? 1 + world_.Below(4) : theirs_.sent.size();
    for (; pieces > 0 && !theirs_.sent.empty(); --pieces) {
      const MutableBytes space = receiver_->ReceiveSpace();
      if (space.empty()) return;
      Buffer& next = theirs_.sent.front();
      const std::size_t length = std::min(space.size(), next.size());
      std::copy_n(next.data(), length, space.data());
      next = next.Slice(length, next.size() - length);
      if (next.empty()) theirs_.sent.pop_front();
      receiver_->OnReceived(length);
    }
    if (!theirs_.sent.empty()) {
      Expect();
    } else if (theirs_.closed && !theirs_.silent) {
      arrival_.Stop();
      std::exchange(receiver_, nullptr)->OnClosed({ErrorCode::kUnavailable, "connection closed"});
    }
  }

  World& world_;
  std::shared_ptr<Pipe> pipe_;
  Pipe::Side& mine_;
  Pipe::Side& theirs_;
  Receiver* receiver_ = nullptr;
  Timer arrival_;
};

class Wires::Port final : public Listener {
 public:
  Port(Wires& wires, World::Process& its_process, std::string address,
       Network::AcceptHandler accept)
      : process(its_process),
        on_accept(std::move(accept)),
        wires_(wires),
        address_(std::move(address)) {
    wires.ports_[address_] = this;
  }
  Port(const Port&) = delete;
  Port& operator=(const Port&) = delete;
  ~Port() override { wires_.ports_.erase(address_); }
  const std::string& address() const override { return address_; }

  World::Process& process;
  Network::AcceptHandler on_accept;

 private:
  Wires& wires_;
  std::string address_;
};

std::vector<std::shared_ptr<Wires::Pipe>> Wires::OpenPipes(HostId from) {
  std::erase_if(pipes_, std::mem_fn(&std::weak_ptr<Pipe>::expired));
  std::vector<std::shared_ptr<Pipe>> open;
  for (const auto& weak : pipes_) {
    const std::shared_ptr<Pipe> pipe = weak.lock();
    if (pipe->sides[0].end != nullptr && pipe->sides[1].end != nullptr &&
        (from == -1 || pipe->sides[0].host == from)) {
      open.push_back(pipe);
    }
  }
  return open;
}

void Wires::ResetOne(HostId from) {
  const auto open = OpenPipes(from);
  if (open.empty()) return;
  for (Pipe::Side& side : open[world_.Below(open.size())]->sides) {
    side.closed = true;
    side.sent.resize(world_.Below(side.sent.size() + 1));
    side.end->Expect();
  }
  world_.Reached("network: connection reset");
}

void Wires::CorruptOne() {
  const auto open = OpenPipes(-1);
  if (!open.empty()) open[world_.Below(open.size())]->sides.at(world_.Below(2)).corrupt_next = true;
}

void Wires::HoldOne(Duration time, HostId from) {
  const auto open = OpenPipes(from);
  if (open.empty()) return;
  open[world_.Below(open.size())]->sides[0].held_until = world_.clock.Now() + time;
  world_.Reached("network: connection delayed");
}

void Wires::HoldAll(Duration time, HostId from) {
  for (const auto& pipe : OpenPipes(from)) pipe->sides[0].held_until = world_.clock.Now() + time;
}

void Wires::Silence(HostId host) {
  for (const auto& pipe : OpenPipes(-1)) {
    for (Pipe::Side& side : pipe->sides) side.silent = side.silent || side.host == host;
  }
}

std::unique_ptr<Stream> FakeNetwork::Connect(const std::string& address) {
  const auto pipe = std::make_shared<Wires::Pipe>();
  wires_.pipes_.push_back(pipe);
  auto end = std::make_unique<Wires::End>(wires_.world_, process_, pipe, 0);
  wires_.dialling_.Spawn(Dial(wires_, pipe, address));
  return end;
}

Task<> FakeNetwork::Dial(Wires& wires, std::shared_ptr<Wires::Pipe> pipe, std::string address) {
  World& world = wires.world_;
  auto& [caller, callee] = pipe->sides;
  for (Duration pause = Latency(world);; pause = kRetransmitPeriod) {
    co_await world.loop.Sleep(pause);
    if (caller.end == nullptr) co_return;
    const auto found = wires.ports_.find(address);
    if (found == wires.ports_.end()) {
      callee.closed = true;
      caller.end->Expect();
      co_return;
    }
    Wires::Port& port = *found->second;
    const HostId host = port.process.host;
    if (!port.process.frozen && world.Hears(caller.host, host) && world.Hears(host, caller.host)) {
      port.on_accept(std::make_unique<Wires::End>(world, port.process, pipe, 1));
      co_return;
    }
  }
}

Result<std::unique_ptr<Listener>> FakeNetwork::Listen(const std::string& address,
                                                      AcceptHandler on_accept) {
  if (wires_.ports_.contains(address)) return Error(ErrorCode::kExists, address + " is in use");
  return std::make_unique<Wires::Port>(wires_, process_, address, std::move(on_accept));
}

}  // namespace ark
