// SPDX-License-Identifier: GPL-2.0-or-later

// What a libvirt domain names as its <emulator>: the host's own QEMU, with the loader beside this
// program preloaded. It is no script, so that AppArmor need not let a guest's profile run a shell.

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

// NOLINTBEGIN(concurrency-mt-unsafe): there is one thread.
int main(int argc, char** argv) {
  char folder[PATH_MAX] = {0};
  if (argc < 1 || readlink("/proc/self/exe", folder, sizeof folder - 1) <= 0) {
    perror("ark-emulator: cannot find its own folder in /proc/self/exe");
    return EXIT_FAILURE;
  }
  *strrchr(folder, '/') = '\0';
  // LD_PRELOAD cannot hold a path with spaces, but LD_LIBRARY_PATH can.
  char* loader = NULL;
  if (strchr(folder, ' ') == NULL && asprintf(&loader, "%s/ark-qemu.so", folder) > 0) {
    setenv("LD_PRELOAD", loader, 1);
  } else {
    setenv("LD_LIBRARY_PATH", folder, 1);
    setenv("LD_PRELOAD", "ark-qemu.so", 1);
  }
  setenv("ARK_UNTRACEABLE", "1", 1);
  static char qemu[] = ARK_QEMU_PROGRAM;
  argv[0] = qemu;
  execvp(qemu, argv);
  perror("ark-emulator: cannot run " ARK_QEMU_PROGRAM);
  return EXIT_FAILURE;
}
// NOLINTEND(concurrency-mt-unsafe)
