/* What makes a random operator's numbers differ from one run to the next. */
#include "runtime.h"

#include <unistd.h>

/* Kernels call this with their scratch, and scramble the result. A seeded operator gets the count
 * of such draws in its context, so that each new context gives the same sequence. */
__attribute__((visibility("hidden"))) uint64_t kiln_draw(char *scratch, int64_t is_seeded) {
  nnkiln_context *context = KILN_LAST_CALL(scratch)->context;
  if (is_seeded) return context->seeded_draws++;
  struct timespec now;
  clock_gettime(CLOCK_REALTIME, &now);
  /* The process and the context tell apart those who draw at the same moment. */
  const uint64_t parts[] = {(uint64_t)now.tv_sec, (uint64_t)now.tv_nsec, (uint64_t)getpid(),
                            (uintptr_t)context};
  for (size_t i = 0; i < sizeof parts / sizeof *parts; i++) {
    context->entropy = (context->entropy ^ parts[i]) * UINT64_C(0x9e3779b97f4a7c15);
    context->entropy ^= context->entropy >> 32;
  }
  return context->entropy;
}
