#pragma once

// What libvirt says of a domain's disks becomes what its QEMU may open.

#include <string>

#include "libvirt-hooks/xml.h"

namespace ark::virt {

// Grants a domain that runs, or is about to, exactly the cluster's disks in its live XML.
Status GrantDisks(const std::string& ark_dir, const Element& domain);
Status WithdrawDisks(const std::string& ark_dir, const Element& domain);

}  // namespace ark::virt
