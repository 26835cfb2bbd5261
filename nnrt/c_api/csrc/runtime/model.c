/* OH_NNModel: its lifetime. It only records; the compiler first sees it in Build. */
#include "model.h"

OH_NNModel *OH_NNModel_Construct(void) {
  OH_NNModel *model = nn_allocate(1, sizeof *model);
  nn_record *record = model ? nn_allocate(1, sizeof *record) : NULL;
  if (!record) {
    free(model);
    return NULL;
  }
  atomic_init(&record->references, 1);
  model->head.record = record;
  return model;
}

nn_status nn_check_open(const OH_NNModel *model) {
  if (!model->head.record->data) return OH_NN_SUCCESS;
  return nn_fail(OH_NN_OPERATION_FORBIDDEN, "the model is finished, so it cannot be changed");
}

/* The capacity is always the least power of two that holds `count`. */
void *nn_grow(void *items, uint32_t count, size_t size) {
  if (count & (count - 1)) return items;
  uint32_t capacity = count ? 2 * count : 1;
  size_t bytes;
  bool fits = capacity > count && !__builtin_mul_overflow(capacity, size, &bytes);
  void *grown = fits ? realloc(items, bytes) : NULL;
  if (!grown) nn_out_of_memory();
  return grown;
}

static void clear_graph(OH_NNModel *model) {
  for (uint32_t i = 0; i < model->tensor_count; i++) nn_clear_operand(&model->tensors[i]);
  for (uint32_t i = 0; i < model->operation_count; i++) {
    free(model->operations[i].parameters.data);
    free(model->operations[i].inputs.data);
    free(model->operations[i].outputs.data);
  }
  free(model->tensors);
  free(model->operations);
  free(model->inputs.data);
  free(model->outputs.data);
  *model = (OH_NNModel){.head = model->head};
}

OH_NN_ReturnCode OH_NNModel_Finish(OH_NNModel *model) {
  NN_NEED(model);
  NN_TRY(nn_check_open(model));
  NN_CHECK_OR(OH_NN_OPERATION_FORBIDDEN, model->operation_count, "the model",
              "has no operations; call OH_NNModel_AddOperation first");
  NN_CHECK_OR(OH_NN_OPERATION_FORBIDDEN, model->inputs.size, "the model",
              "has no inputs and outputs; call OH_NNModel_SpecifyInputsAndOutputs first");
  uint32_t count = model->operation_count;
  bool *available = nn_allocate(count, sizeof *available);
  if (!available || nn_write_record(model, model->head.record)) {
    free(available);
    return OH_NN_MEMORY_ERROR;
  }
  /* AddOperation has refused all that the table marks as unsupported. */
  for (uint32_t i = 0; i < count; i++) available[i] = true;
  clear_graph(model);
  model->available = available;
  model->available_count = count;
  return OH_NN_SUCCESS;
}

void OH_NNModel_Destroy(OH_NNModel **place) {
  if (!place || !*place) return;
  OH_NNModel *model = *place;
  free(model->available);
  clear_graph(model);
  nn_release_record(model->head.record);
  free(model);
  *place = NULL;
}

OH_NN_ReturnCode OH_NNModel_GetAvailableOperations(OH_NNModel *model, size_t deviceID,
                                                   const bool **isSupported, uint32_t *opCount) {
  NN_NEED(model);
  NN_NEED_EMPTY(isSupported);
  NN_NEED(opCount);
  NN_CHECK_OR(OH_NN_OPERATION_FORBIDDEN, model->available, "the model", "must be finished first");
  NN_TRY(nn_check_device(deviceID, OH_NN_FAILED));
  *isSupported = model->available;
  *opCount = model->available_count;
  return OH_NN_SUCCESS;
}
