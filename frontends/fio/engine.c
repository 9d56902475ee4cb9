// SPDX-License-Identifier: GPL-2.0-or-later

// fio's "ark" engine. Preloading registers it under that name, and does nothing in other programs.
// Each job has its own client, made in the job's own thread or process.

// clang-format off
#include "config-host.h"
#include "fio.h"
#include "optgroup.h"
// clang-format on

#include <ark/ark.h>

// fio provides these; any other program must still be able to load us.
#pragma weak fio_version_string
#pragma weak log_err
#pragma weak register_ioengine

typedef struct Options {
  void* reserved;  // fio takes an offset of 0 to mean "no field".
  char* volume;
  unsigned int transmit_threads;
  char* transmit_cpus;
} Options;

typedef struct Job {
  ark_client* client;
  ark_volume* volume;
  int last_result;
  // Finished requests, in a ring that fio's depth cannot overfill. The counters only grow:
  // [batch, reaped) is what getevents last gave to fio, and [reaped, finished) is still to give.
  uint64_t batch;
  uint64_t reaped;
  uint64_t finished;
  uint64_t mask;
  struct io_u* ring[];
} Job;

static struct fio_option options[] = {
    {.name = "volume",
     .lname = "Ark volume",
     .type = FIO_OPT_STR_STORE,
     .off1 = offsetof(Options, volume),
     .help = "VOLUME or VOLUME@WHEN; $jobnum stands for the job's number under numjobs",
     .category = FIO_OPT_C_ENGINE,
     .group = FIO_OPT_G_INVALID},
    {.name = "transmit_threads",
     .lname = "Ark transmission threads",
     .type = FIO_OPT_INT,
     .off1 = offsetof(Options, transmit_threads),
     .help = "Threads that send and receive for each job; with 0 the job does it",
     .category = FIO_OPT_C_ENGINE,
     .group = FIO_OPT_G_INVALID},
    {.name = "transmit_cpus",
     .lname = "Ark transmission CPUs",
     .type = FIO_OPT_STR_STORE,
     .off1 = offsetof(Options, transmit_cpus),
     .help = "Pins those threads to these CPUs in turn, as in 2,4-7",
     .category = FIO_OPT_C_ENGINE,
     .group = FIO_OPT_G_INVALID},
    {.name = NULL},
};

static int fail(struct thread_data* td, int result, const char* message) {
  log_err("fio: ark: %s\n", message);
  td_verror(td, -result, "ark");
  return 1;
}

static int open_volume(struct thread_data* td, Job* job, uint64_t flags) {
  static const char variable[] = "$jobnum";
  const Options* given = td->eo;
  const char* name = given->volume;
  if (name == NULL) return fail(td, -EINVAL, "name the volume with --volume=NAME");
  char numbered[PATH_MAX];
  const char* number = strstr(name, variable);
  if (number != NULL) {
    (void)snprintf(numbered, sizeof numbered, "%.*s%u%s", (int)(number - name), name,
                   td->subjob_number, number + strlen(variable));
    name = numbered;
  }
  const ark_client_options threads = {.struct_size = sizeof threads,
                                      .transmit_threads = given->transmit_threads,
                                      .transmit_cpus = given->transmit_cpus};
  int result = ark_client_create(&threads, &job->client);
  if (result < 0) return fail(td, result, "cannot create a client");
  const ark_open_options how = {.struct_size = sizeof how, .flags = flags};
  result = ark_open(job->client, name, &how, &job->volume, NULL, NULL);
  return result < 0 ? fail(td, result, ark_last_error(job->client)) : 0;
}

static void close_volume(Job* job) {
  if (job->volume != NULL && ark_close(job->volume, NULL, NULL) < 0) {
    log_err("fio: ark: %s\n", ark_last_error(job->client));
  }
  ark_client_destroy(job->client);
}

// Runs before fio forks, and for every job at the start, so it keeps nothing and takes no volume.
static int engine_setup(struct thread_data* td) {
  if (td->files_index != 1) return fail(td, -EINVAL, "a job has one volume; leave nrfiles at 1");
  Job probe = {0};
  const int failed = open_volume(td, &probe, 0);
  if (!failed) td->files[0]->real_file_size = ark_size(probe.volume);
  close_volume(&probe);
  return failed;
}

static int engine_init(struct thread_data* td) {
  uint64_t slots = 1;
  while (slots < td->o.iodepth) slots *= 2;
  Job* job = calloc(1, sizeof(Job) + (slots * sizeof(struct io_u*)));
  if (job == NULL) return fail(td, -ENOMEM, "out of memory");
  job->mask = slots - 1;
  td->io_ops_data = job;
  const bool writes =
      ((td_write(td) || td_trim(td)) && !td->o.verify_only) || td->o.trim_percentage;
  return open_volume(td, job, writes ? ARK_OPEN_ACTIVATE : 0);
}

static int engine_io_u_init(struct thread_data* td, struct io_u* io_u) {
  io_u->engine_data = td->io_ops_data;
  return 0;
}

// fio frees its buffers before it cleans up, and reads in flight would still fill them.
static int engine_close_file(struct thread_data* td, struct fio_file* file) {
  const Job* job = td->io_ops_data;
  while (ark_poll(job->client, -1) > 0) {
  }
  return 0;
}

static void engine_cleanup(struct thread_data* td) {
  Job* job = td->io_ops_data;
  if (job != NULL) close_volume(job);
  free(job);
}

static void on_done(void* context, int result, const char* message) {
  struct io_u* io_u = context;
  Job* job = io_u->engine_data;
  if (result < 0 && result != job->last_result) log_err("fio: ark: %s\n", message);
  job->last_result = result;
  io_u->error = -result;
  job->ring[job->finished++ & job->mask] = io_u;
}

static enum fio_q_status engine_queue(struct thread_data* td, struct io_u* io_u) {
  const Job* job = td->io_ops_data;
  const struct iovec data = {io_u->xfer_buf, io_u->xfer_buflen};
  switch (io_u->ddir) {
    case DDIR_READ:
      ark_readv(job->volume, io_u->offset, &data, 1, on_done, io_u);
      return FIO_Q_QUEUED;
    case DDIR_WRITE:
      ark_writev(job->volume, io_u->offset, &data, 1, on_done, io_u);
      return FIO_Q_QUEUED;
    case DDIR_TRIM:
      ark_zero(job->volume, io_u->offset, io_u->xfer_buflen, on_done, io_u);
      return FIO_Q_QUEUED;
    default:
      // A sync covers the writes that have completed, and those are durable.
      if (!ddir_sync(io_u->ddir)) io_u->error = EINVAL;
      return FIO_Q_COMPLETED;
  }
}

// By default fio reaps and replaces one request at a time. Holding the replacements until it has
// seen the whole batch of replies sends them together, as a virtio queue would.
static int engine_commit(struct thread_data* td) {
  const Job* job = td->io_ops_data;
  if (job->reaped == job->finished) ark_submit(job->client);
  return 0;
}

static int engine_getevents(struct thread_data* td, unsigned int least, unsigned int most,
                            const struct timespec* timeout) {
  Job* job = td->io_ops_data;
  const int64_t limit_ns = timeout ? (timeout->tv_sec * 1000000000) + timeout->tv_nsec : -1;
  if (least == 0 && job->reaped == job->finished) ark_poll(job->client, 0);
  while (job->finished - job->reaped < least && ark_poll(job->client, limit_ns) > 0) {
  }
  const uint64_t ready = job->finished - job->reaped;
  job->batch = job->reaped;
  job->reaped += ready < most ? ready : most;
  return (int)(job->reaped - job->batch);
}

static struct io_u* engine_event(struct thread_data* td, int index) {
  const Job* job = td->io_ops_data;
  return job->ring[(job->batch + index) & job->mask];
}

// The volume is open for the whole job, and has no cache to drop.
static int engine_ignore_file(struct thread_data* td, struct fio_file* file) { return 0; }

// The name that fio looks for when it is given --ioengine=external:PATH.
__attribute__((visibility("default"))) struct ioengine_ops ioengine = {
    .name = "ark",
    .version = FIO_IOOPS_VERSION,
    .flags = FIO_DISKLESSIO | FIO_NODISKUTIL | FIO_NOEXTEND | FIO_NO_OFFLOAD,
    .setup = engine_setup,
    .init = engine_init,
    .io_u_init = engine_io_u_init,
    .open_file = engine_ignore_file,
    .invalidate = engine_ignore_file,
    .unlink_file = engine_ignore_file,
    .close_file = engine_close_file,
    .cleanup = engine_cleanup,
    .queue = engine_queue,
    .commit = engine_commit,
    .getevents = engine_getevents,
    .event = engine_event,
    .options = options,
    .option_struct_size = sizeof(Options),
};

static void log_to_fio(int priority, const char* message) { log_err("fio: ark: %s\n", message); }

__attribute__((constructor)) static void register_engine(void) {
  if (register_ioengine == NULL || fio_version_string == NULL) return;
  // fio's structs change between releases, even when its engine version does not.
  if (strcmp(fio_version_string, ARK_FIO_VERSION) != 0) {
    (void)fprintf(stderr,
                  "ark: the engine was built for " ARK_FIO_VERSION
                  ", not %s. Use that fio, or build Ark again with tools/install.\n",
                  fio_version_string);
    ioengine.version = 0;
    return;
  }
  ark_set_logger(log_to_fio);
  register_ioengine(&ioengine);
}
