// Usage: rdma-caller INTERFACE ADDRESS, with a ticket or nothing on standard input.
// Greets a server over RDMA as if it were another, and prints why the connection ended.

#include <iostream>
#include <iterator>
#include <string>

#include "base/epoll_reactor.h"
#include "proto/caller.h"
#include "rdma/network.h"

namespace ark {
namespace {

Result<std::string> Greet(const std::string& interface, const std::string& address) {
  const std::string ticket(std::istreambuf_iterator<char>(std::cin), {});
  Pass pass;
  if (!ticket.empty()) {
    ARK_ASSIGN(pass.ticket, DecodeTicket(ticket));
  }
  ARK_ASSIGN(const auto reactor, EpollReactor::Create());
  const auto network = MakeRdmaNetwork(*reactor, interface);
  Caller caller(*reactor, *network, address, Hello(), 60s, pass);
  reactor->RunUntil([&caller] { return caller.broken(); });
  return (caller.refused() ? "refused: " : "ended: ") + caller.cause();
}

}  // namespace
}  // namespace ark

int main(int count, char** arguments) {
  ARK_CHECK(count == 3);
  const auto outcome = ark::Greet(arguments[1], arguments[2]);
  std::cout << (outcome ? *outcome : outcome.error().message()) << '\n';
  return outcome ? 0 : 1;
}
