#pragma once

// ark libvirt ...
//
// These run in a program of their own, ark-libvirt, so that `ark` neither needs nor loads libvirt.
// Both programs link the table in commands.cc, and each has its own RunLibvirtCommand().

#include <string_view>

#include "cli/command.h"

namespace ark {

enum class LibvirtCommand : std::uint8_t {
  kSetup,
  kXml,
  kAdopt,
  kSnapshot,
  kSnapshots,
  kRevert,
  kRestore,
  kFreeze,
  kListen,
  kHook,
};

Status RunLibvirtCommand(LibvirtCommand command, Invocation& call);

}  // namespace ark
