#pragma once

#include "base/fd.h"
#include "base/network.h"
#include "base/reactor.h"

namespace ark {

class TcpNetwork final : public Network {
 public:
  explicit TcpNetwork(Reactor& reactor) : reactor_(reactor) {}
  std::unique_ptr<Stream> Connect(const std::string& address) override;
  Result<std::unique_ptr<Listener>> Listen(const std::string& address,
                                           AcceptHandler on_accept) override;

 private:
  Reactor& reactor_;
};

// The socket behind TcpNetwork::Connect(): non-blocking, and perhaps still connecting.
Result<Fd> DialTcp(const std::string& address);

}  // namespace ark
