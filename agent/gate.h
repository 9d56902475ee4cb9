#pragma once

#include <functional>
#include <string>
#include <string_view>

#include "agent/agent.h"
#include "agent/grant_table.h"

namespace ark {

// Stands between the peers that need a grant and the agent's operations. An operation that it does
// not know is refused. Used on the agent's loop.
class Gate {
 public:
  using Answerer = std::function<Task<Result<AgentMessage>>(AgentOp, std::string_view body)>;

  Gate(Host& host, Agent& agent, GrantTable grants)
      : host_(host), agent_(agent), grants_(std::move(grants)) {}

  GrantTable& grants() { return grants_; }
  // Answers what concerns the grants itself, and passes to `answer` whatever else the peer may ask.
  // `written` is the name of the volume that its connection has activated, if any.
  Task<Result<AgentMessage>> Guard(const SocketPeer& peer, std::string written, AgentOp op,
                                   std::string_view body, const Answerer& answer);
  bool MayWrite(const SocketPeer& peer, const std::string& volume) const;
  // Logs it, unless there has just been another.
  void NoteRefusal(const Error& why);

 private:
  Task<Result<AgentMessage>> AnswerTrusted(AgentOp op, std::string_view body,
                                           const Answerer& answer);
  Task<Result<AgentMessage>> AnswerGrantee(const SocketPeer& peer, const Grant& grant,
                                           const std::string& written, AgentOp op,
                                           std::string_view body, const Answerer& answer);
  Task<Status> Check(const Grant& grant, const std::string& written, AgentOp op,
                     std::string_view body);
  Task<Status> CheckId(const Grant& grant, VolumeId volume, Reach needed);
  Task<Result<AgentMessage>> OpenPoint(const Grant& grant, std::string_view name,
                                       const Answerer& answer);
  Task<Result<AgentMessage>> ShowPreview(const SocketPeer& peer, const Grant& grant,
                                         std::string_view body);

  Host& host_;
  Agent& agent_;
  GrantTable grants_;
  BootTime quiet_until_;
  std::size_t unlogged_ = 0;
};

}  // namespace ark
