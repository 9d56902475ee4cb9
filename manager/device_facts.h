#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "manager/leader.h"

namespace ark {

// A device's servers, summed up.
struct DeviceFacts {
  std::string failure{};
  std::uint64_t capacity = 0;
  std::uint64_t used = 0;
  std::uint64_t mended = 0;
  std::uint64_t lost = 0;
  std::uint32_t groups = 0;
  bool down = false;
  bool out = false;
  bool stalled = false;
  bool held = false;
  bool unheard = false;
  bool behind = false;
  bool freeing = false;
  bool nearly_full = false;
  bool full = false;
};

// Of the devices that still matter: not those that are gone and relied on by nothing.
std::map<std::uint32_t, DeviceFacts> SurveyDevices(const Leader& leader);
// As in MemberStatus.
std::string StateOf(const v1::DeviceRecord& device, const DeviceFacts& facts);

}  // namespace ark
