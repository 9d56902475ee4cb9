#include "rdma/network.h"

namespace ark {
namespace {

class FailingStream final : public Stream {
 public:
  FailingStream(Loop& loop, Error why)
      : why_(std::move(why)), tell_(loop, [this] { receiver_->OnClosed(why_); }) {}

  void Start(Receiver& receiver) override {
    receiver_ = &receiver;
    tell_.Start({});
  }
  void SendCopy(Bytes /*bytes*/) override {}
  void Send(Buffer /*buffer*/) override {}
  std::size_t unsent_bytes() const override { return 0; }
  void ResumeReceiving() override {}

 private:
  Error why_;
  Receiver* receiver_ = nullptr;
  Timer tell_;
};

class FailingNetwork final : public Network {
 public:
  FailingNetwork(Loop& loop, Error why) : loop_(loop), why_(std::move(why)) {}

  std::unique_ptr<Stream> Connect(const std::string& /*address*/) override {
    return std::make_unique<FailingStream>(loop_, why_);
  }
  Result<std::unique_ptr<Listener>> Listen(const std::string& /*address*/,
                                           AcceptHandler /*on_accept*/) override {
    return why_;
  }

 private:
  Loop& loop_;
  Error why_;
};

}  // namespace

std::unique_ptr<Network> MakeFailingNetwork(Loop& loop, Error why) {
  return std::make_unique<FailingNetwork>(loop, std::move(why));
}

}  // namespace ark
