#pragma once

// From the manager's records to the stores.

#include <string>

#include "proto/history/history.h"

namespace ark {

namespace v1 {
class VolumeRecord;
}
class ManagerClient;

// `as_of` is a time from before the manager was asked, or zero for a record that was pushed or
// kept.
VolumeFacts FactsOf(const v1::VolumeRecord& record, ClusterId cluster, WallTime as_of);

struct ClusterHistory {
  HistoryClient client;
  // Of the volume that has the name, or had it last. Nothing if this cluster never knew the name,
  // which its stores still may.
  HistoryClient::Live live;
};

// Asks the manager where the stores are, and what it knows of `name`, which may be empty.
Result<ClusterHistory> LocateHistory(ManagerClient& manager, const std::string& name);

}  // namespace ark
