/* Stops an endless model from another thread, and by a time limit. It then has to count to 5. */
#include <assert.h>
#include <pthread.h>
#include <string.h>
#include <unistd.h>

#include "endless.h"

static const nnkiln_model *model;
static nnkiln_context *context;

static nnkiln_status count_to(int64_t trips) {
  float start = 0, end = -1;
  nnkiln_input inputs[] = {{&trips, sizeof trips}, {&start, sizeof start}};
  nnkiln_status status = model->run(context, inputs, &(nnkiln_output){&end, sizeof end});
  assert(status || end == trips);
  return status;
}

static void *stop(void *unused) {
  while (!model->stop(context)) usleep(100);
  return unused;
}

int main(void) {
  model = nnkiln_model_endless();
  assert(!model->create(2, &context));
  assert(!model->stop(context) && !model->stop(NULL) && !count_to(5));

  pthread_t stopper;
  assert(!pthread_create(&stopper, NULL, stop, NULL));
  assert(count_to(INT64_MAX) == NNKILN_TIMEOUT && strstr(model->last_error(context), "stopped"));
  assert(!pthread_join(stopper, NULL) && !count_to(5));

  assert(!model->set_timeout(context, 1000000));
  assert(count_to(INT64_MAX) == NNKILN_TIMEOUT && strstr(model->last_error(context), "0.001 s"));
  assert(!model->set_timeout(context, INT64_MAX) && !count_to(5));

  size_t bytes;
  assert(model->get_arena_bytes(context, &bytes) == NNKILN_UNSUPPORTED);
  model->destroy(context);
}
