/* The tensors of an OH_NNModel. */
#include "model.h"

static nn_status check_kind(uint32_t index, OH_NN_TensorType kind) {
  if ((uint32_t)kind < nn_kind_count) return OH_NN_SUCCESS;
  return nn_fail(OH_NN_INVALID_PARAMETER,
                 "tensor %" PRIu32 ": its type is %d; it must be an OH_NN_TensorType", index,
                 (int)kind);
}

static const char *fault_of_type(const nn_type *type) {
  if (!type->dtype) return "it needs a data type";
  for (uint32_t axis = 0; axis < type->rank; axis++)
    if (type->shape[axis] <= 0 && type->shape[axis] != -1)
      return "each extent must be positive, or -1";
  return nn_byte_size(type) > UINT32_MAX ? "it must stay under 4 GiB" : NULL;
}

void nn_clear_operand(nn_operand *tensor) {
  free(tensor->name);
  free(tensor->data);
  free(tensor->scales);
  free(tensor->zero_points);
}

nn_status nn_add_operand(OH_NNModel *model, const nn_type *type, const char *name,
                         OH_NN_TensorType kind, const OH_NN_QuantParam *quant) {
  uint32_t index = model->tensor_count;
  const char *fault = fault_of_type(type);
  if (fault)
    return nn_fail(OH_NN_INVALID_PARAMETER, "tensor %" PRIu32 " is %s; %s", index,
                   nn_show(type).text, fault);
  NN_TRY(check_kind(index, kind));
  nn_operand *tensors = nn_grow(model->tensors, index, sizeof *tensors);
  if (!tensors) return OH_NN_MEMORY_ERROR;
  model->tensors = tensors;
  nn_operand tensor = {.type = *type, .kind = kind};
  if (name && !(tensor.name = nn_copy(name, strlen(name) + 1, 1))) return OH_NN_MEMORY_ERROR;
  nn_status status = quant ? nn_set_quantisation(&tensor, index, quant) : OH_NN_SUCCESS;
  if (status) nn_clear_operand(&tensor);
  else tensors[model->tensor_count++] = tensor;
  return status;
}

OH_NN_ReturnCode OH_NNModel_AddTensorToModel(OH_NNModel *model, const NN_TensorDesc *tensorDesc) {
  NN_NEED(model);
  NN_NEED(tensorDesc);
  NN_TRY(nn_check_open(model));
  return nn_add_operand(model, &tensorDesc->type, tensorDesc->name, OH_NN_TENSOR, NULL);
}

static nn_status find_operand(const OH_NNModel *model, uint32_t index, nn_operand **tensor) {
  NN_TRY(nn_check_open(model));
  NN_TRY(nn_check_index("tensor", index, model->tensor_count));
  *tensor = &model->tensors[index];
  return OH_NN_SUCCESS;
}

OH_NN_ReturnCode OH_NNModel_SetTensorData(OH_NNModel *model, uint32_t index, const void *dataBuffer,
                                          size_t length) {
  NN_NEED(model);
  NN_NEED(dataBuffer);
  NN_NEED_SOME(length);
  nn_operand *tensor;
  NN_TRY(find_operand(model, index, &tensor));
  const nn_type *type = &tensor->type;
  if (tensor->data)
    return nn_fail(OH_NN_INVALID_PARAMETER, "tensor %" PRIu32 " already has data; it is set once",
                   index);
  if (nn_is_dynamic(type))
    return nn_fail(OH_NN_OPERATION_FORBIDDEN,
                   "tensor %" PRIu32 " is %s; only a fixed shape can have data", index,
                   nn_show(type).text);
  if (length != nn_byte_size(type))
    return nn_fail(OH_NN_INVALID_PARAMETER,
                   "tensor %" PRIu32 ": the data is %zu bytes; %s takes %" PRIu64, index, length,
                   nn_show(type).text, nn_byte_size(type));
  tensor->data = nn_copy(dataBuffer, length, 1);
  return tensor->data ? OH_NN_SUCCESS : OH_NN_MEMORY_ERROR;
}

OH_NN_ReturnCode OH_NNModel_SetTensorQuantParams(OH_NNModel *model, uint32_t index,
                                                 NN_QuantParam *quantParam) {
  NN_NEED(model);
  NN_NEED(quantParam);
  nn_operand *tensor;
  NN_TRY(find_operand(model, index, &tensor));
  size_t count = quantParam->scale_count;
  if (quantParam->zero_point_count != count || quantParam->bits_count != count ||
      (uint32_t)count != count)
    return nn_fail(OH_NN_INVALID_PARAMETER,
                   "tensor %" PRIu32 ": there are %zu scales, %zu zero points and %zu bit counts; "
                   "give one of each for the tensor, or for every channel",
                   index, count, quantParam->zero_point_count, quantParam->bits_count);
  OH_NN_QuantParam lists = {(uint32_t)count, quantParam->bits, quantParam->scales,
                            quantParam->zero_points};
  return nn_set_quantisation(tensor, index, &lists);
}

OH_NN_ReturnCode OH_NNModel_SetTensorType(OH_NNModel *model, uint32_t index,
                                          OH_NN_TensorType tensorType) {
  NN_NEED(model);
  nn_operand *tensor;
  NN_TRY(find_operand(model, index, &tensor));
  NN_TRY(check_kind(index, tensorType));
  if (tensor->is_in_use && tensorType != tensor->kind)
    return nn_fail(OH_NN_INVALID_PARAMETER,
                   "tensor %" PRIu32 " is in use as %s; set its type before using it", index,
                   nn_kinds[tensor->kind]);
  tensor->kind = tensorType;
  return OH_NN_SUCCESS;
}
