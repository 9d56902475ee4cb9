// Usage: load VOLUME TRANSMIT_THREADS
//
// Becomes the writer, and then runs each line "read|write DEPTH REQUESTS FIRST_BLOCK BLOCKS" of its
// input as requests of one block, scattered over those blocks. It prints "ready" before each line.

#include <ark/ark.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static void on_done(void* context, int result, const char* message) {
  (void)context;
  if (result == 0) return;
  (void)fprintf(stderr, "%s\n", message);
  exit(1);
}

static void run_line(ark_client* client, ark_volume* volume, char* line) {
  static unsigned block[ARK_BLOCK_BYTES / sizeof(unsigned)];
  const struct iovec piece = {block, sizeof block};
  const int writes = strcmp(strsep(&line, " "), "write") == 0;
  const long depth = strtol(line, &line, 10);
  const long requests = strtol(line, &line, 10);
  const long first = strtol(line, &line, 10);
  const long blocks = strtol(line, &line, 10);
  for (long started = 0, finished = 0; finished < requests; finished += ark_poll(client, -1)) {
    for (; started < requests && started - finished < depth; started++) {
      const uint64_t offset = (uint64_t)(first + started * 331 % blocks) * ARK_BLOCK_BYTES;
      block[0]++;
      (writes ? ark_writev : ark_readv)(volume, offset, &piece, 1, on_done, NULL);
    }
  }
}

int main(int argc, char** argv) {
  if (argc != 3) return 2;
  const ark_client_options threads = {.struct_size = sizeof threads,
                                      .transmit_threads = strtoul(argv[2], NULL, 10)};
  const ark_open_options options = {.struct_size = sizeof options, .flags = ARK_OPEN_ACTIVATE};
  ark_client* client = NULL;
  ark_volume* volume = NULL;
  if (ark_client_create(&threads, &client) < 0) return 1;
  const int opened = ark_open(client, argv[1], &options, &volume, NULL, NULL);
  on_done(NULL, opened, ark_last_error(client));
  char line[256];
  while (puts("ready") >= 0 && fflush(stdout) == 0 && fgets(line, sizeof line, stdin) != NULL) {
    run_line(client, volume, line);
  }
  const int closed = ark_close(volume, NULL, NULL);
  ark_client_destroy(client);
  return closed < 0;
}
