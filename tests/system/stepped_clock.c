/*
 * Preloaded into a cluster, this adds the seconds in the file $ARK_TEST_CLOCK to the wall clock.
 *
 * Only a program's own readings are changed. Its libraries hand absolute deadlines to the kernel,
 * whose clock has not moved, so they must go on seeing that.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

static const volatile int64_t* step_seconds;
static void* program_base;

__attribute__((constructor)) static void start(void) {
  const int file = open(getenv("ARK_TEST_CLOCK"), O_RDONLY | O_CLOEXEC);
  step_seconds = mmap(NULL, sizeof(*step_seconds), PROT_READ, MAP_SHARED, file, 0);
  close(file);
  struct dl_find_object program;
  if (step_seconds == MAP_FAILED || _dl_find_object((void*)getauxval(AT_ENTRY), &program) != 0) {
    abort();
  }
  program_base = program.dlfo_map_start;
}

int clock_gettime(clockid_t clock, struct timespec* now) {
  const long result = syscall(SYS_clock_gettime, clock, now);
  struct dl_find_object caller;
  if (clock == CLOCK_REALTIME && _dl_find_object(__builtin_return_address(0), &caller) == 0 &&
      caller.dlfo_map_start == program_base) {
    now->tv_sec += *step_seconds;
  }
  return (int)result;
}
