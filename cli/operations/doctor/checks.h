#pragma once

// The checks of `ark doctor`. None of them changes anything, and none needs a running cluster.

#include <sys/types.h>

#include <cstdint>
#include <string>
#include <vector>

namespace ark::doctor {

enum class Verdict : std::uint8_t { kSkipped, kOk, kWarning, kFailed };

struct Finding {
  std::string check;    // Stable, for scripts: see docs/doctor.md.
  std::string subject;  // Which device, daemon or program, if there may be several.
  Verdict verdict = Verdict::kOk;
  std::string summary{};
  std::string advice{};  // What to change. Every warning and failure has some.
};
using Findings = std::vector<Finding>;

// One of Ark's daemons that is running on this host.
struct Process {
  std::string name;
  pid_t pid = 0;
};

// host.cc. Only chunk servers need io_uring.
void CheckKernel(bool has_devices, Findings& findings);
void CheckClocks(Findings& findings);
void CheckLimits(const std::vector<Process>& daemons, Findings& findings);
void CheckCpuIsolation(const std::vector<Process>& daemons, bool polling, Findings& findings);
// The first line of a file under /proc or /sys, or nothing.
std::string FirstLine(const std::string& path);

// device.cc. The device itself is only ever opened for reading.
void CheckDevice(const std::string& path, Findings& findings);

// software.cc.
void CheckReleases(const std::vector<Process>& daemons, Findings& findings);
void CheckQemu(Findings& findings);

// credentials.cc: this host's files, and other hosts' that are about to expire.
void CheckCredentials(const std::string& ark_dir, Findings& findings);

// cluster.cc: the managers' releases and clocks, and etcd. Returns the devices that `host` has.
std::vector<std::string> CheckCluster(const std::string& ark_dir, const std::string& host,
                                      bool expected, Findings& findings);

}  // namespace ark::doctor
