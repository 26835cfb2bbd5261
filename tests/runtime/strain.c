/* Strains any model whose inputs are float32 or int64. Every run that succeeds must give what a
 * fresh context on one thread gave, which is printed for the test to check.
 */
#undef NDEBUG
#include <assert.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "nnkiln.h"

enum { MOST = 8, CASES = 5, THREADS = 8 };
static const int64_t SIZES[CASES] = {SIZE_LIST}; /* of every dynamic extent */

int fail_request(int number);

static const nnkiln_model *model;
static nnkiln_output expected[CASES][MOST];

/* Inputs count up in a cycle from `first`, in memory that is exactly large enough. */
static nnkiln_status run(nnkiln_context *context, int64_t size, int first, nnkiln_output *outputs) {
  nnkiln_input inputs[MOST];
  nnkiln_status status = NNKILN_SUCCESS;
  for (int i = 0; i < model->input_count; i++) {
    const nnkiln_tensor *tensor;
    int64_t shape[MOST], count = 1;
    assert(!model->describe_input(i, &tensor));
    for (int axis = 0; axis < tensor->rank; axis++)
      count *= shape[axis] = tensor->shape[axis] < 0 ? size : tensor->shape[axis];
    void *data = malloc((size_t)(count * tensor->element_bytes));
    for (int64_t j = 0; j < count; j++)
      if (tensor->dtype == NNKILN_INT64) ((int64_t *)data)[j] = first + j % 5;
      else ((float *)data)[j] = (float)(first + j % 5);
    inputs[i] = (nnkiln_input){data, (size_t)(count * tensor->element_bytes)};
    if (!status) status = model->set_input_shape(context, i, shape, tensor->rank);
  }
  int64_t *times = malloc(2 * (size_t)model->step_count * sizeof *times);
  if (!status) status = model->run_timed(context, inputs, outputs, size % 2 ? times : NULL);
  for (int i = 0; i < model->input_count; i++) free((void *)inputs[i].data);
  free(times);
  return status;
}

static void record(int number) {
  nnkiln_context *context;
  assert(!model->create(1, &context) && !run(context, SIZES[number], 0, NULL));
  for (int i = 0; i < model->output_count; i++) {
    nnkiln_output held;
    assert(!model->get_output(context, i, &held));
    expected[number][i] = (nnkiln_output){malloc(held.bytes + 1), held.bytes};
    memcpy(expected[number][i].data, held.data, held.bytes);
    for (size_t j = 0; j < held.bytes; j++) printf("%02x", ((unsigned char *)held.data)[j]);
    printf("\n");
  }
  model->destroy(context);
}

/* The context holds the even outputs if `alone` says that nobody else can replace them. */
static nnkiln_status check(nnkiln_context *context, int number, int alone) {
  nnkiln_output outputs[MOST], found;
  for (int i = 0; i < model->output_count; i++) {
    size_t bytes = expected[number][i].bytes;
    outputs[i] = (nnkiln_output){alone && i % 2 == 0 ? NULL : malloc(bytes), bytes};
  }
  nnkiln_status status = run(context, SIZES[number], 0, outputs);
  for (int i = 0; i < model->output_count; i++) {
    found = outputs[i];
    if (!status && alone) assert(!model->get_output(context, i, &found));
    if (!status) assert(found.bytes == expected[number][i].bytes);
    if (!status) assert(!memcmp(found.data, expected[number][i].data, found.bytes));
    free(outputs[i].data);
  }
  return status;
}

static void *use_own_context(void *pool) {
  nnkiln_context *context;
  assert(!model->create_with_executor(pool, &context));
  for (int iteration = 0; iteration < 2 * CASES; iteration++) {
    assert(!check(context, iteration % CASES, 1));
    assert(run(context, 3, -1000, NULL) == NNKILN_FAILED && *model->last_error(context));
  }
  model->destroy(context);
  return NULL;
}

static void *misuse_one_context(void *context) {
  for (int iteration = 0; iteration < 20; iteration++) {
    nnkiln_status status = check(context, CASES - 1, 0);
    assert(!status || status == NNKILN_OPERATION_FORBIDDEN);
  }
  return NULL;
}

static void in_threads(void *work(void *), void *argument) {
  pthread_t threads[THREADS];
  for (int i = 0; i < THREADS; i++) assert(!pthread_create(&threads[i], NULL, work, argument));
  for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
}

/* Returns whether the life cycle made as many requests as that. */
static int survive_failing(int request) {
  nnkiln_context *context;
  fail_request(request);
  nnkiln_status status = model->create(3, &context);
  if (status) assert(status == NNKILN_MEMORY_ERROR && !context && !model->create(3, &context));
  for (int number = 0; number < 3; number++)
    if ((status = check(context, number, 1)))
      assert(status == NNKILN_MEMORY_ERROR && !check(context, number, 1));
  model->destroy(context);
  return !fail_request(0);
}

int main(void) {
  model = nnkiln_get_model();
  for (int number = 0; number < CASES; number++) record(number);

  nnkiln_executor pool;
  nnkiln_context *context;
  assert(!model->create_pool(3, &pool) && !model->create_with_executor(&pool, &context));
  in_threads(use_own_context, &pool);
  in_threads(misuse_one_context, context);
  assert(!check(context, 0, 1));
  model->destroy(context);
  model->destroy_pool(&pool);

  int requests = 0;
  while (survive_failing(++requests)) continue;
  assert(requests > 10);
  return 0;
}
