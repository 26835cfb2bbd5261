/* Strains the sessions of a decoder that takes tokens, a mask and positions, and gives logits.
 * Each must give what an undisturbed one gave, whose last logits are printed for the test to check.
 */
#undef NDEBUG
#include <assert.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>

#include "nnkiln.h"

enum { VOCABULARY = 128, POSITIONS = 4096, SHORT = 40, THREADS = 4, MANY = 1 << 20 };

int fail_request(int number);
void exhaust(int is_exhausted);

static const nnkiln_model *model;
static int64_t tokens[POSITIONS + 1], ones[POSITIONS + 1], positions[POSITIONS + 1];
static float expected[POSITIONS][VOCABULARY];

static nnkiln_status step(nnkiln_context *context, const int64_t *token, int at, float *logits) {
  nnkiln_input inputs[] = {{token, 8}, {ones, 8 * (size_t)(at + 1)}, {positions + at, 8}};
  nnkiln_output output = {logits, sizeof expected[0]};
  for (int i = 0; i < 3; i++) {
    int64_t shape[] = {1, (int64_t)inputs[i].bytes / 8};
    assert(!model->set_input_shape(context, i, shape, 2));
  }
  return model->run(context, inputs, &output);
}

static nnkiln_status check(nnkiln_context *context, int at) {
  float logits[VOCABULARY];
  nnkiln_status status = step(context, tokens + at, at, logits);
  assert(status || !memcmp(logits, expected[at], sizeof logits));
  return status;
}

static void *converse(void *pool) {
  nnkiln_context *context;
  float logits[VOCABULARY];
  int64_t unknown = VOCABULARY;
  assert(!model->create_with_executor(pool, &context));
  assert(!check(context, 0) && !check(context, 0)); /* there is no session yet */
  for (int round = 0; round < 2; round++) {
    assert(!model->begin_session(context));
    for (int at = 0; at < SHORT; at++) {
      assert(step(context, &unknown, at, logits) == NNKILN_FAILED);
      assert(!check(context, at));
    }
  }
  model->destroy(context);
  return NULL;
}

/* Memory runs out at each allocation, and the step is tried again. Returns how often it did. */
static int survive_failing(void) {
  nnkiln_context *context;
  int failures = 0;
  assert(!model->create(1, &context) && !model->begin_session(context));
  exhaust(1);
  for (int at = 0; at < POSITIONS; at++) {
    fail_request(0);
    for (nnkiln_status status; (status = check(context, at)); failures++) {
      assert(status == NNKILN_MEMORY_ERROR && strstr(model->last_error(context), "cannot allocate"));
      fail_request(2); /* which grants just one */
    }
  }
  exhaust(0);
  model->destroy(context);
  return failures;
}

int main(void) {
  model = nnkiln_get_model();
  assert(model->input_count == 3 && model->output_count == 1 && model->state_count == 2);
  assert(model->begin_session(NULL) == NNKILN_INVALID_PARAMETER);
  for (int i = 0; i <= POSITIONS; i++) tokens[i] = i * 7 % VOCABULARY, ones[i] = 1, positions[i] = i;

  nnkiln_context *context;
  float logits[VOCABULARY];
  assert(!model->create(1, &context) && !model->begin_session(context));
  fail_request(MANY);
  for (int at = 0; at < POSITIONS; at++) assert(!step(context, tokens + at, at, expected[at]));
  int allocations = MANY - fail_request(0);
  assert(step(context, tokens, POSITIONS, logits) == NNKILN_FAILED);
  assert(strstr(model->last_error(context), "out of range"));
  assert(!model->begin_session(context) && !check(context, 0));
  model->destroy(context);

  nnkiln_executor pool;
  pthread_t threads[THREADS];
  assert(!model->create_pool(3, &pool));
  for (int i = 0; i < THREADS; i++) assert(!pthread_create(&threads[i], NULL, converse, &pool));
  for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
  model->destroy_pool(&pool);

  printf("%d %d", allocations, survive_failing());
  for (int i = 0; i < VOCABULARY; i++) printf(" %.9g", expected[POSITIONS - 1][i]);
  return 0;
}
