/* Runs a compiled model once, on inputs that are all ones, and prints the start of each output.
 *
 *   nnkiln compile model.onnx -o model.so
 *   cc -I. run_model.c ./model.so -o run_model
 *   ./run_model [EXTENT]
 *
 * EXTENT is the size of every dynamic extent, 1 by default. For a library of another name, add
 * -DMODEL_HEADER='"resnet.h"' -DMODEL=nnkiln_model_resnet.
 */
#include <stdio.h>
#include <stdlib.h>

#ifndef MODEL_HEADER
#define MODEL_HEADER "model.h"
#define MODEL nnkiln_model_model
#endif
#include MODEL_HEADER

enum { SHOWN_ELEMENTS = 8 };

static const nnkiln_model *model;
static nnkiln_context *context;

static void check(nnkiln_status status) {
  if (status == NNKILN_SUCCESS) return;
  fprintf(stderr, "error %d: %s\n", (int)status, model->last_error(context));
  exit(1);
}

static void *allocate(size_t count, size_t element_bytes) {
  void *memory = calloc(count + 1, element_bytes);
  if (memory) return memory;
  fprintf(stderr, "out of memory\n");
  exit(1);
}

static void set_to_one(void *data, size_t i, const nnkiln_tensor *tensor) {
  if (tensor->dtype == NNKILN_FLOAT16) ((uint16_t *)data)[i] = 0x3c00;
  else if (tensor->dtype == NNKILN_BFLOAT16) ((uint16_t *)data)[i] = 0x3f80;
  else if (tensor->dtype == NNKILN_FLOAT32) ((float *)data)[i] = 1;
  else if (tensor->dtype == NNKILN_FLOAT64) ((double *)data)[i] = 1;
  else ((char *)data)[i * (size_t)tensor->element_bytes] = 1; /* a little-endian integer */
}

static nnkiln_input make_input(int32_t index, int64_t dynamic_extent) {
  const nnkiln_tensor *tensor;
  check(model->describe_input(index, &tensor));
  int64_t *shape = (int64_t *)allocate((size_t)tensor->rank, sizeof *shape);
  size_t count = 1;
  for (int32_t axis = 0; axis < tensor->rank; axis++) {
    shape[axis] = tensor->shape[axis] < 0 ? dynamic_extent : tensor->shape[axis];
    count *= (size_t)shape[axis];
  }
  check(model->set_input_shape(context, index, shape, tensor->rank));
  free(shape);

  void *data = allocate(count, (size_t)tensor->element_bytes);
  for (size_t i = 0; i < count; i++) set_to_one(data, i, tensor);
  nnkiln_input input = {data, count * (size_t)tensor->element_bytes};
  return input;
}

static void print_output(int32_t index) {
  const nnkiln_tensor *tensor;
  nnkiln_output output;
  check(model->describe_output(index, &tensor));
  check(model->get_output(context, index, &output));
  int64_t *shape = (int64_t *)allocate((size_t)tensor->rank, sizeof *shape);
  check(model->get_output_shape(context, index, shape, tensor->rank));

  printf("%s [", tensor->name);
  for (int32_t axis = 0; axis < tensor->rank; axis++)
    printf("%s%lld", axis ? ", " : "", (long long)shape[axis]);
  printf("]");
  for (size_t i = 0; i < output.bytes / (size_t)tensor->element_bytes && i < SHOWN_ELEMENTS; i++) {
    if (tensor->dtype == NNKILN_FLOAT32) printf(" %g", ((float *)output.data)[i]);
    if (tensor->dtype == NNKILN_INT64) printf(" %lld", (long long)((int64_t *)output.data)[i]);
  }
  printf("\n");
  free(shape);
}

int main(int argc, char **argv) {
  model = MODEL();
  check(model->create(0, &context));

  nnkiln_input *inputs = (nnkiln_input *)allocate((size_t)model->input_count, sizeof *inputs);
  for (int32_t i = 0; i < model->input_count; i++)
    inputs[i] = make_input(i, argc > 1 ? atoll(argv[1]) : 1);

  check(model->run(context, inputs, NULL)); /* the context holds the outputs */
  for (int32_t i = 0; i < model->output_count; i++) print_output(i);

  for (int32_t i = 0; i < model->input_count; i++) free((void *)inputs[i].data);
  free(inputs);
  model->destroy(context);
  return 0;
}
