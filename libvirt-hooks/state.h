#pragma once

// A guest apart from its disks: its XML, and the files in which this host keeps its NVRAM and TPM.

#include <string>

#include "libvirt-hooks/ledger.h"
#include "libvirt-hooks/xml.h"

namespace ark::virt {

// A file that libvirt has not made yet is left out.
Result<Fields> CaptureState(const Element& domain);
Result<Element> DefinitionIn(const Fields& state);
// That of the ledger's newest state.
std::optional<Element> LastDefinition(const Ledger& ledger);
// Puts the state's files where `domain`, which must not be running, looks for them.
Status InstallFiles(const Element& domain, const Fields& state);
// The paths that InstallFiles() may write.
Names StateFilesOf(const Element& domain);

// Adds the state to the domain's ledger if it has changed, and makes the group match its disks.
// Returns the group's name.
Result<std::string> RecordState(const std::string& ark_dir, Ledger& ledger, const Fields& state,
                                WallTime time);

// Changes when the file is written or replaced; empty if it is missing.
std::string IdentityOf(const std::string& path);
Result<std::string> ReadFile(const std::string& path);
// Atomically and durably, with the folders above it.
Status ReplaceFile(const std::string& path, const std::string& contents, int mode);

}  // namespace ark::virt
