/* Ending a run early: by a call from elsewhere, by a time limit, or by an interpreter's signal. */
#include "runtime.h"

#include <sys/syscall.h>
#include <unistd.h>

enum {
  /* Reading the clock then takes under a thousandth of the time. */
  CYCLES_PER_CLOCK_READ = 200000,
  /* No one notices this wait, and an interpreter may take 5 ms to answer. */
  POLL_NANOSECONDS = 20000000
};

void kiln_start_watch(kiln_watch *watch) {
  bool is_limited = watch->timeout >= 0;
  if (is_limited && __builtin_add_overflow(kiln_nanoseconds(), watch->timeout, &watch->deadline))
    watch->deadline = INT64_MAX;
  watch->unclocked_cycles = is_limited ? 0 : CYCLES_PER_CLOCK_READ;
  watch->next_poll = 0;
  atomic_store_explicit(&watch->stage, KILN_RUNNING, memory_order_relaxed);
}

void kiln_end_watch(kiln_watch *watch) {
  atomic_store_explicit(&watch->stage, KILN_IDLE, memory_order_relaxed);
}

static bool is_interrupted(kiln_watch *watch, int64_t now) {
  if (!watch->next_poll) watch->next_poll = now + POLL_NANOSECONDS;
  if (now < watch->next_poll) return false;
  if (syscall(SYS_gettid) != getpid()) {
    watch->next_poll = INT64_MAX;
    return false;
  }
  watch->next_poll = 0;
  return watch->poll();
}

nnkiln_status kiln_read_watch(nnkiln_context *context) {
  kiln_watch *watch = &context->watch;
  bool is_limited = watch->timeout >= 0;
  int64_t now = is_limited || watch->poll ? kiln_nanoseconds() : 0;
  watch->unclocked_cycles = is_limited ? 0 : CYCLES_PER_CLOCK_READ;
  if (is_limited && now >= watch->deadline)
    return kiln_fail(context, NNKILN_TIMEOUT, "the run did not end within %g s; allow it more time",
                     (double)watch->timeout * 1e-9);
  if (atomic_load(&watch->stage) == KILN_STOPPING || (watch->poll && is_interrupted(watch, now)))
    return kiln_fail(context, NNKILN_TIMEOUT, "the run was stopped");
  return NNKILN_SUCCESS;
}

int32_t kiln_stop(nnkiln_context *context) {
  if (!context) return 0;
  kiln_stage stage = KILN_RUNNING;
  atomic_compare_exchange_strong(&context->watch.stage, &stage, KILN_STOPPING);
  return stage != KILN_IDLE;
}

nnkiln_status kiln_set_timeout(nnkiln_context *context, int64_t nanoseconds) {
  nnkiln_status status = kiln_try_lock(context);
  if (status) return status;
  context->watch.timeout = nanoseconds;
  return kiln_unlock(context, status);
}

nnkiln_status kiln_set_poll(nnkiln_context *context, int32_t (*poll)(void)) {
  nnkiln_status status = kiln_try_lock(context);
  if (status) return status;
  context->watch.poll = poll;
  return kiln_unlock(context, status);
}
