#include "client/attach/restored.h"

#include "base/tcp.h"
#include "client/restoring/restoring_device.h"
#include "client/restoring/stored_parent.h"
#include "proto/agent/socket.h"

namespace ark {
namespace {

constexpr Duration kAskLimit = 15s;

Task<Result<PointDescriptor>> Locate(Reactor& reactor, std::string ark_dir, VolumeId volume) {
  ARK_CO_ASSIGN(const std::string reply, co_await AskAgent(reactor, ark_dir, AgentOp::kParent,
                                                           EncodeBody(volume), kAskLimit));
  co_return DecodePoint(AsBytes(reply));
}

Task<bool> IsFilled(Reactor& reactor, std::string ark_dir, VolumeId volume) {
  const Result<std::string> reply =
      co_await AskAgent(reactor, ark_dir, AgentOp::kFilled, EncodeBody(volume), kAskLimit);
  co_return reply == EncodeBody(std::uint64_t{1});
}

}  // namespace

std::unique_ptr<BlockDevice> OverParent(std::unique_ptr<BlockDevice> own, Reactor& reactor,
                                        const std::string& ark_dir, const VolumeInfo& info,
                                        Duration stall_limit) {
  if (info.parent_size == 0) return own;
  const VolumeId volume = info.lease.volume;
  const bool writer = info.lease.epoch != WriterEpoch();
  const auto locate = [&reactor, ark_dir, volume] { return Locate(reactor, ark_dir, volume); };
  const auto network = std::make_shared<TcpNetwork>(reactor);
  return OpenRestoring(
      reactor, std::move(own),
      {.parent_size = info.parent_size,
       .eager = writer,
       .copy_on_read = writer,
       .stall_limit = stall_limit,
       .open_parent = [&reactor, network,
                       locate] { return OpenStoredParent(reactor, *network, locate); },
       .is_filled = [&reactor, ark_dir, volume] { return IsFilled(reactor, ark_dir, volume); }});
}

}  // namespace ark
