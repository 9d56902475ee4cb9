#pragma once

// The requests on the agent's socket that list volumes, and list, make and remove snapshots.

#include <string>

#include "agent/agent.h"
#include "proto/agent/socket.h"

namespace ark {

Task<Result<AgentMessage>> AnswerCatalogRequest(Host& host, Agent& agent, AgentOp op,
                                                std::string body);

}  // namespace ark
