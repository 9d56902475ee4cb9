/*
 * Writes a greeting to the start of a volume, and reads it back from an event loop.
 *
 *   cc example.c $(pkg-config --cflags --libs ark) -o example && ./example VOLUME
 */
#include <ark/ark.h>
#include <poll.h>
#include <stdio.h>

enum { PENDING = 1 };

static void on_read(void* context, int result, const char* message) {
  if (result < 0) fprintf(stderr, "%s\n", message);
  *(int*)context = result;
}

static int greet(ark_client* client, const char* name) {
  const ark_open_options options = {.struct_size = sizeof options, .flags = ARK_OPEN_ACTIVATE};
  char greeting[ARK_SECTOR_BYTES] = "Hello from libark";
  char copy[ARK_SECTOR_BYTES];
  ark_volume* volume = NULL;

  /* Without a callback, a request blocks. */
  if (ark_open(client, name, &options, &volume, NULL, NULL) < 0 ||
      ark_writev(volume, 0, &(struct iovec){greeting, sizeof greeting}, 1, NULL, NULL) < 0) {
    fprintf(stderr, "%s\n", ark_last_error(client));
    return 1;
  }

  /* With one, it ends in ark_poll(). */
  int result = PENDING;
  ark_readv(volume, 0, &(struct iovec){copy, sizeof copy}, 1, on_read, &result);
  ark_submit(client);
  while (result == PENDING) {
    poll(&(struct pollfd){.fd = ark_client_fd(client), .events = POLLIN}, 1, -1);
    ark_poll(client, 0);
  }
  if (result == 0) puts(copy);
  return ark_close(volume, NULL, NULL) < 0 || result < 0;
}

int main(int argc, char** argv) {
  ark_client* client = NULL;
  if (argc != 2) {
    fprintf(stderr, "usage: %s VOLUME\n", argv[0]);
    return 2;
  }
  if (ark_client_create(NULL, &client) < 0) return 1;
  const int status = greet(client, argv[1]);
  ark_client_destroy(client);
  return status;
}
