/* OH_NNExecutor: its lifetime, and what it says of the model's inputs and outputs. */
#include "core.h"

static size_t at_most_int32(int64_t extent) {
  return (size_t)(extent < INT32_MAX ? extent : INT32_MAX);
}

static void fill_port(nn_port *port, const nnkiln_tensor *tensor) {
  port->name = tensor->name;
  port->declared.dtype = (OH_NN_DataType)tensor->dtype;
  port->declared.rank = (uint32_t)tensor->rank;
  for (int32_t axis = 0; axis < tensor->rank; axis++) {
    /* Callers make tensors at a range's ends, in shapes of int32 where 0 is no extent. */
    bool is_open = tensor->minimum[axis] == 0 && tensor->maximum[axis] == INT64_MAX;
    port->declared.shape[axis] = (int32_t)tensor->shape[axis];
    port->minimum[axis] = is_open ? 1 : at_most_int32(tensor->minimum[axis]);
    port->maximum[axis] = at_most_int32(tensor->maximum[axis]);
  }
  port->latest = port->declared;
}

static nn_status prepare_executor(OH_NNExecutor *executor, int32_t threads) {
  const nnkiln_model *model = executor->image->model;
  executor->input_count = (size_t)model->input_count;
  executor->output_count = (size_t)model->output_count;
  size_t count = executor->input_count + executor->output_count;
  executor->ports = nn_allocate(count, sizeof(nn_port));
  executor->bindings = nn_allocate(count, sizeof(nn_binding));
  executor->settings = nn_allocate(count, sizeof(nn_binding));
  executor->inputs = nn_allocate(executor->input_count, sizeof(nnkiln_input));
  executor->outputs = nn_allocate(executor->output_count, sizeof(nnkiln_output));
  if (!executor->ports || !executor->bindings || !executor->settings || !executor->inputs ||
      !executor->outputs)
    return OH_NN_MEMORY_ERROR;
  for (int32_t i = 0; i < (int32_t)count; i++) {
    const nnkiln_tensor *tensor;
    if (i < model->input_count) model->describe_input(i, &tensor);
    else model->describe_output(i - model->input_count, &tensor);
    fill_port(&executor->ports[i], tensor);
  }
  nn_status status = (nn_status)model->create(threads, &executor->context);
  if (status) return nn_fail(status, "%s", model->last_error(NULL));
  executor->queue = nn_create_queue();
  return executor->queue ? OH_NN_SUCCESS : OH_NN_MEMORY_ERROR;
}

OH_NNExecutor *OH_NNExecutor_Construct(OH_NNCompilation *compilation) {
  NN_NEED_OR(NULL, compilation);
  NN_CHECK_OR(NULL, compilation->image, "compilation", "must be built first");
  OH_NNExecutor *executor = nn_allocate(1, sizeof *executor);
  if (!executor) return NULL;
  pthread_mutex_init(&executor->lock, NULL);
  executor->image = compilation->image;
  atomic_fetch_add(&executor->image->references, 1);
  if (!prepare_executor(executor, compilation->thread_count)) return executor;
  nn_free_executor(executor);
  return NULL;
}

void nn_free_executor(OH_NNExecutor *executor) {
  while (executor->allocations) {
    nn_allocation *first = executor->allocations;
    executor->allocations = first->next;
    free(first);
  }
  executor->image->model->destroy(executor->context);
  nn_release_image(executor->image);
  pthread_mutex_destroy(&executor->lock);
  free(executor->ports);
  free(executor->bindings);
  free(executor->settings);
  free(executor->inputs);
  free(executor->outputs);
  free(executor);
}

void OH_NNExecutor_Destroy(OH_NNExecutor **place) {
  if (!place || !*place) return;
  OH_NNExecutor *executor = *place;
  *place = NULL;
  nn_close_queue(executor);
}

OH_NN_ReturnCode OH_NNExecutor_GetOutputShape(OH_NNExecutor *executor, uint32_t outputIndex,
                                              int32_t **shape, uint32_t *shapeLength) {
  NN_NEED(executor);
  NN_NEED_EMPTY(shape);
  NN_NEED(shapeLength);
  NN_TRY(nn_check_index("output", outputIndex, executor->output_count));
  nn_type *latest = &executor->ports[executor->input_count + outputIndex].latest;
  *shape = latest->rank ? latest->shape : NULL;
  *shapeLength = latest->rank;
  return OH_NN_SUCCESS;
}

OH_NN_ReturnCode OH_NNExecutor_GetInputCount(const OH_NNExecutor *executor, size_t *inputCount) {
  NN_NEED(executor);
  NN_NEED(inputCount);
  *inputCount = executor->input_count;
  return OH_NN_SUCCESS;
}

OH_NN_ReturnCode OH_NNExecutor_GetOutputCount(const OH_NNExecutor *executor, size_t *outputCount) {
  NN_NEED(executor);
  NN_NEED(outputCount);
  *outputCount = executor->output_count;
  return OH_NN_SUCCESS;
}

NN_TensorDesc *OH_NNExecutor_CreateInputTensorDesc(const OH_NNExecutor *executor, size_t index) {
  NN_NEED_OR(NULL, executor);
  if (nn_check_index("input", index, executor->input_count)) return NULL;
  return nn_describe(&executor->ports[index]);
}

NN_TensorDesc *OH_NNExecutor_CreateOutputTensorDesc(const OH_NNExecutor *executor, size_t index) {
  NN_NEED_OR(NULL, executor);
  if (nn_check_index("output", index, executor->output_count)) return NULL;
  return nn_describe(&executor->ports[executor->input_count + index]);
}

OH_NN_ReturnCode OH_NNExecutor_GetInputDimRange(const OH_NNExecutor *executor, size_t index,
                                                size_t **minInputDims, size_t **maxInputDims,
                                                size_t *shapeLength) {
  NN_NEED(executor);
  NN_NEED(minInputDims);
  NN_NEED(maxInputDims);
  NN_NEED(shapeLength);
  NN_TRY(nn_check_index("input", index, executor->input_count));
  nn_port *port = &executor->ports[index];
  *minInputDims = port->minimum;
  *maxInputDims = port->maximum;
  *shapeLength = port->declared.rank;
  return OH_NN_SUCCESS;
}
