#pragma once

// The unix socket between libark and the host's agent; see docs/formats/agent-socket.md.

#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <optional>
#include <string>

#include "base/fd.h"
#include "base/reactor.h"
#include "base/result.h"
#include "base/units.h"

namespace ark {

// The structs are in messages.h.
enum class AgentOp : std::uint8_t {
  kOpen = 1,       // A name -> VolumeInfo, cluster map.
  kOpenPoint = 2,  // VOLUME@WHEN -> a PointDescriptor.
  kCreate = 3,     // A size, a name.
  kMap = 4,        // -> cluster map.
  kSync = 5,       // SyncRequest, a name -> SyncReply, a reason.
  kActivate = 6,   // ActivateRequest -> VolumeInfo, cluster map; with a new lease, its lock.
  // These concern the volume that the connection has activated.
  kRing = 7,         // VersionRange -> the descriptor of a new ring.
  kDoorbell = 8,     // No reply.
  kResize = 9,       // A size.
  kDeactivate = 10,  // 1 if no change can still arrive at a chunk server, otherwise 0.
  kMeter = 11,       // -> the descriptor of a new meter.
  // Any connection may ask these.
  kListVolumes = 16,     // -> ListedName[].
  kListSnapshots = 17,   // A name -> ListedName[].
  kCreateSnapshot = 18,  // VOLUME@SNAPSHOT.
  kRemoveSnapshot = 19,  // The same.
  kTicket = 20,          // A Lease -> a ticket, or nothing if the cluster wants none.
  kPoolAccess = 27,      // A Lease -> what opens the volume in a pool outside Ark.
  // These concern a restored volume, on any connection.
  kParent = 24,  // A VolumeId -> the PointDescriptor of its parent.
  kFilled = 25,  // A VolumeId -> 1 once it needs its parent no more, otherwise 0.
  // From the agent.
  kSettings = 32,  // Settings. No reply.
  kChanges = 33,   // A sequence -> ByteRange[], covering every change after it.
  // These concern grants; see grants.h and preview.h.
  kGrant = 40,       // A GrantChange, one grant.
  kListGrants = 41,  // -> all grants, or to their holder, its own as one.
  kPreview = 42,     // 1 if it is to be written, otherwise 0; VOLUME or VOLUME@WHEN -> Preview.
  kOnBehalf = 43,    // Behalf, a request's body -> what that process would be answered.
};

struct AgentHeader {
  static constexpr std::uint32_t kMagic = 0x414b5241;  // "ARKA"
  static constexpr std::uint16_t kVersion = 1;
  static constexpr std::uint8_t kReply = 1;
  static constexpr std::uint8_t kHasDescriptor = 2;

  std::uint32_t magic = kMagic;
  std::uint16_t version = kVersion;
  AgentOp op{};
  std::uint8_t flags = 0;
  std::uint32_t id = 0;  // Echoed in the reply.
  std::uint32_t body_bytes = 0;
  std::uint16_t status = 0;  // In a reply: 0, or an ErrorCode whose message is the body.
  // The newest version that the sender speaks, if that is above the message's own.
  std::uint16_t newest_version = 0;
};
static_assert(sizeof(AgentHeader) == 20);

// The longest message from an agent is a cluster map.
inline constexpr std::size_t kAgentReplyBytesMax = 33 * kMiB;

struct AgentMessage {
  std::string body{};
  Fd descriptor{};
};

// Both connect and listen work however long the folder's path is.
Result<Fd> ConnectToAgent(const std::string& ark_dir);
// Replaces a dead agent's socket, and refuses to replace a live one's.
Result<Fd> ListenAsAgent(const std::string& ark_dir);

// Answers the first request of a connection just accepted, without waiting for it.
void RefuseConnection(Fd connection, const Error& why);

// One request, on a connection of its own.
Task<Result<std::string>> AskAgent(Reactor& reactor, std::string ark_dir, AgentOp op,
                                   std::string body, Duration limit);

// Either end of a connection. The handlers must not destroy it.
class AgentSocket {
 public:
  struct Options {
    std::size_t body_bytes_max = 0;
    bool takes_descriptors = false;
    std::function<void(const AgentHeader&, std::string body)> on_request{};
    // Called once. `by_peer` is false if this end gave up on a peer that broke the protocol.
    std::function<void(bool by_peer)> on_closed{};
  };

  AgentSocket(Reactor& reactor, Fd socket, Options options);

  // kUnavailable if the connection closes, kTimedOut after `limit`.
  Task<Result<AgentMessage>> Call(AgentOp op, std::string body, Duration limit);
  void Notify(AgentOp op, std::string body = {});
  void Reply(const AgentHeader& request, Result<AgentMessage> reply);
  bool closed() const { return closed_.has_value(); }
  void AllowBodies(std::size_t bytes_max) { options_.body_bytes_max = bytes_max; }
  // Messages for which the kernel has had no room, because the peer is not reading.
  std::size_t unsent() const { return outgoing_.size(); }

 private:
  struct Outgoing {
    std::string bytes;
    std::size_t sent = 0;
    Fd descriptor;
  };
  struct Pending;

  void Send(AgentHeader header, AgentMessage message);
  void Flush();
  void Read();
  // False if the kernel has no more.
  bool ReceiveSome();
  Status Deliver();
  void Close(Error why, bool by_peer);

  Reactor& reactor_;
  Fd socket_;
  Options options_;
  std::optional<Error> closed_;
  std::string received_;
  std::deque<Fd> descriptors_;
  std::deque<Outgoing> outgoing_;
  std::uint32_t last_id_ = 0;
  std::uint16_t version_ = AgentHeader::kVersion;  // The oldest, until the peer has spoken.
  std::map<std::uint32_t, std::weak_ptr<Pending>> pending_;
  Timer read_again_;
  Watch watch_;
};

}  // namespace ark
