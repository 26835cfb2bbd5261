/* One run of an executor: its checks, the call of the library, and the results' shapes. */
#include "core.h"

static nn_status bind_side(const char *side, nn_tensors tensors, size_t count,
                           nn_binding *bindings) {
  if (!tensors.items || tensors.count != count)
    return nn_fail(OH_NN_INVALID_PARAMETER, "got %zu %s tensors; the model has %zu",
                   tensors.items ? tensors.count : 0, side, count);
  for (size_t i = 0; i < count; i++) {
    const NN_Tensor *tensor = tensors.items[i];
    if (!tensor) return nn_fail(OH_NN_INVALID_PARAMETER, "%s %zu is null; give a tensor", side, i);
    bindings[i] = (nn_binding){tensor->desc.type, tensor->mapping + tensor->offset,
                               tensor->size - tensor->offset};
  }
  return OH_NN_SUCCESS;
}

nn_status nn_bind(const OH_NNExecutor *executor, nn_tensors inputs, nn_tensors outputs,
                  nn_binding *bindings) {
  size_t first_output = executor->input_count;
  NN_TRY(bind_side("input", inputs, executor->input_count, bindings));
  NN_TRY(bind_side("output", outputs, executor->output_count, bindings + first_output));
  for (size_t i = 0; i < first_output; i++)
    NN_TRY(nn_check_input(&executor->ports[i], &bindings[i]));
  for (size_t i = first_output; i < first_output + executor->output_count; i++) {
    const nn_port *port = &executor->ports[i];
    if (bindings[i].type.dtype != port->declared.dtype)
      return nn_fail(OH_NN_INVALID_PARAMETER, "output \"%s\" is %s, but the model gives %s",
                     port->name, nn_show(&bindings[i].type).text, nn_show(&port->declared).text);
  }
  return OH_NN_SUCCESS;
}

static nnkiln_status set_inputs(OH_NNExecutor *executor, const nn_binding *bindings) {
  for (size_t i = 0; i < executor->input_count; i++) {
    const nn_type *type = &bindings[i].type;
    executor->inputs[i] = (nnkiln_input){bindings[i].data, bindings[i].bytes};
    if (!nn_is_dynamic(&executor->ports[i].declared)) continue;
    int64_t shape[NN_MAX_RANK];
    for (uint32_t axis = 0; axis < type->rank; axis++) shape[axis] = type->shape[axis];
    nnkiln_status status = executor->image->model->set_input_shape(executor->context, (int32_t)i,
                                                                   shape, (int32_t)type->rank);
    if (status) return status;
  }
  return NNKILN_SUCCESS;
}

static void note_shapes(OH_NNExecutor *executor) {
  for (size_t i = 0; i < executor->output_count; i++) {
    nn_port *port = &executor->ports[executor->input_count + i];
    int64_t shape[NN_MAX_RANK];
    if (!nn_is_dynamic(&port->declared) ||
        executor->image->model->get_output_shape(executor->context, (int32_t)i, shape,
                                                 (int32_t)port->declared.rank))
      continue;
    for (uint32_t axis = 0; axis < port->declared.rank; axis++) {
      int32_t extent = shape[axis] > INT32_MAX ? -1 : (int32_t)shape[axis];
      /* A callback may be reading it while the next run of the same shapes ends. */
      if (port->latest.shape[axis] != extent) port->latest.shape[axis] = extent;
    }
  }
}

static nn_status call_library(OH_NNExecutor *executor, const nn_binding *bindings,
                              const nnkiln_output *outputs) {
  const nnkiln_model *model = executor->image->model;
  nnkiln_status status = set_inputs(executor, bindings);
  if (!status) status = model->run(executor->context, executor->inputs, outputs);
  if (status) nn_fail((nn_status)status, "%s", model->last_error(executor->context));
  note_shapes(executor); /* after a failure too: they tell the size that an output needs */
  return (nn_status)status;
}

nn_status nnkiln_nnrt_run(OH_NNExecutor *executor, const nn_binding *bindings) {
  const nn_binding *outputs = bindings + executor->input_count;
  for (size_t i = 0; i < executor->output_count; i++)
    executor->outputs[i] = (nnkiln_output){outputs[i].data, outputs[i].bytes};
  return call_library(executor, bindings, executor->outputs);
}

nn_status nn_run_aside(OH_NNExecutor *executor, const nn_binding *bindings, int64_t nanoseconds) {
  const nnkiln_model *model = executor->image->model;
  bool can_stop = model->struct_bytes > offsetof(nnkiln_model, set_timeout);
  if (can_stop) model->set_timeout(executor->context, nanoseconds);
  nn_status status = call_library(executor, bindings, NULL);
  if (can_stop) model->set_timeout(executor->context, -1);
  return status;
}

static void describe_results(const OH_NNExecutor *executor, NN_Tensor *const *outputs) {
  for (size_t i = 0; i < executor->output_count; i++)
    outputs[i]->desc.type = executor->ports[executor->input_count + i].latest;
}

nn_status nn_deliver(OH_NNExecutor *executor, NN_Tensor *const *outputs) {
  for (size_t i = 0; i < executor->output_count; i++) {
    const nn_port *port = &executor->ports[executor->input_count + i];
    size_t room = outputs[i]->size - outputs[i]->offset;
    nnkiln_output result = {0};
    executor->image->model->get_output(executor->context, (int32_t)i, &result);
    if (result.bytes > room)
      return nn_fail(OH_NN_INVALID_PARAMETER, "output \"%s\" has %zu bytes, but %s takes %zu",
                     port->name, room, nn_show(&port->latest).text, result.bytes);
    if (result.bytes) memcpy(outputs[i]->mapping + outputs[i]->offset, result.data, result.bytes);
  }
  describe_results(executor, outputs);
  return OH_NN_SUCCESS;
}

OH_NN_ReturnCode OH_NNExecutor_RunSync(OH_NNExecutor *executor, NN_Tensor *inputTensor[],
                                       size_t inputCount, NN_Tensor *outputTensor[],
                                       size_t outputCount) {
  NN_NEED(executor);
  nn_tensors inputs = {inputTensor, inputCount}, outputs = {outputTensor, outputCount};
  pthread_mutex_lock(&executor->lock);
  nn_status status = nn_bind(executor, inputs, outputs, executor->bindings);
  if (!status) status = nnkiln_nnrt_run(executor, executor->bindings);
  if (!status) describe_results(executor, outputTensor);
  pthread_mutex_unlock(&executor->lock);
  return status;
}
