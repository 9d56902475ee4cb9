#include "proto/dialer.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/log.h"

namespace ark {
namespace {

constexpr Duration kPauseMin = 1s;
constexpr Duration kPauseMax = 60s;
// A link that answers pings but fails under load costs a wait each time, so the pause goes on
// growing until a connection has lasted this long.
constexpr Duration kProvenAfter = 300s;
constexpr std::string_view kNoteHead = "transport 1\n";

}  // namespace

std::string EncodeTransportNote(std::string_view transport, std::string_view caller,
                                std::string_view reason) {
  return fmt::format("{}{}\n{}\n{}", kNoteHead, transport, caller, reason);
}

std::optional<TransportUse> DecodeTransportNote(std::string_view note) {
  if (!note.starts_with(kNoteHead)) return std::nullopt;
  note.remove_prefix(kNoteHead.size());
  const auto take_line = [&note] {
    const std::string_view line = note.substr(0, note.find('\n'));
    note.remove_prefix(std::min(line.size() + 1, note.size()));
    return std::string(line.substr(0, TransportUse::kTextBytesMax));
  };
  TransportUse use{.transport = take_line(), .connections = 1};
  use.peers.push_back(take_line());
  use.reason = take_line();
  if (use.transport != "rdma" && use.transport != "tcp" && use.transport != "none") {
    return std::nullopt;
  }
  return use;
}

Dialer::Dialer(Loop& loop, Network& tcp, std::shared_ptr<RdmaAccess> rdma, Dial dial,
               std::function<void()> on_mended)
    : loop_(loop),
      tcp_(tcp),
      rdma_(std::move(rdma)),
      dial_(std::move(dial)),
      on_mended_(std::move(on_mended)) {}

std::unique_ptr<Caller> Dialer::Redial(const Server& server, const Caller* last) {
  if (rdma_ == nullptr) return dial_(tcp_, server.address, {});
  if (on_rdma_ && last != nullptr && !last->refused() && failure_.empty()) {
    failure_ = last->cause();
    Log(LogLevel::kWarning, "RDMA to server {} failed: {}; {}", server.id.value, failure_,
        rdma_->fallback ? "falling back to TCP" : "waiting for it, since fallback is off");
    if (last->greeted() && loop_.Now() - dialed_ >= kProvenAfter) pause_ = {};
    mending_ = AwaitMending(server);
  }
  dialed_ = loop_.Now();
  on_rdma_ = !rdma_->fallback || (failure_.empty() && !server.rdma_address.empty());
  if (on_rdma_) return DialRdma(server);
  const std::string reason =
      failure_.empty() ? "the server offers no RDMA" : "RDMA failed: " + failure_;
  return dial_(tcp_, server.address, EncodeTransportNote("tcp", rdma_->caller, reason));
}

void Dialer::Forget() {
  on_rdma_ = false;
  failure_.clear();
  mending_ = {};
}

std::unique_ptr<Caller> Dialer::DialRdma(const Server& server) {
  return dial_(*rdma_->network, server.rdma_address,
               EncodeTransportNote("rdma", rdma_->caller, "both ends are set up for it"));
}

Task<> Dialer::AwaitMending(Server server) {
  // It carries nothing but its hello, from which the status learns that this caller is stuck.
  std::unique_ptr<Caller> complaint;
  for (bool mended = false; !mended;) {
    if (!rdma_->fallback && (complaint == nullptr || complaint->broken())) {
      const std::string reason = "fallback is off, and RDMA failed: " + failure_;
      complaint = dial_(tcp_, server.address, EncodeTransportNote("none", rdma_->caller, reason));
    }
    pause_ = rdma_->fallback ? std::clamp(2 * pause_, kPauseMin, kPauseMax) : kPauseMin;
    co_await loop_.Sleep(pause_);
    const std::unique_ptr<Caller> probe = DialRdma(server);
    const Result<Frame> pong = co_await probe->Call({.op = Op::kPing});
    mended = pong.has_value();
  }
  failure_.clear();
  Log(LogLevel::kInfo, "RDMA to server {} works again", server.id.value);
  if (!on_rdma_) on_mended_();
}

}  // namespace ark
