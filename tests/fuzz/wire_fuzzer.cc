// What arrives on a socket: frames for a chunk server and for a client, the cluster map, surveys,
// tickets and their handshake, and the messages between libark and the agent.

#include <sys/socket.h>

#include "base/epoll_reactor.h"
#include "chunk-server/replication/messages.h"
#include "proto/access/porter.h"
#include "proto/access/tls_stream.h"
#include "proto/agent/history_control.h"
#include "proto/agent/socket.h"
#include "proto/caller.h"
#include "proto/store_turn.h"
#include "proto/survey.h"
#include "tests/fuzz/frames.h"
#include "tests/support/lone_server.h"

namespace ark::fuzz {
namespace {

// However the bytes are cut, the frames that come out are the ones that went in.
void Framing(Parts parts) {
  ScriptedPeer peer;
  ScriptedPeer::Collector collector;
  const Channel channel(peer.Open(), collector, kRequestMetaBytesMax);
  std::string sent;
  for (const Buffer& part : parts) {
    peer.Send(part.bytes());
    sent += AsText(part.bytes());
  }
  std::string again;
  for (const Frame& frame : collector.frames) {
    again += ScriptedPeer::Encode(frame.header, frame.meta.bytes(), frame.data);
  }
  ARK_CHECK(sent.starts_with(again));
}

std::vector<Seed> FramingSeeds() {
  const std::string write =
      ScriptedPeer::Encode({.op = Op::kWrite}, AsBytes("meta"), Buffer::Zeroed(16));
  return {{ScriptedPeer::Encode({.op = Op::kPing}), write.substr(0, 50), write.substr(50)}};
}

// Whatever one caller has said, the server goes on serving the next.
void Requests(Parts parts) {
  LoneServer lone;
  ScriptedPeer peer;
  lone.server->Accept(peer.Open());
  for (const Buffer& part : parts) {
    SendPart(peer, part);
    lone.Run(part.size() % 2 == 0 ? 2ms : 0ms);
  }
  lone.Run(20ms);
  peer.Close();
  ScriptedPeer next = lone.Connect();
  FrameHeader read = LoneServer::Request(Op::kRead, 0, 16 * kKiB);
  read.writer_epoch = {};
  next.SendFrame(read);
  lone.Run(600ms);
  const std::vector<Frame> replies = next.ReceiveFrames();
  ARK_CHECK(replies.size() == 2 && replies[1].header.status == 0);
  ARK_CHECK(lone.server->Report().failure.empty());
}

std::vector<Seed> RequestSeeds() {
  const auto hello = [](std::uint32_t server, std::uint8_t flags) {
    return FramePart({.op = Op::kHello, .flags = flags},
                     Pack(Hello{LoneServer::kCluster, ServerId(server)}));
  };
  const auto client = LoneServer::Request;
  const auto primary = [](Op op, const std::string& meta = {}, std::uint32_t data_bytes = 0) {
    FrameHeader header = LoneServer::Request(op);
    header.volume = LoneServer::kReplicated;
    return FramePart(header, meta, data_bytes);
  };
  const BlockInfo data{.state = BlockState::kData};
  const BlockInfo zero{.state = BlockState::kZero};
  const std::string survey = Pack(SurveyRequest{.end_shard = 9, .scan_limit = 2});
  const ChangeMeta change{.after = {GroupEpoch(1), 1}, .first_block = 63, .block_count = 2};
  return {
      {hello(1, 0), FramePart(client(Op::kFence, 0, 0), survey),
       FramePart(client(Op::kWrite, 4096, 8192), Pack(data, data), 8192),
       FramePart(client(Op::kWrite, 3584, 1024), Pack(data, data), 1024),
       FramePart(client(Op::kWriteIfAbsent, 8192, 8192), Pack(zero, data), 4096),
       FramePart(client(Op::kZero, 512, 512)), FramePart(client(Op::kZero, 0, 4096)),
       FramePart(client(Op::kRead, 0, 16384)), FramePart(client(Op::kDescribe, 0, 65536)),
       FramePart(client(Op::kListShards, 0, 0), survey)},
      {hello(1, 0), primary(Op::kPeer), primary(Op::kListGroup), primary(Op::kActivate),
       primary(Op::kReplicate, Pack(change, data, zero), 4096), primary(Op::kRepair, Pack(change)),
       primary(Op::kConfirm), primary(Op::kFetch, Pack(BlockRange{60, 8})),
       primary(Op::kVerify, Pack(BlockRange{60, 8})), primary(Op::kRemove)},
      {hello(1, 0), FramePart({.op = Op::kPing}), FramePart({.op = Op::kGetMap}),
       FramePart({.op = Op::kStoreTurn}, std::string(sizeof(StoreTurnRequest), '\1'))},
      {hello(2, kFlagRelay), FramePart({.op = Op::kPing})},
  };
}

// Whatever a server answers, every call ends.
void Replies(Parts parts) {
  FakeClock clock;
  Loop loop(clock);
  ScriptedNetwork network;
  Caller caller(loop, network, "server", {}, 1s);
  std::vector<Task<Result<Frame>>> calls;
  for (int i = 0; i < 3; ++i) calls.push_back(caller.Call({.op = Op::kRead}));
  for (const Buffer& part : parts) {
    SendPart(network.called[0], part);
    loop.RunReady();
  }
  for (auto& call : calls) {
    const Result<Frame> reply = clock.BlockOn(loop, std::move(call));
    if (!reply) {
      ARK_CHECK(reply.error().ToErrno() > 0);
    } else if (const auto blocks = Blocks::Parse(reply->meta, reply->data, 2)) {
      ARK_CHECK(blocks->CountDamaged() <= 2);
    }
  }
}

std::vector<Seed> ReplySeeds() {
  FakeClock clock;
  Loop loop(clock);
  ScriptedNetwork network;
  Caller caller(loop, network, "server", {}, 1s);
  const std::array calls{caller.Call({.op = Op::kRead}), caller.Call({.op = Op::kRead})};
  Seed seed;
  for (Frame& request : network.called[0].ReceiveFrames()) {
    request.header.flags = kFlagReply;
    seed.push_back(request.header.op == Op::kHello
                       ? FramePart(request.header, Pack(Hello{}))
                       : FramePart(request.header,
                                   Pack(BlockInfo{.state = BlockState::kData}, BlockInfo{}),
                                   kBlockBytes));
  }
  return {seed};
}

void Map(Parts parts) {
  const Result<ClusterMap> map = DecodeMap(AsText(parts[0].bytes()));
  if (!map) return;
  ARK_CHECK(DecodeMap(EncodeMap(*map)).value() == *map);
  for (const Pool& pool : map->pools) {
    if (!pool.external.empty()) continue;
    const ShardKey key{MakeVolumeId(pool.id, 1), map->version};
    ARK_CHECK(pool.HashesOf(pool.GroupOf(key)).Contains(PlacementHash(key)));
    for (const ServerId id : map->FindGroup({pool.id, pool.GroupOf(key)})->in_sync) {
      ARK_CHECK(map->FindServer(id) != nullptr);
    }
  }
}

std::vector<Seed> MapSeeds() {
  ClusterMap extended = LoneServer::Map();
  extended.servers[0].rdma_address = "rdma";
  extended.pools[0].encryption = static_cast<Encryption>(1);
  extended.pools.push_back({.id = PoolId(3), .shard_bytes = kMiB, .external = "elsewhere"});
  return {{EncodeMap(LoneServer::Map())}, {EncodeMap(extended)}};
}

void Survey(Parts parts) {
  const Result<SurveyReply> survey = DecodeSurvey(parts[0].bytes());
  if (survey) ARK_CHECK(EncodeSurvey(*survey) == AsText(parts[0].bytes()));
}

std::vector<Seed> SurveySeeds() {
  return {{EncodeSurvey({9, {{1, GroupEpoch(2)}}, {{{LoneServer::kVolume, 3}}}})}};
}

// A server's keys, and a guest's tickets for its connection and for kVolume.
struct Tickets {
  Tickets() { SetDataCredentials({.keys = {key}}); }
  Ticket Narrow(Narrowing narrowing) const {
    narrowing.expires_ns = INT64_MAX;
    const Claim claim{IssueTicket(key, 1, Power::kAttach, WallTime::max()).claim.host, narrowing};
    return {claim, SecretOf(key, claim)};
  }

  DataKey key{.id = 1};
  Ticket connection = Narrow({.scope = Scope::kMap});
  Ticket volume =
      Narrow({.scope = Scope::kVolume, .volume = LoneServer::kVolume, .writer = WriterEpoch(1)});
};

// No change to a ticket reaches another volume or another writer's place.
void ShownTickets(Parts parts) {
  static const Tickets tickets;
  const FakeClock clock;
  Visitor visitor(clock, {tickets.connection});
  ARK_CHECK(visitor.CheckStanding().has_value());
  for (const Buffer& part : parts) {
    const std::string_view text = AsText(part.bytes());
    if (const auto ticket = DecodeTicket(text)) ARK_CHECK(EncodeTicket(*ticket) == text);
    Bytes rest = part.bytes();
    const auto header = Take<FrameHeader>(rest);
    if (header.op == Op::kShowTicket) (void)visitor.Show(FrameOf(rest));
    if (header.op <= Op::kShowTicket || header.op == Op::kGetMap || !visitor.CheckRequest(header)) {
      continue;
    }
    ARK_CHECK(header.volume == LoneServer::kVolume && header.writer_epoch == WriterEpoch(1) &&
              header.op <= Op::kListShards);
  }
}

std::vector<Seed> TicketSeeds() {
  const Tickets tickets;
  return {{FramePart({.op = Op::kShowTicket},
                     Pack(ShowTicket(tickets.volume, tickets.connection.secret))),
           FramePart(LoneServer::Request(Op::kWrite)), EncodeTicket(tickets.volume)}};
}

// Nothing that was recorded or made up gets past the handshake.
void Handshake(Parts parts) {
  static const Tickets tickets;
  FakeClock clock;
  Loop loop(clock);
  Porter porter(loop, [](auto, auto) { ARK_CHECK(false); });
  ScriptedPeer peer;
  porter.Receive(peer.Open());
  for (const Buffer& part : parts) {
    peer.Send(part.bytes());
    loop.RunReady();
  }
  clock.BlockOn(loop, loop.Sleep(Porter::kHandshakeLimit + 1s));
  ARK_CHECK(peer.dropped());
}

std::vector<Seed> HandshakeSeeds() {
  FakeClock clock;
  Loop loop(clock);
  ScriptedNetwork network;
  const auto stream = ConnectWith(loop, network, "server", {Tickets().connection, true});
  loop.RunReady();
  return {{network.called[0].Receive()}};
}

void ReadAgentBody(std::string_view body) {
  (void)DecodeReport(body);
  (void)DecodeBody<ActivateRequest>(body);
  if (const auto ranges = DecodeRanges(body)) ARK_CHECK(EncodeRanges(*ranges) == body);
}

// Both ends use the same class, so this one takes requests and also has a call of its own waiting.
void AgentMessages(Parts parts) {
  static const auto reactor = std::move(EpollReactor::Create().value());
  std::array<int, 2> ends{};
  ARK_CHECK(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends.data()) == 0);
  Fd peer(ends[0]);
  std::optional<AgentSocket> socket;
  const auto echo = [&](const AgentHeader& request, std::string body) {
    ReadAgentBody(body);
    socket->Reply(request, AgentMessage{.body = std::move(body)});
  };
  socket.emplace(*reactor, Fd(ends[1]),
                 AgentSocket::Options{.body_bytes_max = 4096, .on_request = echo});
  Task<Result<AgentMessage>> call = socket->Call(AgentOp::kSync, {}, 3600s);
  for (const Buffer& part : parts) {
    send(peer.get(), part.data(), part.size(), MSG_NOSIGNAL);
    reactor->Poll(false);
  }
  peer = {};
  const Result<AgentMessage> reply = reactor->BlockOn(std::move(call));
  if (reply) ReadAgentBody(reply->body);
}

std::vector<Seed> AgentSeeds() {
  const auto message = [](AgentOp op, std::uint8_t flags, const std::string& body) {
    const auto bytes = static_cast<std::uint32_t>(body.size());
    return Pack(AgentHeader{.op = op, .flags = flags, .id = 1, .body_bytes = bytes}) + body;
  };
  return {{message(AgentOp::kActivate, 0, EncodeBody(ActivateRequest{})),
           message(AgentOp::kChanges, 0, Pack(ByteRange{512, 1024})),
           message(AgentOp::kSync, AgentHeader::kReply, EncodeReport({.reason = "why"}))}};
}

}  // namespace

std::vector<Target> Targets() {
  return {{Framing, FramingSeeds},     {Requests, RequestSeeds},
          {Replies, ReplySeeds},       {Map, MapSeeds},
          {Survey, SurveySeeds},       {AgentMessages, AgentSeeds},
          {ShownTickets, TicketSeeds}, {Handshake, HandshakeSeeds}};
}

}  // namespace ark::fuzz
