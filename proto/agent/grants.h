#pragma once

// What a peer that is neither root nor the agent's own user may open; see docs/access.md. The agent
// keeps the grants, and the hook, the listener, `ark grant` and the gateway reach them through its
// socket.

#include <sys/types.h>

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "base/text/names.h"
#include "proto/agent/socket.h"

namespace ark {

// libvirt attaches fewer disks than this to a domain, backing files included.
inline constexpr std::size_t kGrantedDisksMax = 4096;

struct GrantedDisk {
  enum class Mode : std::uint8_t {
    kRead,
    kWrite,
    // Read, or write if the same process could so far: it may commit an overlay back.
    kBacking,
  };
  std::string name;  // VOLUME, or VOLUME@WHEN.
  Mode mode = Mode::kRead;
  friend bool operator==(const GrantedDisk&, const GrantedDisk&) = default;
};

// How far a grant goes for one name. Each includes those before it.
enum class Reach : std::uint8_t {
  kNone,
  kPast,  // A point, if it turns out to be of the volume that has the name.
  kRead,
  kWrite,
};

struct Grant {
  enum class Kind : std::uint8_t { kUser, kProcess, kDomain };

  Reach ReachOf(const PointName& point) const;
  // "domain 'web'".
  std::string Describe() const;
  // What to tell a holder that has asked for more.
  Error Refuse(std::string_view name) const;

  Kind kind = Kind::kUser;
  uid_t user = 0;
  std::string domain{};
  std::string pid_file{};  // The domain's QEMU is whoever holds a write lock on it.
  // Of a process, or of the domain's QEMU once that is known. The agent fills in the birth.
  pid_t pid = 0;
  std::string birth{};
  std::vector<GrantedDisk> disks{};
  friend bool operator==(const Grant&, const Grant&) = default;
};

// Whether VOLUME or VOLUME@WHEN means the same whenever it is read.
bool IsFixedName(std::string_view name);

std::string EncodeGrants(const std::vector<Grant>& grants);
Result<std::vector<Grant>> DecodeGrants(std::string_view text);

// The head of AgentOp::kGrant.
enum class GrantChange : std::uint8_t {
  kReplace = 0,
  kAdd = 1,
  kRemove = 2,  // The disks named, or if there are none, the whole grant.
};

// The head of AgentOp::kOnBehalf.
struct Behalf {
  std::uint64_t user = 0;
  std::uint64_t pid = 0;
  std::uint64_t op = 0;  // kListGrants, kOpenPoint or kPreview.
};

// These block.
Status ChangeGrant(const std::string& ark_dir, GrantChange change, const Grant& grant);
Result<std::vector<Grant>> ListGrants(const std::string& ark_dir);
// What the agent would answer that process.
Result<std::string> AskOnBehalf(const std::string& ark_dir, uid_t user, pid_t pid, AgentOp op,
                                std::string_view body);

}  // namespace ark
