#include "rdma/network.h"

#include <arpa/inet.h>
#include <fmt/core.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>

#include <array>
#include <cerrno>
#include <cstring>

#include "base/log.h"
#include "base/socket_address.h"
#include "rdma/stream.h"

namespace ark::rdma {
namespace {

// Each pins a little over 1 MiB. Callers beyond these are told so, and fall back.
constexpr long kAcceptedMax = 1024;  // NOLINT(google-runtime-int): as use_count().
constexpr int kBacklog = 128;

// Its first of `family`, as the HOST of an address. With AF_UNSPEC, IPv4 is preferred.
Result<std::string> AddressOf(const std::string& interface, int family) {
  ifaddrs* first = nullptr;
  if (getifaddrs(&first) != 0) return Error::FromErrno(errno, "listing the network interfaces");
  const std::unique_ptr<ifaddrs, decltype(&freeifaddrs)> list(first, freeifaddrs);
  std::string problem = "does not exist";
  std::string found;
  for (const ifaddrs* each = first; each != nullptr; each = each->ifa_next) {
    if (each->ifa_name != interface) continue;
    if ((each->ifa_flags & IFF_UP) == 0) {
      problem = "is down";
      break;
    }
    problem = "has no suitable IP address";
    const int own = each->ifa_addr != nullptr ? each->ifa_addr->sa_family : AF_UNSPEC;
    std::array<char, NI_MAXHOST> host{};
    if ((own != AF_INET && own != AF_INET6) || (family != AF_UNSPEC && own != family) ||
        getnameinfo(each->ifa_addr, own == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6),
                    host.data(), host.size(), nullptr, 0, NI_NUMERICHOST) != 0) {
      continue;
    }
    if (own == AF_INET) return std::string(host.data());
    // A link-local one, which names this host's interface, is of no use to others.
    if (found.empty() && std::strchr(host.data(), '%') == nullptr) {
      found = fmt::format("[{}]", host.data());
    }
  }
  if (!found.empty()) return found;
  return Error(ErrorCode::kUnavailable, fmt::format("interface {} {}", interface, problem));
}

class RdmaListener final : public Listener, private Events::Handler {
 public:
  RdmaListener(std::shared_ptr<Events> events, Network::AcceptHandler on_accept)
      : events_(std::move(events)), on_accept_(std::move(on_accept)) {}

  Status Bind(const std::string& host, const std::string& port) {
    ARK_ASSIGN(sockaddr_storage local, ParseSocketAddress(host + port));
    ARK_ASSIGN(id_, events_->NewId(*this));
    const bool bound = Lib().bind_addr(id_.get(), reinterpret_cast<sockaddr*>(&local)) == 0;
    if (bound ? id_->verbs == nullptr : errno == ENODEV) {
      return Error(ErrorCode::kUnsupported,
                   fmt::format("no RDMA device has the address {}; see 'rdma link'", host));
    }
    if (!bound || Lib().listen(id_.get(), kBacklog) != 0) {
      return Error::FromErrno(errno, "listening for RDMA on " + host + port);
    }
    address_ = fmt::format("{}:{}", host, ntohs(Lib().get_src_port(id_.get())));
    return {};
  }

  const std::string& address() const override { return address_; }

 private:
  void OnEvent(const Events::Event& event) override {
    if (event.type == RDMA_CM_EVENT_DEVICE_REMOVAL) {
      Log(LogLevel::kWarning, "the RDMA device of {} has gone; restart to use it again", address_);
      id_.reset();
    }
    if (event.type != RDMA_CM_EVENT_CONNECT_REQUEST) return;
    Result<std::shared_ptr<const void>> place = places_;
    if (places_.use_count() > kAcceptedMax + 1) {
      place = Error(ErrorCode::kBusy, "it has too many RDMA connections");
    }
    // A refusal is the caller's to report.
    if (auto stream = AcceptStream(events_, event, std::move(place))) {
      on_accept_(std::move(*stream));
    }
  }

  std::shared_ptr<Events> events_;
  Network::AcceptHandler on_accept_;
  std::shared_ptr<const void> places_ = std::make_shared<char>();  // Counts the streams.
  std::string address_;
  Owned<rdma_cm_id> id_;
};

class RdmaNetwork final : public Network {
 public:
  RdmaNetwork(Reactor& reactor, std::string interface)
      : reactor_(reactor), interface_(std::move(interface)) {}

  std::unique_ptr<Stream> Connect(const std::string& address) override {
    Result<std::unique_ptr<Stream>> stream = TryConnect(address);
    if (stream) return std::move(*stream);
    return MakeFailingNetwork(reactor_, stream.error())->Connect(address);
  }

  Result<std::unique_ptr<Listener>> Listen(const std::string& address,
                                           AcceptHandler on_accept) override {
    ARK_ASSIGN(const std::string host, AddressOf(interface_, AF_UNSPEC));
    ARK_TRY(OpenEvents());
    auto listener = std::make_unique<RdmaListener>(events_, std::move(on_accept));
    ARK_TRY(listener->Bind(host, address));
    return std::unique_ptr<Listener>(std::move(listener));
  }

 private:
  Status OpenEvents() {
    if (events_ != nullptr) return {};
    ARK_ASSIGN(events_, Events::Open(reactor_));
    return {};
  }

  Result<std::unique_ptr<Stream>> TryConnect(const std::string& address) {
    if (address.empty()) return Error(ErrorCode::kUnavailable, "the server offers no RDMA");
    ARK_ASSIGN(const sockaddr_storage remote, ParseSocketAddress(address));
    ARK_ASSIGN(const std::string host, AddressOf(interface_, remote.ss_family));
    ARK_ASSIGN(const sockaddr_storage local, ParseSocketAddress(host + ":0"));
    ARK_TRY(OpenEvents());
    return ConnectStream(events_, local, remote);
  }

  Reactor& reactor_;
  std::string interface_;
  std::shared_ptr<Events> events_;
};

}  // namespace
}  // namespace ark::rdma

std::unique_ptr<ark::Network> ark::MakeRdmaNetwork(Reactor& reactor, std::string interface) {
  return std::make_unique<rdma::RdmaNetwork>(reactor, std::move(interface));
}
