#pragma once

// libvirt's objects as values, and its failures as Results. Safe on any thread.

#include <libvirt/libvirt.h>

#include <memory>
#include <string>
#include <string_view>

#include "libvirt-hooks/xml.h"

namespace ark::virt {

using Connection = std::shared_ptr<virConnect>;
using Domain = std::shared_ptr<virDomain>;

// An empty `uri` means libvirt's default, as for virsh.
Result<Connection> Connect(const std::string& uri);
Result<Domain> FindDomain(const Connection& connection, const std::string& name);
Result<Domain> Define(const Connection& connection, const Element& definition);

// This thread's last failure in libvirt.
Error LastError(std::string_view doing);
// For the calls that return a negative number, or text to be freed.
Status Checked(int result, std::string_view doing);
Result<std::string> Taken(char* text, std::string_view doing);

// As it runs now, or else as it will start.
Result<Element> DefinitionOf(const Domain& domain);

struct RunState {
  int state = VIR_DOMAIN_NOSTATE;
  int reason = 0;
  bool IsPausedFor(int cause) const { return state == VIR_DOMAIN_PAUSED && reason == cause; }
};
Result<RunState> StateOf(const Domain& domain);

}  // namespace ark::virt
