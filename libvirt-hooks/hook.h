#pragma once

// libvirt's QEMU hook. libvirtd waits for it with the domain's job held, so it never calls libvirt.

#include <string>

#include "base/result.h"

namespace ark::virt {

// `operation` is the hook's second argument, and `xml` its standard input. It fails only to refuse
// a start; trouble with the ledger is logged, and left for the listener to make good.
Status RunHook(const std::string& ark_dir, const std::string& operation, const std::string& xml);

}  // namespace ark::virt
