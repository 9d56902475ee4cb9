#pragma once

#include <list>
#include <map>
#include <memory>
#include <string>

#include "agent/agent.h"
#include "agent/allowance.h"
#include "agent/gate.h"

namespace ark {

// Answers libark and the commands on the agent's socket.
class SocketServer {
 public:
  SocketServer(Host& host, Agent& agent, Fd listener, GrantTable grants);
  SocketServer(const SocketServer&) = delete;
  SocketServer& operator=(const SocketServer&) = delete;
  ~SocketServer();

 private:
  class Session;
  void Dismiss();
  void Accept();
  // Moves from `connection` if it succeeds.
  Status Admit(Fd& connection);
  void Review();

  Host& host_;
  Agent& agent_;
  Fd listener_;
  Gate gate_;
  // By holder. Each of its sessions has a reference.
  std::map<std::string, std::shared_ptr<Allowance>> allowances_;
  std::list<Session> sessions_;
  bool dismissed_ = false;
  Deferred sweep_;
  Timer retry_;
  Timer review_;
  Watch watch_;
};

}  // namespace ark
