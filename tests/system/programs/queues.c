// SPDX-License-Identifier: GPL-2.0-or-later

// Usage: queues TRANSMIT_THREADS VOLUME...
//
// Drives the QEMU driver's bridge as a guest with many queues would. Several threads share the
// first volume, each later one has one, and all check every byte that they read. For each line of
// input, the main thread waits for each to make more requests, opens and closes a disk meanwhile,
// and prints "ready". The volumes are new, and have at least 8 MiB.

#include <stdatomic.h>
#include <stdio.h>

#include "qemu-block/bridge.h"

enum {
  QUEUES_OF_FIRST = 4,
  REGION_SECTORS = (2 << 20) / ARK_SECTOR_BYTES,
  REQUESTS_PER_LINE = 100,
};

typedef struct Disk {
  Bridge* bridge;
  ark_volume* volume;
} Disk;

typedef struct Queue {
  Disk* disk;
  uint64_t start;
  unsigned seed;
  atomic_int requests;
  pthread_t thread;
} Queue;

// Relaxed throughout: the test's own signals must not order the threads that it watches.
static atomic_bool stopping;
static ark_client_options client_options = {.struct_size = sizeof client_options};

static void check(bool good, const char* message) {
  if (good) return;
  (void)fprintf(stderr, "%s\n", message);
  _exit(1);
}

static Disk open_disk(const char* name, uint64_t flags, AioContext* context) {
  Error* error = NULL;
  Disk disk = {bridge_new(&client_options, &error)};
  check(disk.bridge != NULL, error);
  const ark_open_options options = {.struct_size = sizeof options, .flags = flags};
  Request request;
  ark_open(bridge_begin(disk.bridge, &request), name, &options, &disk.volume, bridge_on_done,
           &request);
  bridge_finish(&request, &error);
  check(error == NULL, error);
  bridge_attach(disk.bridge, context, true);
  return disk;
}

static void close_disk(Disk disk) {
  bridge_detach(disk.bridge);
  Error* error = NULL;
  Request request;
  bridge_begin(disk.bridge, &request);
  ark_deactivate(disk.volume, bridge_on_done, &request);
  bridge_finish(&request, &error);
  check(error == NULL, error);
  bridge_free(disk.bridge, disk.volume);
}

static void transfer(const Queue* queue, bool writes, size_t offset, struct iovec piece) {
  Error* error = NULL;
  Request request;
  bridge_co_begin(queue->disk->bridge, &request);
  (writes ? ark_writev : ark_readv)(queue->disk->volume, queue->start + offset, &piece, 1,
                                    bridge_on_done, &request);
  bridge_co_finish(&request, &error);
  check(error == NULL, error);
}

static void* run_queue(void* opaque) {
  Queue* queue = opaque;
  pthread_setname_np(pthread_self(), "queue");
  g_autofree char* model = g_malloc0((size_t)REGION_SECTORS * ARK_SECTOR_BYTES);
  g_autofree char* found = g_malloc((size_t)REGION_SECTORS * ARK_SECTOR_BYTES);
  for (bool last = false; !last;) {
    last = atomic_load_explicit(&stopping, memory_order_relaxed);
    // Now and then one that is larger than a socket's buffer, and spans servers.
    const int most = rand_r(&queue->seed) % 64 == 0 ? REGION_SECTORS : 32;
    const size_t sectors = last ? REGION_SECTORS : 1 + rand_r(&queue->seed) % most;
    const size_t offset = rand_r(&queue->seed) % (REGION_SECTORS - sectors + 1) * ARK_SECTOR_BYTES;
    const size_t bytes = sectors * ARK_SECTOR_BYTES;
    if (!last && rand_r(&queue->seed) % 2 == 0) {
      for (size_t at = offset; at < offset + bytes; at += 64) {
        model[at] = (char)rand_r(&queue->seed);
      }
      transfer(queue, true, offset, (struct iovec){model + offset, bytes});
    } else {
      transfer(queue, false, offset, (struct iovec){found, bytes});
      check(memcmp(found, model + offset, bytes) == 0, "a read gave the wrong data");
    }
    atomic_fetch_add_explicit(&queue->requests, 1, memory_order_relaxed);
  }
  return NULL;
}

int main(int argc, char** argv) {
  check(argc > 2, "name a number of threads, and volumes");
  client_options.transmit_threads = strtoul(argv[1], NULL, 10);
  AioContext* const contexts[] = {start_iothread(), start_iothread(), start_iothread()};
  const int disk_count = argc - 2;
  const int queue_count = disk_count - 1 + QUEUES_OF_FIRST;
  g_autofree Disk* disks = g_new0(Disk, disk_count);
  g_autofree Queue* queues = g_new0(Queue, queue_count);
  for (int i = 0; i < queue_count; i++) {
    if (i < disk_count) disks[i] = open_disk(argv[2 + i], ARK_OPEN_ACTIVATE, contexts[i % 3]);
    const uint64_t region = i < disk_count ? 0 : i - disk_count + 1;
    queues[i].disk = &disks[i < disk_count ? i : 0];
    queues[i].start = region * REGION_SECTORS * ARK_SECTOR_BYTES;
    queues[i].seed = i;
    check(pthread_create(&queues[i].thread, NULL, run_queue, &queues[i]) == 0, "no thread");
  }

  char line[64];
  while (puts("ready") >= 0 && fflush(stdout) == 0 && fgets(line, sizeof line, stdin) != NULL) {
    for (int i = 0; i < queue_count; i++) {
      atomic_store_explicit(&queues[i].requests, 0, memory_order_relaxed);
    }
    for (int i = 0, turn = 0; i < queue_count; turn++) {
      const Disk extra = open_disk(argv[2], 0, contexts[turn % 3]);
      // With no time to wait, it is still unanswered when the disk closes.
      bridge_allocated(extra.bridge, extra.volume, 0);
      bridge_begin_batch(disks[0].bridge);
      close_disk(extra);
      bridge_end_batch(disks[0].bridge);
      g_usleep(10000);
      i += atomic_load_explicit(&queues[i].requests, memory_order_relaxed) >= REQUESTS_PER_LINE;
    }
  }
  atomic_store_explicit(&stopping, true, memory_order_relaxed);
  for (int i = 0; i < queue_count; i++) pthread_join(queues[i].thread, NULL);
  for (int i = 0; i < disk_count; i++) close_disk(disks[i]);
  return 0;
}
