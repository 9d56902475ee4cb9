#include "libvirt-hooks/hypervisor.h"

#include <fmt/core.h>
#include <libvirt/virterror.h>

#include <cstdlib>

#include "base/text/quantities.h"

namespace ark::virt {

Result<Connection> Connect(const std::string& uri) {
  // By default libvirt prints each failure too.
  static const bool silenced = (virSetErrorFunc(nullptr, [](void*, virErrorPtr) {}), true);
  (void)silenced;
  virConnect* connection = virConnectOpen(uri.empty() ? nullptr : uri.c_str());
  if (connection == nullptr) {
    return Error(ErrorCode::kUnavailable,
                 fmt::format("cannot reach libvirt ({}); start libvirtd, or name it with --connect",
                             virGetLastErrorMessage()));
  }
  return Connection(connection, virConnectClose);
}

Result<Domain> FindDomain(const Connection& connection, const std::string& name) {
  virDomain* domain = virDomainLookupByName(connection.get(), name.c_str());
  if (domain != nullptr) return Domain(domain, virDomainFree);
  if (virGetLastErrorCode() != VIR_ERR_NO_DOMAIN) return LastError("cannot find " + Quote(name));
  return Error(ErrorCode::kNotFound,
               fmt::format("domain {} does not exist; see 'virsh list --all'", Quote(name)));
}

Result<Domain> Define(const Connection& connection, const Element& definition) {
  virDomain* domain = virDomainDefineXML(connection.get(), definition.Dump().c_str());
  if (domain == nullptr) return LastError("cannot define " + Quote(definition.Text("name")));
  return Domain(domain, virDomainFree);
}

Error LastError(std::string_view doing) {
  return Error(ErrorCode::kIo, virGetLastErrorMessage()).While(doing);
}

Status Checked(int result, std::string_view doing) {
  if (result < 0) return LastError(doing);
  return {};
}

Result<std::string> Taken(char* text, std::string_view doing) {
  if (text == nullptr) return LastError(doing);
  const std::unique_ptr<char, decltype(&std::free)> owner(text, std::free);
  return std::string(text);
}

Result<Element> DefinitionOf(const Domain& domain) {
  // Without what belongs to this run on this host, such as aliases and generated paths.
  ARK_ASSIGN(
      const std::string xml,
      Taken(virDomainGetXMLDesc(domain.get(), VIR_DOMAIN_XML_SECURE | VIR_DOMAIN_XML_MIGRATABLE),
            "cannot read the domain's XML"));
  return Element::Parse(xml, "domain");
}

Result<RunState> StateOf(const Domain& domain) {
  RunState now;
  ARK_TRY(Checked(virDomainGetState(domain.get(), &now.state, &now.reason, 0),
                  "cannot read the domain's state"));
  return now;
}

}  // namespace ark::virt
