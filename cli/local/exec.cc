// ark exec

#include <fmt/core.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>

#include "base/text/quantities.h"
#include "cli/command.h"
#include "cli/local/installation.h"
#include "restore/subprocess.h"

namespace ark {
namespace {

void Set(const char* variable, const std::string& value) {
  setenv(variable, value.c_str(), 1);  // NOLINT(concurrency-mt-unsafe): there is one thread.
}

// What the user has there stays first: a sanitizer's runtime insists on that.
void Append(const char* variable, const std::string& entry) {
  const char* old = secure_getenv(variable);
  Set(variable, old == nullptr || *old == '\0' ? entry : fmt::format("{}:{}", old, entry));
}

Status Preload(const std::string& path) {
  // The dynamic linker splits LD_PRELOAD at spaces and colons, but LD_LIBRARY_PATH only at colons
  // and semicolons.
  if (path.find_first_of(" :") == std::string::npos) {
    Append("LD_PRELOAD", path);
  } else if (path.find_first_of(":;") == std::string::npos) {
    const std::size_t slash = path.rfind('/');
    Append("LD_LIBRARY_PATH", path.substr(0, slash));
    Append("LD_PRELOAD", path.substr(slash + 1));
  } else {
    return Error(ErrorCode::kUnsupported,
                 fmt::format("cannot preload {}: install Ark in a folder without ':' in its path",
                             Quote(path)));
  }
  return {};
}

Status Exec(Invocation& call) {
  std::vector<std::string> words = call.All("COMMAND");
  const std::string program = words[0].substr(words[0].rfind('/') + 1);
  // Any other program may be a shell or a wrapper that runs either, and gets what there is.
  const bool is_qemu = program.starts_with("qemu") || program == "kvm";
  const bool is_fio = program == "fio";
  for (const auto& [library, needed] :
       {std::pair("ark-qemu.so", is_qemu), std::pair("ark-fio.so", is_fio)}) {
    if (!needed && (is_qemu || is_fio)) continue;
    const auto path = FindPreload(library);
    if (path) {
      ARK_TRY(Preload(*path));
    } else if (needed) {
      return path.error();
    }
  }
  // Absolute, since QEMU changes its folder when it daemonizes.
  Set("ARK_DIR", call.ark_dir());
  const std::vector<char*> argv = NullTerminated(words);
  execvp(argv[0], argv.data());
  return Error::FromErrno(errno, "cannot run " + Quote(words[0]));
}

const CommandFamily kFamily(Section::kVolumes, [] {
  return std::vector<Command>{{"exec",
                               "Run a QEMU program or fio with access to ark://VOLUME",
                               Exec,
                               {Program("COMMAND", "The program and its arguments")}}};
});

}  // namespace
}  // namespace ark
