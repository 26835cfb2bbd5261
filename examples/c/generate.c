/* Continues a sequence of tokens with a decoder, taking the likeliest token each time.
 *
 *   nnkiln compile decoder.onnx -o model.so --state auto
 *   cc -I. generate.c ./model.so -o generate
 *   ./generate COUNT TOKEN...
 *
 * It prints COUNT tokens, as numbers. The decoder takes int64 "input_ids", and may take
 * "attention_mask" and "position_ids"; its first output is float32 logits.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "model.h"

enum { MAX_INPUTS = 3, MAX_RANK = 3 };

static const nnkiln_model *model;
static nnkiln_context *context;
static int64_t *tokens, *ones, *positions; /* each for the whole sequence */

static void fail(const char *message) {
  fprintf(stderr, "error: %s\n", message);
  exit(1);
}

static void check(nnkiln_status status) {
  if (status != NNKILN_SUCCESS) fail(model->last_error(context));
}

/* The mask covers the whole sequence, and the others only what is new. */
static nnkiln_input make_input(int32_t index, int64_t start, int64_t end) {
  const nnkiln_tensor *tensor;
  check(model->describe_input(index, &tensor));
  const int64_t *data = NULL;
  int64_t shape[] = {1, end - start};
  if (!strcmp(tensor->name, "input_ids")) data = tokens + start;
  if (!strcmp(tensor->name, "position_ids")) data = positions + start;
  if (!strcmp(tensor->name, "attention_mask")) data = ones, shape[1] = end;
  if (!data || tensor->dtype != NNKILN_INT64) fail("the model has an input of another kind");
  check(model->set_input_shape(context, index, shape, 2));
  nnkiln_input input = {data, (size_t)shape[1] * sizeof *data};
  return input;
}

/* Takes in the tokens from `start` up to `end`, and returns the one to follow them. */
static int64_t next_token(int64_t start, int64_t end) {
  nnkiln_input inputs[MAX_INPUTS];
  for (int32_t i = 0; i < model->input_count; i++) inputs[i] = make_input(i, start, end);
  check(model->run(context, inputs, NULL));

  const nnkiln_tensor *tensor;
  nnkiln_output output;
  int64_t shape[MAX_RANK], best = 0;
  check(model->describe_output(0, &tensor));
  if (tensor->dtype != NNKILN_FLOAT32 || tensor->rank < 1 || tensor->rank > MAX_RANK)
    fail("the model's first output is not float32 logits");
  check(model->get_output_shape(context, 0, shape, tensor->rank));
  check(model->get_output(context, 0, &output));
  int64_t vocabulary = shape[tensor->rank - 1];
  const float *last = (const float *)output.data + output.bytes / sizeof *last - vocabulary;
  for (int64_t token = 1; token < vocabulary; token++)
    if (last[token] > last[best]) best = token;
  return best;
}

int main(int argc, char **argv) {
  if (argc < 3 || atoi(argv[1]) < 0) fail("give how many tokens to generate, and then the prompt's");
  int64_t given = argc - 2, length = given + atoi(argv[1]);
  tokens = (int64_t *)calloc(3 * (size_t)length, sizeof *tokens);
  if (!tokens) fail("out of memory");
  ones = tokens + length;
  positions = ones + length;
  for (int64_t i = 0; i < length; i++) ones[i] = 1, positions[i] = i;
  for (int64_t i = 0; i < given; i++) tokens[i] = atoll(argv[i + 2]);

  model = nnkiln_model_model();
  if (!model->state_count || model->input_count > MAX_INPUTS)
    fail("compile a decoder with --state auto");
  check(model->create(0, &context));
  check(model->begin_session(context));
  for (int64_t start = 0, end = given; end < length; start = end++) {
    tokens[end] = next_token(start, end);
    printf("%lld\n", (long long)tokens[end]);
    fflush(stdout);
  }
  model->destroy(context);
  free(tokens);
  return 0;
}
