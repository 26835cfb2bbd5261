/* What the runtime's files share. Each includes this first. */
#ifndef NNKILN_RUNTIME_H
#define NNKILN_RUNTIME_H

#define _GNU_SOURCE
#include <inttypes.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <time.h>

#include "program.h"

#pragma GCC visibility push(hidden)

enum {
  KILN_MAX_THREADS = 256,
  /* Against false sharing: two cache lines, since processors fetch them in pairs. */
  KILN_PADDING = 128
};

/* Memory that only grows. */
typedef struct {
  char *data;
  size_t bytes;
} kiln_region;

/* One step, as planned for the present shapes. */
typedef struct {
  nnkiln_context *context;
  kiln_kernel *kernel;
  void *const *buffers;
  const int64_t *extents;
  int64_t tasks, grain, cycles;
  int32_t workers;
  uint64_t serial; /* different each time that any step is shared out */
} kiln_launch;

/* The cache line before each thread's scratch: what that thread did last. */
typedef struct {
  uint64_t serial;
  int64_t end, unused[4];
  nnkiln_context *context;
  int64_t follows_on; /* read by kernels */
} kiln_last_call;

typedef struct {
  kiln_region owned; /* for a caller who gives no buffer */
  nnkiln_output latest;
} kiln_result;

/* What a run reads of a state. It writes the state's `kiln_result`. */
typedef struct {
  const void *data; /* in `region`, or among the weights */
  kiln_region region;
  size_t bytes; /* that the last run of the session wrote */
} kiln_held_state;

typedef enum { KILN_IDLE, KILN_RUNNING, KILN_STOPPING } kiln_stage;

/* What can end a run early. */
typedef struct {
  _Atomic kiln_stage stage;
  int64_t timeout, deadline; /* in nanoseconds; the first is negative if there is no limit */
  int32_t (*poll)(void);
  int64_t next_poll;
  int64_t unclocked_cycles; /* how much more work may pass before the clock is read */
} kiln_watch;

/* A context's hold on an accelerator. */
typedef struct kiln_attachment kiln_attachment;

struct nnkiln_context {
  /* Workers read these, so a run that succeeds leaves them alone. */
  int64_t *values;
  char *scratch;
  size_t scratch_stride;
  uint64_t float_mode;
  _Atomic int32_t kernel_status;
  char padding[KILN_PADDING];

  _Atomic bool in_use;
  _Atomic bool was_contended; /* the last failure, which could not write `error` */
  nnkiln_executor executor;
  bool owns_pool, resized, has_results;
  bool has_shapes;             /* whether a run with these input shapes reached its end */
  bool is_session, has_state;  /* the second: the next run does not start from the initial state */
  bool state_is_reshaped;      /* since the last resize */
  int32_t steps_begun;         /* by the latest run: one past the index of its last step */
  const kiln_block *block;     /* the one that the arena is laid out for */
  int64_t **input_shapes; /* an extent that has not been set is -1 */
  void **arguments;
  int64_t *extents; /* the steps' own */
  int32_t *caller_arguments, caller_argument_count; /* those that are inputs or outputs */
  kiln_launch *launches;
  kiln_result *results;
  kiln_held_state *states;
  kiln_region arena;
  bool borrows_arena, holds_overflow;
  kiln_watch watch;
  kiln_region *heap_buffers;
  int64_t *block_times;
  kiln_attachment *attachment;
  const char *device_name;
  char error[2048];
  uint64_t launches_shared;
  uint64_t seeded_draws, entropy; /* see draws.c */
};

/* Only a failure calls it, so it and the paths to it are compiled for size, and not inlined. */
#define KILN_COLD __attribute__((cold, noinline))

/* errors.c: `kiln_fail` starts the error's text, and the `kiln_append` functions add to it. */
KILN_COLD __attribute__((format(printf, 3, 4))) nnkiln_status
kiln_fail(nnkiln_context *context, nnkiln_status status, const char *format, ...);
KILN_COLD __attribute__((format(printf, 2, 3))) void kiln_append(nnkiln_context *context,
                                                                 const char *format, ...);
KILN_COLD void kiln_append_shape(nnkiln_context *context, const int64_t *shape,
                                 const char *const *names, int32_t rank);
KILN_COLD void kiln_append_elements(nnkiln_context *context, const void *data, int32_t dtype,
                                    int64_t count);
KILN_COLD nnkiln_status kiln_fail_with_message(nnkiln_context *context, nnkiln_status status,
                                               int32_t phrase);
nnkiln_status kiln_fail_without_context(nnkiln_status status, const char *constant_text);
KILN_COLD nnkiln_status kiln_fail_after_context(nnkiln_status status, const nnkiln_context *failed);
nnkiln_status kiln_fail_for_memory(nnkiln_context *context);
nnkiln_status kiln_check_index(nnkiln_context *context, const char *kind, int32_t index,
                               int32_t count);

/* context.c: a call that uses a context's state locks it, so that a second thread is refused. */
nnkiln_status kiln_try_lock(nnkiln_context *context);
nnkiln_status kiln_unlock(nnkiln_context *context, nnkiln_status status);

/* resource_limits.c: Linux overcommits memory, and kills the process that touches too much. */
int32_t kiln_usable_cores(void);
bool kiln_could_fill(size_t bytes);

bool kiln_cores_differ(void);

/* features.c: the message for the first feature that this CPU lacks, or null. */
const char *kiln_missing_feature(void);

/* stopping.c: a run is between these two, and calls `kiln_check_watch` as it goes. */
void kiln_start_watch(kiln_watch *watch);
void kiln_end_watch(kiln_watch *watch);
nnkiln_status kiln_read_watch(nnkiln_context *context);

/* arena.c: sizes the arena and the scratch for a block's present extents. */
nnkiln_status kiln_reserve_arena(nnkiln_context *context, const kiln_block *block);
void kiln_clear_last_calls(nnkiln_context *context);

/* region.c: growing discards the contents; a failure leaves the region as it was. Of `bytes`,
 * `touched` are sure to be written. */
bool kiln_reserve(kiln_region *region, size_t bytes, size_t touched);
/* The same for memory that is all touched, of which the first `saved` bytes are preserved. */
bool kiln_reserve_state(kiln_region *region, size_t bytes, size_t saved);
void kiln_release(kiln_region *region);

/* resize.c */
nnkiln_status kiln_resize(nnkiln_context *context);
/* Only evaluates and checks the entry block's extents. */
nnkiln_status kiln_compute_extents(nnkiln_context *context);
KILN_COLD const nnkiln_tensor *kiln_first_input_with(kiln_slot symbol);
/* Says what shape the model takes, and the bounds of one axis if it is below the rank. */
KILN_COLD void kiln_append_declaration(nnkiln_context *context, const nnkiln_tensor *tensor,
                                       int32_t axis);
/* Evaluates and checks a block's extents, and readies its steps, but for the caller's memory. */
nnkiln_status kiln_enter_block(nnkiln_context *context, const kiln_block *block);

/* state.c: the extents are bound after those of the caller's inputs. Until the commit, which cannot
 * fail, only a state's `overwriter` changes anything that the next run needs. */
nnkiln_status kiln_bind_state_extents(nnkiln_context *context);
nnkiln_status kiln_bind_state_input(nnkiln_context *context, int32_t state);
nnkiln_status kiln_bind_state_output(nnkiln_context *context, int32_t state);
void kiln_commit_state(nnkiln_context *context);
/* Adds to an error how far the state has grown, which the caller cannot see. */
KILN_COLD void kiln_append_state(nnkiln_context *context);
/* Adds to a run's error that the session needs a reset, if an `overwriter` has run. */
KILN_COLD void kiln_append_overwritten(nnkiln_context *context);

/* assignments.c: makes room for `bytes` in a heap buffer, and preserves the first `saved`. */
nnkiln_status kiln_grow(nnkiln_context *context, int32_t index, int64_t bytes, int64_t saved);
nnkiln_status kiln_assign(nnkiln_context *context, const kiln_block *block);

/* One more than is asked for, since calloc may answer null to a request for nothing. */
#define KILN_ALLOCATE(array, count) ((array) = calloc((size_t)(count) + 1, sizeof *(array)))

#define KILN_LAST_CALL(scratch) ((kiln_last_call *)(scratch) - 1)

static inline int64_t kiln_min(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t kiln_max(int64_t a, int64_t b) { return a > b ? a : b; }

/* With 32-bit addresses a size saturates, at one that nothing can have. */
static inline size_t kiln_size(int64_t bytes) {
  return bytes > PTRDIFF_MAX ? (size_t)PTRDIFF_MAX + 1 : (size_t)bytes;
}

/* Called before work of about `cycles`. A small model's run never gets as far as the clock. */
static inline nnkiln_status kiln_check_watch(nnkiln_context *context, int64_t cycles) {
  enum { LEAST_CYCLES = 2000 }; /* an estimate may be far too low, as for a loop that data ends */
  kiln_watch *watch = &context->watch;
  bool is_due = watch->unclocked_cycles <= 0 ||
                atomic_load_explicit(&watch->stage, memory_order_relaxed) == KILN_STOPPING;
  nnkiln_status status = is_due ? kiln_read_watch(context) : NNKILN_SUCCESS;
  watch->unclocked_cycles -= kiln_max(cycles, LEAST_CYCLES);
  return status;
}

static inline bool kiln_fits_declaration(const nnkiln_tensor *tensor, int32_t axis, int64_t extent) {
  return extent >= tensor->minimum[axis] && extent <= tensor->maximum[axis];
}

/* A session's run leaves the extents as they were, so that the shapes of its results can be read. */
static inline void kiln_forget_last_run(nnkiln_context *context) {
  if (context->state_is_reshaped) context->resized = context->state_is_reshaped = false;
}

static inline int64_t kiln_nanoseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

#pragma GCC visibility pop

#endif
