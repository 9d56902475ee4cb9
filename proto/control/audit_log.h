#pragma once

// What this daemon was asked to destroy, and what it refused: lines of JSON, as
// docs/formats/credential.md describes. Refusals have files of their own, so that a flood of them
// pushes out no act. Safe on any thread.

#include <string>

#include "proto/control/access.pb.h"

namespace ark {

inline constexpr const char* kReadAuditMethod = "/ark.v1.Audit/Read";

// Before serving. Without a folder, entries go only to the daemon's log.
void SetAuditFolder(std::string folder);
// An act is durable when this returns, unless the disk is full.
void WriteAudit(const v1::access::AuditEntry& entry);
v1::access::AuditReply ReadAudit(const v1::access::AuditRequest& request);

}  // namespace ark
