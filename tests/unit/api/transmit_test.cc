#include <gtest/gtest.h>

#include <random>

#include "base/cpus.h"
#include "base/epoll_reactor.h"
#include "base/tcp.h"
#include "base/units.h"
#include "client/transmit/threaded_network.h"
#include "tests/support/results.h"

namespace ark {
namespace {

struct End final : Stream::Receiver {
  explicit End(std::unique_ptr<Stream> given) : stream(std::move(given)) { stream->Start(*this); }
  MutableBytes ReceiveSpace() override { return paused ? MutableBytes() : space.bytes(); }
  void OnReceived(std::size_t bytes) override {
    received.insert(received.end(), space.data(), space.data() + bytes);
  }
  void OnClosed(const Error& /*why*/) override { closed = true; }

  Buffer space = Buffer::Allocate(70'000);
  std::vector<std::byte> received;
  bool paused = false;
  bool closed = false;
  std::unique_ptr<Stream> stream;
};

class TransmitTest : public testing::Test {
 protected:
  TransmitTest() {
    reactor->RunUntil([this] { return server.has_value(); });
  }

  // More pieces and bytes than the rings and the kernel hold.
  std::vector<std::byte> Flood(End& from) {
    std::vector<std::byte> all;
    while (all.size() < 24 * kMiB) {
      const Buffer piece = Buffer::Allocate(random() % (random() % 100 == 0 ? 300'000 : 2000));
      for (std::byte& each : piece.bytes()) each = static_cast<std::byte>(random() >> 8);
      all.insert(all.end(), piece.bytes().begin(), piece.bytes().end());
      random() % 4 == 0 ? from.stream->SendCopy(piece.bytes()) : from.stream->Send(piece);
    }
    return all;
  }

  std::minstd_rand random{1};
  std::unique_ptr<EpollReactor> reactor = EpollReactor::Create().value();
  TcpNetwork plain{*reactor};
  std::unique_ptr<Network> threaded = StartThreadedNetwork(*reactor, 2, {}).value();
  std::optional<End> server;
  std::unique_ptr<Listener> listener =
      plain.Listen("127.0.0.1:0", [this](auto stream) { server.emplace(std::move(stream)); })
          .value();
  End client{threaded->Connect(listener->address())};
};

TEST_F(TransmitTest, FloodsArriveInOrderBothWaysAndBeforeTheClose) {
  client.paused = true;
  const std::vector<std::byte> up = Flood(client);
  const std::vector<std::byte> down = Flood(*server);
  reactor->RunUntil([&] { return server->received.size() >= up.size(); });
  EXPECT_TRUE(server->received == up);
  EXPECT_TRUE(client.received.empty());

  client.paused = false;
  client.stream->ResumeReceiving();
  reactor->RunUntil([&] { return server->stream->unsent_bytes() == 0; });
  server.reset();
  reactor->RunUntil([&] { return client.closed; });
  EXPECT_TRUE(client.received == down);
}

TEST_F(TransmitTest, AStreamDestroyedInMidSendNeverSendsReusedMemory) {
  const std::vector<std::byte> up = Flood(client);
  reactor->RunUntil([&] { return !server->received.empty(); });
  client.stream.reset();
  std::vector<Buffer> reused;
  for (int i = 0; i < 20'000; ++i) reused.push_back(Buffer::Zeroed(1500));
  reactor->RunUntil([&] { return server->closed; });
  EXPECT_TRUE(std::ranges::equal(server->received, std::span(up).first(server->received.size())));
}

TEST_F(TransmitTest, AFailureToConnectArrivesAsAClose) {
  const std::string address = listener->address();
  listener.reset();
  const End refused(threaded->Connect(address));
  const End malformed(threaded->Connect("no port"));
  EXPECT_FALSE(refused.closed || malformed.closed);
  reactor->RunUntil([&] { return refused.closed && malformed.closed; });
}

TEST(Cpus, AreListedAsForIsolcpus) {
  EXPECT_EQ(FormatCpus(ParseCpus("7,2-4,2,1023").value()), "7,2,3,4,2,1023");
  for (const char* text : {"", "1,", ",1", "1-", "-1", "4-2", "1024", "1 2", "x", "99999999999"}) {
    EXPECT_TRUE(FailsWith(ParseCpus(text), ErrorCode::kInvalid, "not a list")) << text;
  }
}

}  // namespace
}  // namespace ark
