#include <list>
#include <random>

#include "base/codec.h"
#include "base/epoll_reactor.h"
#include "base/tcp.h"
#include "proto/access/porter.h"
#include "proto/caller.h"
#include "tests/sim/fake_clock.h"
#include "tests/support/hex.h"
#include "tests/support/results.h"

namespace ark {
namespace {

constexpr std::uint64_t kHolder = 7;
constexpr VolumeId kMine{11};
constexpr VolumeId kOthers{12};
constexpr WriterEpoch kEpoch{3};
constexpr Duration kDay = std::chrono::days(1);

class WithCredentials : public testing::Test {
 protected:
  WithCredentials() { SetDataCredentials({.keys = {key_}}); }

  Ticket Host(Power power = Power::kAttach, Duration life = 100 * kDay) const {
    return IssueTicket(key_, kHolder, power, SystemClock().WallNow() + life);
  }
  static Ticket Narrow(const Ticket& host, Narrowing narrowing, Duration life = kDay) {
    narrowing.expires_ns = (SystemClock().WallNow() + life).time_since_epoch().count();
    return NarrowTicket(host, narrowing);
  }

  DataKey key_ = NewDataKey();
};

class Visitors : public WithCredentials {
 protected:
  Visitors() { clock_.StepWall(SystemClock().WallNow() - clock_.WallNow()); }

  void Connect(const Ticket& ticket) {
    connection_ = ticket;
    visitor_ = Visitor(clock_, {ticket});
  }
  Status Show(const Ticket& ticket) {
    ARK_TRY(visitor_.CheckStanding());
    const ShownTicket shown = ShowTicket(ticket, connection_.secret);
    return visitor_.Show(FrameOf(BytesOf(shown)));
  }
  Status Ask(Op op, VolumeId volume = kMine, WriterEpoch writer = {}) {
    ARK_TRY(visitor_.CheckStanding());
    return visitor_.CheckRequest({.op = op, .volume = volume, .writer_epoch = writer});
  }
  std::set<Op> Allowed(VolumeId volume, WriterEpoch writer) {
    std::set<Op> allowed;
    for (int number = static_cast<int>(Op::kRead); number <= UINT8_MAX; ++number) {
      const auto op = static_cast<Op>(number);
      if (Ask(op, volume, writer)) allowed.insert(op);
    }
    return allowed;
  }

  FakeClock clock_;
  Ticket connection_;
  Visitor visitor_;
};

TEST_F(Visitors, ATicketForOneVolumeReachesThatVolumeInThatEpochAndNothingElse) {
  Connect(Narrow(Host(), {.scope = Scope::kMap}));
  const std::set nothing{Op::kGetMap};
  EXPECT_EQ(Allowed(kMine, {}), nothing);

  ASSERT_OK(Show(Narrow(Host(), {.scope = Scope::kVolume, .volume = kMine})));
  EXPECT_EQ(Allowed(kMine, {}), (std::set{Op::kRead, Op::kDescribe, Op::kListShards, Op::kGetMap}));
  EXPECT_EQ(Allowed(kMine, kEpoch), nothing);

  // Even from a storage host, a guest's ticket is no replica's.
  ASSERT_OK(Show(
      Narrow(Host(Power::kServe), {.scope = Scope::kVolume, .volume = kMine, .writer = kEpoch})));
  EXPECT_EQ(Allowed(kMine, kEpoch),
            (std::set{Op::kRead, Op::kDescribe, Op::kWrite, Op::kZero, Op::kWriteIfAbsent,
                      Op::kFence, Op::kListShards, Op::kGetMap}));
  EXPECT_EQ(Allowed(kMine, kEpoch.Next()), nothing);
  EXPECT_EQ(Allowed(kOthers, kEpoch), nothing);
  EXPECT_EQ(Allowed(kOthers, {}), nothing);
  EXPECT_FALSE(visitor_.CheckOpening({}, kMine, {}));
}

TEST_F(Visitors, EachPowerIsRefusedWhatLiesAboveIt) {
  Connect(Host(Power::kSurvey));
  EXPECT_EQ(Allowed(kMine, kEpoch), (std::set{Op::kListShards, Op::kGetMap}));
  EXPECT_FALSE(visitor_.CheckOpening({}, kMine, {}));
  // Narrowing cannot widen.
  Connect(Narrow(Host(Power::kSurvey), {.scope = Scope::kMap}));
  ASSERT_OK(Show(Narrow(Host(Power::kSurvey), {.scope = Scope::kVolume, .volume = kMine})));
  EXPECT_FALSE(Ask(Op::kRead));

  Connect(Host(Power::kAttach));
  EXPECT_EQ(*Allowed(kOthers, kEpoch).rbegin(), Op::kGetMap);
  EXPECT_OK(Ask(Op::kWrite, kOthers, kEpoch));
  EXPECT_OK(visitor_.CheckOpening({}, kOthers, {}));
  Connect(Host(Power::kServe));
  EXPECT_OK(Ask(Op::kReplicate));
}

TEST_F(Visitors, ATicketForAPointOpensNeitherItsFutureNorAnotherVolume) {
  const ClusterId cluster(5);
  const Stamp stamp{kEpoch, 40};
  Connect(Narrow(Host(), {.scope = Scope::kPoint,
                          .volume = kMine,
                          .cluster = cluster,
                          .oldest = stamp,
                          .newest = stamp}));
  EXPECT_OK(visitor_.CheckOpening(cluster, kMine, stamp));
  EXPECT_FALSE(visitor_.CheckOpening(cluster, kMine, {kEpoch, 41}));
  EXPECT_FALSE(visitor_.CheckOpening(cluster, kMine, {kEpoch, 39}));
  EXPECT_FALSE(visitor_.CheckOpening(cluster, kOthers, stamp));
  EXPECT_FALSE(visitor_.CheckOpening(cluster.Next(), kMine, stamp));
  EXPECT_FALSE(Show(connection_));
  EXPECT_FALSE(Ask(Op::kRead));
}

TEST_F(Visitors, AnAlteredOrOverheardTicketIsRefused) {
  const Ticket good = Narrow(Host(), {.scope = Scope::kVolume, .volume = kMine});
  Connect(Narrow(Host(), {.scope = Scope::kMap}));
  for (std::size_t at = 0; at < sizeof good; ++at) {
    Ticket bad = good;
    std::as_writable_bytes(std::span(&bad, 1))[at] ^= std::byte{1};
    EXPECT_FALSE(Show(bad)) << at;
  }
  const ShownTicket overheard = ShowTicket(good, Narrow(Host(), {.scope = Scope::kMap}).secret);
  EXPECT_FALSE(visitor_.Show(FrameOf(BytesOf(overheard))));
  EXPECT_FALSE(Show(NarrowTicket(good, {.scope = Scope::kVolume, .volume = kOthers})));
  EXPECT_FALSE(Ask(Op::kRead));
  EXPECT_OK(Show(good));
}

TEST_F(Visitors, ExpiryRevocationAndARetiredKeyBindAStandingConnection) {
  const Ticket reader = Narrow(Host(), {.scope = Scope::kVolume, .volume = kMine});
  const Ticket another =
      IssueTicket(key_, kHolder + 1, Power::kAttach, reader.claim.expires() + kDay);
  Connect(Narrow(another, {.scope = Scope::kMap}, 100 * kDay));
  ASSERT_OK(Show(reader));
  ASSERT_OK(Ask(Op::kRead));
  clock_.StepWall(kDay + 60s);
  EXPECT_TRUE(FailsWith(Ask(Op::kRead), ErrorCode::kDenied, "expired"));
  EXPECT_OK(Ask(Op::kGetMap));
  clock_.StepWall(kDay);
  EXPECT_TRUE(FailsWith(Ask(Op::kGetMap), ErrorCode::kDenied, "expired"));
  clock_.StepWall(-2 * kDay);
  ASSERT_OK(Ask(Op::kRead));

  SetDataCredentials({.keys = {key_}, .revoked = {kHolder}});
  EXPECT_FALSE(Ask(Op::kRead));
  EXPECT_TRUE(FailsWith(Show(reader), ErrorCode::kDenied, "revoked"));
  EXPECT_OK(Ask(Op::kGetMap));
  SetDataCredentials({.keys = {NewDataKey()}});
  EXPECT_TRUE(FailsWith(Ask(Op::kGetMap), ErrorCode::kDenied, "retired"));
}

TEST_F(Visitors, AnOpenPointOutlastsItsTicketAndItsKeyButNotARevocation) {
  const Ticket point = Narrow(Host(), {.scope = Scope::kPoint});
  Connect(point);
  ASSERT_OK(visitor_.CheckStanding());
  clock_.StepWall(2 * kDay);
  EXPECT_OK(visitor_.CheckStandingToReadOn());
  EXPECT_TRUE(FailsWith(visitor_.CheckStanding(), ErrorCode::kDenied, "expired"));
  clock_.StepWall(-2 * kDay);
  SetDataCredentials({.keys = {NewDataKey()}});
  EXPECT_OK(visitor_.CheckStandingToReadOn());
  EXPECT_TRUE(FailsWith(visitor_.CheckStanding(), ErrorCode::kDenied, "retired"));
  SetDataCredentials({.keys = {NewDataKey()}, .revoked = {kHolder}});
  EXPECT_TRUE(FailsWith(visitor_.CheckStandingToReadOn(), ErrorCode::kDenied));

  SetDataCredentials({.keys = {NewDataKey()}});
  Connect(point);
  EXPECT_TRUE(FailsWith(visitor_.CheckStandingToReadOn(), ErrorCode::kDenied, "retired"));
}

// Answers each frame with itself, and stops reading now and then.
class Echo final : public Channel::Handler {
 public:
  Echo(Loop& loop, std::unique_ptr<Stream> stream)
      : resume_(loop, [this] { channel_->SetPaused(false); }),
        hang_up_(loop, [this] { channel_.reset(); }) {
    channel_.emplace(std::move(stream), *this, kRequestMetaBytesMax);
  }

 private:
  void OnFrame(Frame frame) override {
    channel_->Reply(frame.header, frame);
    if (frame.header.request_id % 3 != 0) return;
    channel_->SetPaused(true);
    resume_.Start(100us);
  }
  void OnClosed(const Error& /*why*/) override {
    resume_.Stop();
    hang_up_.Schedule();
  }

  Timer resume_;
  Deferred hang_up_;
  std::optional<Channel> channel_;
};

// Connects over TCP, and keeps or spoils what its callers send.
class Wiretap final : public Network {
 public:
  explicit Wiretap(Reactor& reactor) : tcp_(reactor) {}
  std::unique_ptr<Stream> Connect(const std::string& address) override {
    return std::make_unique<Tapped>(*this, tcp_.Connect(address));
  }
  Result<std::unique_ptr<Listener>> Listen(const std::string& address,
                                           AcceptHandler on_accept) override {
    return tcp_.Listen(address, std::move(on_accept));
  }

  std::string heard;
  bool spoil = false;

 private:
  class Tapped final : public Stream {
   public:
    Tapped(Wiretap& tap, std::unique_ptr<Stream> inner) : tap_(tap), inner_(std::move(inner)) {}
    void Start(Receiver& receiver) override { inner_->Start(receiver); }
    void SendCopy(Bytes bytes) override {
      const Buffer copy = Buffer::CopyOf(bytes);
      tap_.heard += AsText(bytes);
      if (tap_.spoil && !copy.empty()) copy.bytes()[copy.size() / 2] ^= std::byte{1};
      inner_->Send(copy);
    }
    void Send(Buffer buffer) override { SendCopy(buffer.bytes()); }
    std::size_t unsent_bytes() const override { return inner_->unsent_bytes(); }
    void ResumeReceiving() override { inner_->ResumeReceiving(); }

   private:
    Wiretap& tap_;
    std::unique_ptr<Stream> inner_;
  };

  TcpNetwork tcp_;
};

class Handshake : public WithCredentials, public testing::WithParamInterface<bool> {
 protected:
  Caller Dial(const std::optional<Ticket>& ticket) {
    return {*reactor_, network_, listener_->address(), {}, 60s, {ticket, GetParam()}};
  }
  Result<Frame> Ping(Caller& caller, std::string_view text = "ping") {
    return reactor_->BlockOn(caller.Call({.op = Op::kRead}, {}, Buffer::CopyOf(AsBytes(text))));
  }
  Result<Frame> PingWith(const std::optional<Ticket>& ticket) {
    Caller caller = Dial(ticket);
    Result<Frame> reply = Ping(caller);
    EXPECT_EQ(caller.refused(), !reply);
    return reply;
  }

  std::unique_ptr<EpollReactor> reactor_ = std::move(*EpollReactor::Create());
  Wiretap network_{*reactor_};
  std::list<Echo> admitted_;
  Porter porter_{*reactor_, [this](std::unique_ptr<Stream> stream, const Visitor& visitor) {
                   EXPECT_EQ(visitor.encrypted(), GetParam());
                   admitted_.emplace_back(*reactor_, std::move(stream));
                 }};
  std::unique_ptr<Listener> listener_ =
      std::move(*network_.Listen("127.0.0.1:0", [this](std::unique_ptr<Stream> stream) {
        porter_.Receive(std::move(stream));
      }));
};
INSTANTIATE_TEST_SUITE_P(PlainAndEncrypted, Handshake, testing::Bool());

TEST_P(Handshake, CallsOfAllSizesComeBackIntactThoughSentBeforeIt) {
  Caller caller = Dial(Host());
  std::mt19937_64 random(1);
  std::vector<std::pair<Buffer, Task<Result<Frame>>>> calls;
  for (int i = 0; i < 300; ++i) {
    const Buffer data = Buffer::Allocate(kFrameDataBytesMax >> random() % 16);
    for (std::uint64_t& word : data.As<std::uint64_t>()) word = random();
    calls.emplace_back(data, caller.Call({.op = Op::kRead}, {}, data));
    if (i > 100 && i % 10 == 0) reactor_->Poll(false);
  }
  for (auto& [data, call] : calls) {
    const Result<Frame> reply = reactor_->BlockOn(std::move(call));
    ASSERT_OK(reply);
    EXPECT_TRUE(AsText(reply->data.bytes()) == AsText(data.bytes()));
  }
}

TEST_P(Handshake, NoSecretIsOnTheWireAndDataOnlyWhenPlain) {
  const Ticket connection = Narrow(Host(), {.scope = Scope::kMap});
  const Ticket volume = Narrow(Host(), {.scope = Scope::kVolume, .volume = kMine});
  Caller caller = Dial(connection);
  caller.Show(volume);
  ASSERT_OK(Ping(caller, "the guest's data"));
  const auto heard = [&](std::string_view text) {
    return network_.heard.find(text) != std::string::npos;
  };
  EXPECT_EQ(heard("the guest's data"), !GetParam());
  EXPECT_FALSE(heard(AsText(connection.secret)));
  EXPECT_FALSE(heard(AsText(volume.secret)));
  network_.spoil = true;
  EXPECT_FALSE(Ping(caller));
}

TEST_P(Handshake, StrangersForgersAndTheExpiredAndRevokedNeverReachTheServer) {
  const auto refused = [&](const std::optional<Ticket>& ticket, std::string_view saying) {
    return FailsWith(PingWith(ticket), ErrorCode::kUnavailable, saying);
  };
  EXPECT_TRUE(refused(std::nullopt, "only callers with a ticket"));
  EXPECT_TRUE(refused(IssueTicket(NewDataKey(), kHolder, Power::kServe, Host().claim.expires()),
                      "data key"));
  Ticket promoted = Host();
  promoted.claim.host.power = Power::kServe;
  EXPECT_TRUE(refused(promoted, "data key"));
  Ticket widened = Narrow(Host(), {.scope = Scope::kMap});
  widened.claim.narrowing = {};
  EXPECT_TRUE(refused(widened, "data key"));
  EXPECT_TRUE(refused(Host(Power::kAttach, -1s), "expired"));
  EXPECT_TRUE(refused(Narrow(Host(Power::kAttach, -1s), {.scope = Scope::kPoint}), "expired"));
  SetDataCredentials({.keys = {key_}, .revoked = {kHolder}});
  EXPECT_TRUE(refused(Host(), "revoked"));
  EXPECT_TRUE(admitted_.empty());

  SetDataCredentials({.keys = {NewDataKey(), key_}});
  EXPECT_OK(PingWith(Host()));
}

TEST_P(Handshake, AServerWithoutTheKeyIsSentNothing) {
  listener_ = std::move(*network_.Listen("127.0.0.1:0", [this](std::unique_ptr<Stream> stream) {
    admitted_.emplace_back(*reactor_, std::move(stream));
  }));
  Caller caller = Dial(Host());
  EXPECT_FALSE(Ping(caller, "the guest's data"));
  EXPECT_EQ(network_.heard.find("the guest's data"), std::string::npos);
}

TEST_P(Handshake, SilentStrangersMakeWayForACaller) {
  struct Silent final : Stream::Receiver {
    MutableBytes ReceiveSpace() override { return space; }
    void OnReceived(std::size_t /*bytes*/) override {}
    void OnClosed(const Error& /*why*/) override { closed = true; }
    std::array<std::byte, 1> space{};
    bool closed = false;
    std::unique_ptr<Stream> stream;
  };
  std::list<Silent> strangers(Porter::kWaitingMax + 1);
  for (Silent& stranger : strangers) {
    stranger.stream = network_.Connect(listener_->address());
    stranger.stream->Start(stranger);
  }
  reactor_->RunUntil([&] { return strangers.front().closed; });
  EXPECT_OK(PingWith(Host()));
  EXPECT_EQ(admitted_.size(), 1);
}

TEST(Encryption, IsOnByDefaultEverywhereButOnLoopback) {
  for (const char* local : {"127.0.0.1:7", "127.8.9.10:7", "[::1]:7"}) {
    EXPECT_FALSE(NeedsEncryption(Encryption::kAuto, local));
    EXPECT_TRUE(NeedsEncryption(Encryption::kOn, local));
  }
  for (const char* remote : {"10.0.0.1:7", "127.example.org:7", "[::10]:7", "0.0.0.0:7", ""}) {
    EXPECT_TRUE(NeedsEncryption(Encryption::kAuto, remote));
    EXPECT_FALSE(NeedsEncryption(Encryption::kOff, remote));
  }
}

TEST(TicketFormat, GoldenBytesAndUnknownVersions) {
  DataKey key{.id = 9};
  key.secret.fill(std::byte{1});
  const Claim claim{
      .host = {.power = Power::kAttach, .key = 9, .holder = 7, .expires_ns = 6},
      .narrowing = {
          .scope = Scope::kVolume, .nonce = 5, .expires_ns = 4, .volume = kMine, .writer = kEpoch}};
  const Ticket ticket{claim, SecretOf(key, claim)};
  std::string bytes = EncodeTicket(ticket);
  EXPECT_EQ(Hex(AsBytes(bytes)),
            "41524b54010002000900000000000000070000000000000006000000000000000200000000000000"
            "050000000000000004000000000000000b0000000000000003000000000000000000000000000000"
            "00000000000000000000000000000000000000000000000000000000000000000adbdd2c1905e8df"
            "4bf54b9d82e53fdf92c3f5e9a8cafea535e16c8a751b739c");
  EXPECT_EQ(DecodeTicket(bytes).value(), ticket);
  for (std::size_t size = 0; size < bytes.size(); ++size) {
    EXPECT_FALSE(DecodeTicket(bytes.substr(0, size))) << size;
  }
  bytes[4] = 2;
  EXPECT_TRUE(FailsWith(DecodeTicket(bytes), ErrorCode::kUnsupported, "version 2"));
}

}  // namespace
}  // namespace ark
