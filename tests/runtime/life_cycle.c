/* Drives the `layer` program through the whole C interface. Run under sanitizers. */
#undef NDEBUG
#include <assert.h>
#include <math.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "nnkiln.h"

static const nnkiln_model *model;

#define REFUSED(call, code, context, text) \
  assert((call) == NNKILN_##code && strstr(model->last_error(context), text))

static void set_rows(nnkiln_context *context, int64_t rows) {
  for (int i = 0; i < 2; i++) assert(!model->set_input_shape(context, i, (int64_t[]){rows, 4}, 2));
}

/* The caller holds the first output and the context the second. */
static void check_run(nnkiln_context *context, int64_t rows) {
  static const float scale[] = {0.5f, -1, 2, 3};
  size_t bytes = (size_t)rows * 16;
  float *x = malloc(bytes), *total = malloc(bytes);
  for (int64_t i = 0; i < rows * 4; i++) x[i] = (float)((i + rows) % 7) / 8;
  set_rows(context, rows);
  nnkiln_output squashed;
  assert(!model->run(context, (nnkiln_input[]){{x, bytes}, {x, bytes}},
                     (nnkiln_output[]){{total, bytes}, {NULL, 0}}));
  assert(!model->get_output(context, 1, &squashed) && squashed.bytes == bytes);
  for (int64_t i = 0; i < rows * 4; i++) {
    assert(total[i] == x[i] * scale[i % 4] + x[i]);
    assert(((float *)squashed.data)[i] == tanhf(total[i]));
  }
  free(x);
  free(total);
}

static void check_descriptions(void) {
  const nnkiln_tensor *tensor;
  assert(model->abi_version == NNKILN_ABI_VERSION && model->struct_bytes == sizeof *model);
  assert(model->input_count == 2 && model->output_count == 2 && model->step_count == 3);
  assert(model->description[0] == '{');
  assert(!model->describe_input(1, &tensor) && !strcmp(tensor->name, "bias"));
  assert(tensor->dtype == NNKILN_FLOAT32 && tensor->element_bytes == 4 && tensor->rank == 2);
  assert(tensor->shape[0] == -1 && !strcmp(tensor->extent_names[0], "rows"));
  assert(tensor->shape[1] == 4 && !tensor->extent_names[1]);
  assert(tensor->minimum[0] == 0 && tensor->maximum[0] == INT64_MAX && tensor->maximum[1] == 4);
  REFUSED(model->describe_output(2, &tensor), INVALID_PARAMETER, NULL, "index");
}

static void check_refusals(void) {
  nnkiln_context *context;
  float x[9] = {0}, y[8];
  nnkiln_input inputs[] = {{x, 32}, {x, 32}};
  nnkiln_output held;
  int64_t shape[2], times[6];
  REFUSED(model->create(-1, &context), INVALID_PARAMETER, NULL, "negative");
  assert(!context);
  REFUSED(model->create(1, NULL), INVALID_PARAMETER, NULL, "null");
  REFUSED(model->create_with_executor(NULL, &context), INVALID_PARAMETER, NULL, "executor");
  REFUSED(model->run(NULL, inputs, NULL), INVALID_PARAMETER, NULL, "null");
  model->destroy(NULL);

  assert(!model->create(0, &context));
  REFUSED(model->run(context, inputs, NULL), OPERATION_FORBIDDEN, context, "set its shape");
  REFUSED(model->get_output(context, 0, &held), OPERATION_FORBIDDEN, context, "no outputs");
  REFUSED(model->set_input_shape(context, 2, shape, 2), INVALID_PARAMETER, context, "no input 2");
  REFUSED(model->set_input_shape(context, 0, NULL, 2), INVALID_PARAMETER, context, "null");
  set_rows(context, INT64_MAX);
  REFUSED(model->run(context, inputs, NULL), INVALID_PARAMETER, context, "overflows");
  set_rows(context, 2);
  REFUSED(model->run(context, NULL, NULL), INVALID_PARAMETER, context, "null");
  REFUSED(model->run(context, (nnkiln_input[]){{x, 32}, {x, 31}}, NULL), INVALID_PARAMETER, context,
          "\"bias\" was given 31 bytes, but its shape needs 32");
  REFUSED(model->run(context, (nnkiln_input[]){{(char *)x + 1, 32}, {x, 32}}, NULL),
          INVALID_PARAMETER, context, "multiple of 4");
  REFUSED(model->run(context, inputs, (nnkiln_output[]){{y, 16}, {NULL, 0}}), INVALID_PARAMETER,
          context, "\"total\" was given 16 bytes");
  assert(!model->get_output_shape(context, 0, shape, 2) && shape[0] == 2 && shape[1] == 4);
  REFUSED(model->get_output_shape(context, 0, shape, 1), INVALID_PARAMETER, context, "room for 1");

  assert(!model->run_timed(context, inputs, NULL, times) && times[0] <= times[5]);
  assert(!model->get_output(context, 0, &held));
  REFUSED(model->run(context, (nnkiln_input[]){{held.data, 32}, {x, 32}}, NULL), INVALID_PARAMETER,
          context, "copy it first");
  REFUSED(model->set_input_shape(context, 0, (int64_t[]){-2, 4}, 2), INVALID_PARAMETER, context,
          "rows from 0 up");
  REFUSED(model->run(context, inputs, NULL), OPERATION_FORBIDDEN, context, "set its shape");
  check_run(context, 5);
  check_run(context, 70000);
  model->destroy(context);
}

static void backwards(void *state, nnkiln_work work, void *job, int64_t tasks, int64_t grain,
                      int32_t workers) {
  assert(grain >= 1 && workers == 3);
  ++*(int *)state;
  while (tasks--) work(job, (int32_t)(tasks % workers), tasks, tasks + 1);
}

static void check_own_executor(void) {
  int launches = 0;
  nnkiln_context *context;
  assert(!model->create_with_executor(&(nnkiln_executor){backwards, &launches, 3}, &context));
  check_run(context, 10);
  assert(launches == 2); /* the third step is too cheap to share */
  model->destroy(context);
}

static void *call_often(void *executor) {
  nnkiln_context *context;
  assert(!model->create_with_executor(executor, &context));
  for (int iteration = 0; iteration < 600; iteration++) {
    check_run(context, iteration * 37 % 300);
    if (iteration % 100 == 0) usleep(3000); /* for the workers to fall asleep */
  }
  model->destroy(context);
  return NULL;
}

static void check_shared_pool(void) {
  nnkiln_executor large;
  assert(!model->create_pool(4, &large));
  nnkiln_executor small = {large.parallel_for, large.state, 2};
  pthread_t other;
  assert(!pthread_create(&other, NULL, call_often, &small));
  call_often(&large);
  pthread_join(other, NULL);
  model->destroy_pool(&large);
}

int main(void) {
  model = nnkiln_get_model();
  check_descriptions();
  check_refusals();
  check_own_executor();
  check_shared_pool();
  return 0;
}
