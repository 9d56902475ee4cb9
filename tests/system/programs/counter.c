// Preloaded, it counts each thread's heap allocations and mutex locks in the file $ARK_COUNTS/PID,
// which the tests read while the process runs.

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#define EXPORT __attribute__((visibility("default")))

enum { THREADS_MAX = 1024 };

typedef struct Counts {
  uint64_t thread;
  uint64_t allocations;
  uint64_t bytes;
  uint64_t locks;
} Counts;

static Counts* table;
static unsigned threads;
static Counts ignored;
static __thread __attribute__((tls_model("initial-exec"))) Counts* mine;

__attribute__((constructor)) static void open_table(void) {
  const char* folder = getenv("ARK_COUNTS");
  char path[4096];
  (void)snprintf(path, sizeof path, "%s/%d", folder, getpid());
  const int file = open(path, O_RDWR | O_CREAT | O_TRUNC, 0600);
  if (ftruncate(file, THREADS_MAX * sizeof(Counts)) != 0) abort();
  table = mmap(NULL, THREADS_MAX * sizeof(Counts), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  close(file);
}

static Counts* counts(void) {
  if (table == NULL) return &ignored;
  if (mine == NULL) {
    const unsigned slot = __atomic_fetch_add(&threads, 1, __ATOMIC_RELAXED);
    mine = slot < THREADS_MAX ? &table[slot] : &ignored;
    mine->thread = (uint64_t)gettid();
  }
  return mine;
}

static void* counted(void* memory, size_t bytes) {
  counts()->allocations++;
  counts()->bytes += bytes;
  return memory;
}

// NOLINTBEGIN(readability-identifier-naming): glibc's names.
void* __libc_malloc(size_t size);
void* __libc_calloc(size_t count, size_t size);
void* __libc_realloc(void* old, size_t size);
void* __libc_memalign(size_t alignment, size_t size);
// NOLINTEND(readability-identifier-naming)

EXPORT void* malloc(size_t size) { return counted(__libc_malloc(size), size); }
EXPORT void* calloc(size_t count, size_t size) {
  return counted(__libc_calloc(count, size), count * size);
}
EXPORT void* realloc(void* old, size_t size) { return counted(__libc_realloc(old, size), size); }
EXPORT void* aligned_alloc(size_t alignment, size_t size) {
  return counted(__libc_memalign(alignment, size), size);
}
EXPORT int posix_memalign(void** memory, size_t alignment, size_t size) {
  *memory = counted(__libc_memalign(alignment, size), size);
  return *memory != NULL ? 0 : ENOMEM;
}

EXPORT int pthread_mutex_lock(pthread_mutex_t* mutex) {
  static int (*real)(pthread_mutex_t*);
  if (real == NULL) real = dlsym(RTLD_NEXT, "pthread_mutex_lock");
  counts()->locks++;
  return real(mutex);
}
