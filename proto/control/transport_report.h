#pragma once

#include "proto/control/manager.pb.h"
#include "proto/transport_use.h"

namespace ark {

inline v1::TransportReport ToMessage(const TransportUse& use) {
  v1::TransportReport report;
  report.set_replication(use.replication);
  report.set_transport(use.transport);
  report.set_reason(use.reason);
  report.set_connections(use.connections);
  for (const std::string& peer : use.peers) report.add_peers(peer);
  return report;
}

inline TransportUse FromMessage(const v1::TransportReport& report) {
  return {.replication = report.replication(),
          .transport = report.transport(),
          .reason = report.reason(),
          .connections = report.connections(),
          .peers = {report.peers().begin(), report.peers().end()}};
}

}  // namespace ark
