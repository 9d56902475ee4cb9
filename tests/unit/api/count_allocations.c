// Usage: count-allocations VOLUME
//
// Prints how many heap allocations libark makes while it warms up, and in 10,000 requests after.
// The system tests run it against a real cluster.

#include <ark/ark.h>
#include <stdio.h>

enum { DEPTH = 16, BLOCKS = 1024, WARM_UP = 4000, MEASURED = 10000 };

static size_t allocations;

// NOLINTBEGIN(*-reserved-identifier,cert-dcl*,readability-identifier-naming): glibc's names.
void* __libc_malloc(size_t size);
void* __libc_memalign(size_t alignment, size_t size);
// NOLINTEND(*-reserved-identifier,cert-dcl*,readability-identifier-naming)

__attribute__((visibility("default"))) void* malloc(size_t size) {
  allocations++;
  return __libc_malloc(size);
}

__attribute__((visibility("default"))) void* aligned_alloc(size_t alignment, size_t size) {
  allocations++;
  return __libc_memalign(alignment, size);
}

static void on_done(void* failures, int result, const char* message) {
  if (result == 0) return;
  (void)fprintf(stderr, "%s\n", message);
  ++*(int*)failures;
}

static int run(ark_client* client, ark_volume* volume, int requests) {
  static char block[ARK_BLOCK_BYTES] = "data";
  const struct iovec piece = {block, sizeof block};
  int failures = 0;
  for (int started = 0, finished = 0; finished < requests; finished += ark_poll(client, -1)) {
    for (; started < requests && started - finished < DEPTH; started++) {
      const uint64_t offset = (uint64_t)started * 331 % BLOCKS * ARK_BLOCK_BYTES;
      (started % 3 ? ark_writev : ark_readv)(volume, offset, &piece, 1, on_done, &failures);
    }
  }
  return failures;
}

int main(int argc, char** argv) {
  const ark_open_options options = {.struct_size = sizeof options, .flags = ARK_OPEN_ACTIVATE};
  ark_client* client = NULL;
  ark_volume* volume = NULL;
  if (argc != 2 || ark_client_create(NULL, &client) < 0 ||
      ark_open(client, argv[1], &options, &volume, NULL, NULL) < 0 ||
      run(client, volume, WARM_UP) > 0) {
    return 1;
  }
  const size_t cold = allocations;
  if (run(client, volume, MEASURED) > 0) return 1;
  printf("%zu %zu\n", cold, allocations - cold);
  const int result = ark_close(volume, NULL, NULL);
  ark_client_destroy(client);
  return result < 0;
}
