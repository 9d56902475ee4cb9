#pragma once

// Which ublk device is which volume; see docs/formats/ublk-mapping.md. Like the devices, the
// records belong to the host and not to a cluster, and end with its boot.

#include <sys/types.h>

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/clock.h"
#include "base/fd.h"
#include "base/result.h"

namespace ark::ublk {

class Driver;

struct Mapping {
  std::uint32_t device = 0;
  // The writer's tenure. The kernel has it too, which tells this device from the number's next.
  std::uint64_t token = 0;
  std::string ark_dir{};
  std::string asked{};        // As it was typed.
  std::string name{};         // VOLUME, or VOLUME@WHEN in a form that always means the same.
  std::int64_t point_ns = 0;  // Zero for a volume.
  std::uint64_t size = 0;

  // As ListMappings() found it.
  std::uint16_t queues = 0;
  bool has_disk = false;
  bool has_server = false;
  std::optional<pid_t> pid{};  // Once that server serves.

  bool IsCalled(std::string_view text) const { return text == name || text == asked; }
};

std::string EncodeMapping(const Mapping& mapping);
Result<Mapping> DecodeMapping(std::string_view text);
std::string LogPath(std::uint32_t device);

// Those whose device exists, by its number.
Result<std::vector<Mapping>> ListMappings(Driver& driver);
// Both make this process the device's server for as long as it keeps the result open.
Result<Fd> RecordMapping(const Mapping& mapping);
Result<Fd> AdoptMapping(const Mapping& mapping);

// Waits for the server to end, and returns whether it has.
bool AwaitServersEnd(const Mapping& mapping, Duration limit);
// Asks it to end, and kills it if it takes too long. The device's requests then wait.
Status StopServer(const Mapping& mapping);
// Deletes the device and its record.
Status RemoveMapping(Driver& driver, const Mapping& mapping);

}  // namespace ark::ublk
