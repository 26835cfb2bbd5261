/* What the launcher needs of an accelerator's driver. A library is linked with one of cuda.c and
 * opencl.c. Every failure is reported in `context`.
 */
#ifndef NNKILN_DEVICE_H
#define NNKILN_DEVICE_H

#include "../runtime.h"

#pragma GCC visibility push(hidden)

enum { KILN_DEVICE_NAME_BYTES = 256 };

/* The library's kernels and weights on one device. Any number of threads may use it. */
typedef struct kiln_device kiln_device;
/* A context's own share: an ordered stream of work, and an arena on the device. */
typedef struct kiln_queue kiln_queue;

/* Opens the driver, counts its devices and proposes one. No two calls of these three overlap. */
nnkiln_status kiln_find_devices(nnkiln_context *context, int32_t *count, int32_t *best);
/* Even after a failure, a `*device` that is not null must be closed. So must a `*queue`. */
nnkiln_status kiln_open_device(nnkiln_context *context, int32_t number, char *name,
                               kiln_device **device);
void kiln_close_device(kiln_device *device);

nnkiln_status kiln_open_queue(nnkiln_context *context, kiln_device *device, kiln_queue **queue);
void kiln_close_queue(kiln_queue *queue);

/* Each frees the queue's present arena first. The device can reach the one on the host. */
nnkiln_status kiln_replace_host_arena(nnkiln_context *context, kiln_queue *queue, size_t bytes,
                                      char **data);
nnkiln_status kiln_replace_device_arena(nnkiln_context *context, kiln_queue *queue, size_t bytes);

/* Runs the steps from `first` up to `end`, and returns when the device is idle, even on failure.
 * `times`, if not null, gets their starts and ends in nanoseconds since the first began.
 */
nnkiln_status kiln_run_queue(nnkiln_context *context, kiln_queue *queue, int32_t first, int32_t end,
                             int64_t *times);

/* launcher.c: fills `table` with the addresses of `count` functions of the first of `files` that
 * can be opened. The driver is never closed, since its threads and exit handlers would remain.
 */
nnkiln_status kiln_open_driver(nnkiln_context *context, const char *api, const char *const *files,
                               const char *const *names, size_t count, void *table);

/* launcher.c: adds to the error's text which step could not be launched. */
nnkiln_status kiln_blame_kernel(nnkiln_context *context, nnkiln_status status, int32_t step);

static inline const kiln_argument *kiln_arguments_of(const kiln_step *step) {
  return &kiln_tables.arguments[step->first_argument];
}

#pragma GCC visibility pop

#endif
