// SPDX-License-Identifier: GPL-2.0-or-later

// What LD_PRELOAD names. QEMU cannot load a module that it has not heard of, and has no stable ABI,
// so this loads the driver only into the release that it was compiled for. It needs nothing but
// libc, and does nothing in the other programs that inherit the preload.

#include <dlfcn.h>
#include <errno.h>
#include <link.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>

// Every QEMU program exports this.
extern void register_module_init(void (*init)(void), int type) __attribute__((weak));

// No symbol tells the release, but each program holds the text that its --version prints.
static const char kBanner[] = " " ARK_QEMU_VERSION " (Debian ";

// Called for the program first, and stops there.
static int find_banner(struct dl_phdr_info* program, size_t size, void* found) {
  (void)size;
  for (size_t i = 0; i < program->dlpi_phnum && !*(bool*)found; i++) {
    const ElfW(Phdr)* segment = &program->dlpi_phdr[i];
    if (segment->p_type != PT_LOAD || (segment->p_flags & (PF_R | PF_W)) != PF_R) continue;
    // NOLINTNEXTLINE(performance-no-int-to-ptr): ELF gives addresses as numbers.
    const void* start = (const void*)(program->dlpi_addr + segment->p_vaddr);
    *(bool*)found = memmem(start, segment->p_filesz, kBanner, strlen(kBanner)) != NULL;
  }
  return 1;
}

__attribute__((constructor)) static void load_driver(void) {
  if (register_module_init == NULL) return;
  // libvirt's guests share a user, and could otherwise read each other's memory and descriptors.
  // Each exec undoes this, so the emulator cannot do it.
  // NOLINTNEXTLINE(concurrency-mt-unsafe): the program has not started.
  if (getenv("ARK_UNTRACEABLE") != NULL) prctl(PR_SET_DUMPABLE, 0);
  bool matches = false;
  dl_iterate_phdr(find_banner, &matches);
  if (!matches) {
    (void)fprintf(stderr,
                  "ark: the driver was built for Debian's QEMU " ARK_QEMU_VERSION
                  ", and %s is another version, so ark:// disks are unavailable, and "
                  "libvirt's Ark disks go through the slower NBD gateway. "
                  "Use that QEMU, or build Ark again with tools/install.\n",
                  program_invocation_short_name);
  } else if (dlopen("$ORIGIN/ark-qemu-driver.so", RTLD_NOW) == NULL) {
    // NOLINTNEXTLINE(concurrency-mt-unsafe): the program has not started.
    (void)fprintf(stderr, "ark: cannot load the QEMU driver: %s. Install Ark again.\n", dlerror());
  }
}
