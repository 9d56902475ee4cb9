// In `ark`: hands the command line, already checked, to ark-libvirt.

#include <unistd.h>

#include <cerrno>
#include <fstream>

#include "cli/libvirt/commands.h"
#include "cli/local/installation.h"
#include "restore/subprocess.h"

namespace ark {

Status RunLibvirtCommand(LibvirtCommand /*command*/, Invocation& /*call*/) {
  ARK_ASSIGN(const std::string program, FindDaemonProgram("ark-libvirt"));
  std::vector<std::string> words;
  std::ifstream line("/proc/self/cmdline");
  for (std::string word; std::getline(line, word, '\0');) words.push_back(word);
  execv(program.c_str(), NullTerminated(words).data());
  return Error::FromErrno(errno, "cannot run " + program);
}

}  // namespace ark
