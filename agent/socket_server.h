#pragma once

#include <sys/types.h>

#include <list>
#include <vector>

#include "agent/agent.h"

namespace ark {

// Answers libark and the commands on the agent's socket.
class SocketServer {
 public:
  // Root and the agent's own user are always allowed.
  SocketServer(Host& host, Agent& agent, Fd listener, std::vector<uid_t> allowed_users);
  SocketServer(const SocketServer&) = delete;
  SocketServer& operator=(const SocketServer&) = delete;
  ~SocketServer();

 private:
  class Session;
  void Dismiss();
  void Accept();

  Host& host_;
  Agent& agent_;
  Fd listener_;
  std::vector<uid_t> allowed_users_;
  std::list<Session> sessions_;
  bool dismissed_ = false;
  Deferred sweep_;
  Timer retry_;
  Watch watch_;
};

}  // namespace ark
