#pragma once

// Changes which daemons a folder has. Once made, they answer to `ark up` and `ark down`.

#include <functional>
#include <string>
#include <vector>

#include "base/fd.h"
#include "cli/local/layout.h"

namespace ark {

// Whether anything is there, even a dangling link.
bool PathExists(const std::string& path);
Status MakePrivateFolder(const std::string& path);
// Makes others who would start or stop the folder's daemons wait.
Result<Fd> LockFolder(const std::string& ark_dir);

// Records `layout` and starts its dead daemons. Requires the lock.
Result<std::vector<std::string>> StartLayout(const std::string& ark_dir, const Layout& layout);
// The same for a folder that has no layout yet. A failure is undone, so that the next try may have
// other options and no space stays taken; only what this call created is removed.
Result<std::vector<std::string>> StartFirstLayout(const std::string& ark_dir, const Layout& layout);

// kExists if the folder has daemons or managers on record.
Status CheckUnused(const std::string& ark_dir);
// Makes this host a node of a larger cluster.
Status CreateNode(const std::string& ark_dir, const NodeSettings& node,
                  const std::vector<std::string>& managers);
// `add` gives the layout one more daemon, which is kept only if it starts. Returns its name.
Result<std::string> AddDaemon(const std::string& ark_dir, const std::function<void(Layout&)>& add);
Status RestartDaemon(const std::string& ark_dir, const Daemon& daemon);
// Stops the daemon for good, if it is one of this folder's.
Status RetireDaemon(const std::string& ark_dir, const std::string& name, const std::string& path);

}  // namespace ark
