/* The first and last stages of the life cycle: describing the model, and a context's lifetime. */
#include "runtime.h"

#include <stdlib.h>
#include <string.h>

static nnkiln_status describe(const kiln_port *ports, int32_t count, int32_t index,
                              const nnkiln_tensor **tensor) {
  if (!tensor || index < 0 || index >= count)
    return kiln_fail_without_context(
        NNKILN_INVALID_PARAMETER,
        "describing a tensor needs an index from 0 up to their count, and a place for the result");
  *tensor = &ports[index].tensor;
  return NNKILN_SUCCESS;
}

nnkiln_status kiln_describe_input(int32_t index, const nnkiln_tensor **tensor) {
  return describe(kiln_tables.inputs, kiln_tables.input_count, index, tensor);
}

nnkiln_status kiln_describe_output(int32_t index, const nnkiln_tensor **tensor) {
  return describe(kiln_tables.outputs, kiln_tables.output_count, index, tensor);
}

static bool prepare(nnkiln_context *context) {
  const kiln_program *program = &kiln_tables;
  int32_t value_count = program->symbol_count + program->constant_count + program->formula_count;
  int32_t input_count = program->input_count + program->state_count;
  if (!KILN_ALLOCATE(context->values, value_count) ||
      !KILN_ALLOCATE(context->input_shapes, input_count) ||
      !KILN_ALLOCATE(context->arguments, program->argument_count) ||
      !KILN_ALLOCATE(context->caller_arguments, program->argument_count) ||
      !KILN_ALLOCATE(context->extents, program->extent_count) ||
      !KILN_ALLOCATE(context->launches, program->step_count) ||
      !KILN_ALLOCATE(context->heap_buffers, program->heap_count) ||
      !KILN_ALLOCATE(context->block_times, 2 * program->step_count) ||
      !KILN_ALLOCATE(context->states, program->state_count) ||
      !KILN_ALLOCATE(context->results, program->output_count + program->state_count))
    return false;
  memcpy(context->values + program->symbol_count, program->constants,
         (size_t)program->constant_count * sizeof(int64_t));
  for (int32_t i = 0; i < input_count; i++) {
    const nnkiln_tensor *tensor = &program->inputs[i].tensor;
    if (!KILN_ALLOCATE(context->input_shapes[i], tensor->rank)) return false;
    for (int32_t axis = 0; axis < tensor->rank; axis++)
      context->input_shapes[i][axis] = tensor->shape[axis];
  }
  for (int32_t i = 0; i < program->argument_count; i++)
    if (program->arguments[i].storage == KILN_INPUT || program->arguments[i].storage == KILN_OUTPUT)
      context->caller_arguments[context->caller_argument_count++] = i;
  return true;
}

static nnkiln_status attach_device(nnkiln_context *context, int32_t device) {
  if (kiln_tables.offload) return kiln_tables.offload->launcher->attach(context, device);
  if (device == NNKILN_DEFAULT_DEVICE) return NNKILN_SUCCESS;
  return kiln_fail(context, NNKILN_INVALID_PARAMETER,
                   "device %d was asked for, but the library is for a CPU; ask for none", device);
}

nnkiln_status kiln_create_on_device(int32_t device, const nnkiln_executor *executor,
                                    nnkiln_context **result) {
  if (!result)
    return kiln_fail_without_context(NNKILN_INVALID_PARAMETER, "the place for the context is null");
  *result = NULL;
  if (!executor || !executor->parallel_for || executor->threads < 1)
    return kiln_fail_without_context(NNKILN_INVALID_PARAMETER,
                                     "an executor needs a parallel_for and at least 1 thread");
  const char *message = kiln_missing_feature();
  if (message) return kiln_fail_without_context(NNKILN_UNSUPPORTED, message);
  nnkiln_context *context = calloc(1, sizeof *context);
  if (!context || !prepare(context)) {
    kiln_destroy(context);
    return kiln_fail_without_context(NNKILN_MEMORY_ERROR, "there is no memory for a context");
  }
  context->executor = *executor;
  context->watch.timeout = -1;
  nnkiln_status status = attach_device(context, device);
  if (status) {
    kiln_fail_after_context(status, context);
    kiln_destroy(context);
  } else {
    *result = context;
  }
  return status;
}

nnkiln_status kiln_create_with_executor(const nnkiln_executor *executor, nnkiln_context **result) {
  return kiln_create_on_device(NNKILN_DEFAULT_DEVICE, executor, result);
}

nnkiln_status kiln_try_lock(nnkiln_context *context) {
  if (!context) return kiln_fail_without_context(NNKILN_INVALID_PARAMETER, "the context is null");
  if (!atomic_exchange_explicit(&context->in_use, true, memory_order_acquire)) return NNKILN_SUCCESS;
  atomic_store(&context->was_contended, true);
  return NNKILN_OPERATION_FORBIDDEN;
}

nnkiln_status kiln_unlock(nnkiln_context *context, nnkiln_status status) {
  if (status) atomic_store(&context->was_contended, false);
  atomic_store_explicit(&context->in_use, false, memory_order_release);
  return status;
}

const char *kiln_device_name(const nnkiln_context *context) {
  return context ? context->device_name : NULL;
}

const int64_t *kiln_extents(const nnkiln_context *context) {
  return context ? context->values : NULL;
}

nnkiln_status kiln_create(int32_t threads, nnkiln_context **result) {
  if (result) *result = NULL;
  nnkiln_executor pool;
  nnkiln_status status = kiln_create_pool(threads, &pool);
  if (status) return status;
  status = kiln_create_with_executor(&pool, result);
  if (status) kiln_destroy_pool(&pool);
  else (*result)->owns_pool = true;
  return status;
}

void kiln_destroy(nnkiln_context *context) {
  if (!context) return;
  if (kiln_tables.offload) kiln_tables.offload->launcher->detach(context);
  if (context->owns_pool) kiln_destroy_pool(&context->executor);
  int32_t state_count = kiln_tables.state_count;
  for (int32_t i = 0; context->input_shapes && i < kiln_tables.input_count + state_count; i++)
    free(context->input_shapes[i]);
  for (int32_t i = 0; context->results && i < kiln_tables.output_count + state_count; i++)
    kiln_release(&context->results[i].owned);
  for (int32_t i = 0; context->states && i < state_count; i++)
    kiln_release(&context->states[i].region);
  for (int32_t i = 0; context->heap_buffers && i < kiln_tables.heap_count; i++)
    free(context->heap_buffers[i].data);
  if (!context->borrows_arena) kiln_release(&context->arena);
  free(context->heap_buffers);
  free(context->block_times);
  free(context->values);
  free(context->input_shapes);
  free(context->arguments);
  free(context->caller_arguments);
  free(context->extents);
  free(context->launches);
  free(context->results);
  free(context->states);
  free(context);
}
