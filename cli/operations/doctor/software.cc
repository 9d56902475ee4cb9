// Whether the installed programs fit each other: Ark's own, and QEMU with the driver.

#include <fmt/format.h>
#include <sys/utsname.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <sstream>

#include "cli/local/installation.h"
#include "cli/operations/doctor/checks.h"
#include "restore/subprocess.h"

namespace ark::doctor {
namespace {

std::string Target(const std::string& link) {
  std::error_code ignored;
  return std::filesystem::read_symlink(link, ignored);
}

std::string LineWith(const std::string& text, std::string_view part) {
  std::istringstream lines(text);
  for (std::string line; std::getline(lines, line);) {
    if (line.find(part) != std::string::npos) return line;
  }
  return {};
}

// The loader holds the text that it looks for in a QEMU: " 7.2.0 (Debian ".
std::string QemuVersionOf(const std::string& loader) {
  std::ostringstream contents;
  contents << std::ifstream(loader).rdbuf();
  const std::string bytes = contents.str();
  const std::size_t end = bytes.find(" (Debian ");
  if (end == std::string::npos || end == 0) return "of an unknown version";
  const std::size_t begin = bytes.rfind(' ', end - 1) + 1;
  return bytes.substr(begin, end - begin);
}

// Asks the program itself, with the driver loaded as for a guest. Nothing if it is not installed.
void CheckQemuProgram(const std::string& program, std::vector<std::string> list_formats,
                      const Result<std::string>& loader, Findings& findings) {
  const Result<ProgramOutput> version = RunProgram({program, "--version"});
  if (!version) {
    findings.push_back({"qemu", program, Verdict::kSkipped, "it is not installed"});
    return;
  }
  const std::string banner = version->out.substr(0, version->out.find('\n'));
  if (!loader) {
    findings.push_back({"qemu", program, Verdict::kWarning,
                        banner + ", but there is no driver: " + loader.error().message(),
                        "install Ark's QEMU driver, or guests have only the slower NBD gateway"});
    return;
  }
  list_formats.insert(list_formats.begin(), {Target("/proc/self/exe"), "exec", program});
  const ProgramOutput listed = RunProgram(list_formats).value_or(ProgramOutput());
  std::istringstream words(listed.out);
  if (std::find(std::istream_iterator<std::string>(words), {}, "ark") !=
      std::istream_iterator<std::string>()) {
    findings.push_back({"qemu", program, Verdict::kOk, banner + " loads the driver"});
    return;
  }
  const std::string complaint = LineWith(listed.err, "cannot load");
  findings.push_back({"qemu", program, Verdict::kFailed,
                      fmt::format("{} does not load the driver{}{}", banner.empty() ? "it" : banner,
                                  complaint.empty() ? "" : ": ", complaint),
                      fmt::format("install Debian's QEMU {}, or a build of Ark for this QEMU",
                                  QemuVersionOf(*loader))});
}

}  // namespace

void CheckReleases(const std::vector<Process>& daemons, Findings& findings) {
  const std::size_t before = findings.size();
  for (const char* program : {"ark-manager", "ark-chunk", "ark-store", "ark-agent"}) {
    const Result<std::string> path = FindDaemonProgram(program);
    if (!path) continue;
    const Result<ProgramOutput> version = RunProgram({*path, "--version"});
    const std::string line = version ? version->out.substr(0, version->out.find('\n')) : "";
    if (line.ends_with(" " ARK_VERSION)) continue;
    findings.push_back(
        {"release", program, line.empty() ? Verdict::kFailed : Verdict::kWarning,
         line.empty() ? *path + " does not run" : line + " is installed beside ark " ARK_VERSION,
         "install all of this host's Ark packages from one release"});
  }
  for (const Process& daemon : daemons) {
    if (!Target(fmt::format("/proc/{}/exe", daemon.pid)).ends_with(" (deleted)")) continue;
    findings.push_back({"release", daemon.name, Verdict::kWarning,
                        "its program has been replaced since it started",
                        "restart it, under 'ark node maintenance'"});
  }
  if (findings.size() == before) findings.push_back({"release", "", Verdict::kOk, ARK_VERSION});
}

void CheckQemu(Findings& findings) {
  const Result<std::string> loader = FindPreload("ark-qemu.so");
  if (loader) {
    findings.push_back(
        {"driver", "", Verdict::kOk, "built for Debian's QEMU " + QemuVersionOf(*loader)});
  } else {
    findings.push_back({"driver", "", Verdict::kSkipped, "it is not installed"});
  }
  utsname system{};
  uname(&system);
  CheckQemuProgram(fmt::format("qemu-system-{}", system.machine),
                   {"-machine", "none", "-display", "none", "-drive", "format=help"}, loader,
                   findings);
  CheckQemuProgram("qemu-img", {"--help"}, loader, findings);
}

}  // namespace ark::doctor
