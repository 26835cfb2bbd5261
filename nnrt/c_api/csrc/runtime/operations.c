/* The operations of an OH_NNModel, and its inputs and outputs. */
#include "model.h"

/* NNRt's limit, on each side of an operation or a model. */
enum { MAX_OPERANDS = 200 };

static nn_status check_indices(const OH_NNModel *model, const char *where, const char *role,
                               OH_NN_UInt32Array indices) {
  if (!indices.data != !indices.size)
    return nn_fail(OH_NN_INVALID_PARAMETER,
                   "%s: the list of %s has size %" PRIu32 " and %s data; only an empty one is null",
                   where, role, indices.size, indices.data ? "some" : "no");
  for (uint32_t i = 0; i < indices.size; i++)
    if (indices.data[i] >= model->tensor_count)
      return nn_fail(OH_NN_INVALID_PARAMETER,
                     "%s: the %s list tensor %" PRIu32 "; the model has %" PRIu32
                     ", numbered from 0", where, role, indices.data[i], model->tensor_count);
  return OH_NN_SUCCESS;
}

static nn_status check_count(const char *where, const char *role, uint32_t count, nn_arity arity) {
  uint32_t most = arity.most < MAX_OPERANDS ? arity.most : MAX_OPERANDS;
  if (arity.least <= count && count <= most) return OH_NN_SUCCESS;
  if (arity.least == most)
    return nn_fail(OH_NN_INVALID_PARAMETER, "%s: got %" PRIu32 " %s; it takes %" PRIu32, where,
                   count, role, most);
  return nn_fail(OH_NN_INVALID_PARAMETER,
                 "%s: got %" PRIu32 " %s; it takes %" PRIu32 " to %" PRIu32, where, count, role,
                 arity.least, most);
}

static nn_status check_side(const OH_NNModel *model, const char *where, const char *role,
                            OH_NN_UInt32Array side, nn_arity arity) {
  NN_TRY(check_count(where, role, side.size, arity));
  NN_TRY(check_indices(model, where, role, side));
  for (uint32_t i = 0; i < side.size; i++) {
    OH_NN_TensorType kind = model->tensors[side.data[i]].kind;
    if (kind != OH_NN_TENSOR)
      return nn_fail(OH_NN_INVALID_PARAMETER,
                     "%s: tensor %" PRIu32 " is %s; %s must be OH_NN_TENSOR", where, side.data[i],
                     nn_kinds[kind], role);
  }
  return OH_NN_SUCCESS;
}

static bool is_listed(uint32_t index, const uint32_t *indices, uint32_t count) {
  for (uint32_t i = 0; i < count; i++)
    if (indices[i] == index) return true;
  return false;
}

/* Each of `side` must come once, and not be among `others`. */
static nn_status check_distinct(const char *where, OH_NN_UInt32Array side,
                                OH_NN_UInt32Array others) {
  for (uint32_t i = 0; i < side.size; i++) {
    uint32_t index = side.data[i];
    if (is_listed(index, side.data, i))
      return nn_fail(OH_NN_INVALID_PARAMETER,
                     "%s: tensor %" PRIu32 " is listed twice; list it once", where, index);
    if (is_listed(index, others.data, others.size))
      return nn_fail(OH_NN_INVALID_PARAMETER,
                     "%s: tensor %" PRIu32 " is an input and an output; it must be on one side",
                     where, index);
  }
  return OH_NN_SUCCESS;
}

static nn_status check_operation(const OH_NNModel *model, const nn_operation *added) {
  uint32_t position = model->operation_count;
  if ((uint32_t)added->op >= nn_operator_count || !nn_operators[added->op].name)
    return nn_fail(OH_NN_INVALID_PARAMETER,
                   "operation %" PRIu32 ": op is %d; it must be an OH_NN_OperationType", position,
                   (int)added->op);
  const nn_operator *op = &nn_operators[added->op];
  char where[80];
  snprintf(where, sizeof where, "operation %" PRIu32 " (%s)", position, op->name);
  NN_TRY(check_indices(model, where, "parameters", added->parameters));
  NN_TRY(check_side(model, where, "inputs", added->inputs, op->inputs));
  NN_TRY(check_side(model, where, "outputs", added->outputs, op->outputs));
  NN_TRY(check_distinct(where, added->outputs, added->inputs));
  NN_TRY(nn_check_parameters(model, op, where, added->parameters, added->outputs.size));
  for (uint32_t i = 0; i < added->outputs.size; i++)
    if (model->tensors[added->outputs.data[i]].is_written)
      return nn_fail(OH_NN_INVALID_PARAMETER,
                     "%s: an earlier operation writes tensor %" PRIu32 "; add a new output tensor",
                     where, added->outputs.data[i]);
  return OH_NN_SUCCESS;
}

/* Points each list to a copy of its indices and marks their tensors, or else changes no tensor. */
static nn_status adopt_lists(OH_NNModel *model, OH_NN_UInt32Array *const lists[], size_t count) {
  for (size_t i = 0; i < count; i++) {
    lists[i]->data = nn_copy(lists[i]->data, lists[i]->size, sizeof(uint32_t));
    if (lists[i]->data) continue;
    while (i--) free(lists[i]->data);
    return OH_NN_MEMORY_ERROR;
  }
  for (size_t i = 0; i < count; i++)
    for (uint32_t j = 0; j < lists[i]->size; j++)
      model->tensors[lists[i]->data[j]].is_in_use = true;
  return OH_NN_SUCCESS;
}

OH_NN_ReturnCode OH_NNModel_AddOperation(OH_NNModel *model, OH_NN_OperationType op,
                                         const OH_NN_UInt32Array *paramIndices,
                                         const OH_NN_UInt32Array *inputIndices,
                                         const OH_NN_UInt32Array *outputIndices) {
  NN_NEED(model);
  NN_NEED(paramIndices);
  NN_NEED(inputIndices);
  NN_NEED(outputIndices);
  NN_TRY(nn_check_open(model));
  nn_operation added = {op, *paramIndices, *inputIndices, *outputIndices};
  NN_TRY(check_operation(model, &added));
  nn_operation *operations = nn_grow(model->operations, model->operation_count, sizeof added);
  if (!operations) return OH_NN_MEMORY_ERROR;
  model->operations = operations;
  OH_NN_UInt32Array *const lists[] = {&added.parameters, &added.inputs, &added.outputs};
  NN_TRY(adopt_lists(model, lists, sizeof lists / sizeof *lists));
  for (uint32_t i = 0; i < added.outputs.size; i++)
    model->tensors[added.outputs.data[i]].is_written = true;
  operations[model->operation_count++] = added;
  return OH_NN_SUCCESS;
}

OH_NN_ReturnCode OH_NNModel_SpecifyInputsAndOutputs(OH_NNModel *model,
                                                    const OH_NN_UInt32Array *inputIndices,
                                                    const OH_NN_UInt32Array *outputIndices) {
  NN_NEED(model);
  NN_NEED(inputIndices);
  NN_NEED(outputIndices);
  NN_TRY(nn_check_open(model));
  const char *where = "the model's inputs and outputs";
  NN_CHECK_OR(OH_NN_OPERATION_FORBIDDEN, !model->inputs.size, where, "are specified only once");
  const nn_arity any = {1, MAX_OPERANDS};
  OH_NN_UInt32Array inputs = *inputIndices, outputs = *outputIndices;
  NN_TRY(check_side(model, where, "inputs", inputs, any));
  NN_TRY(check_side(model, where, "outputs", outputs, any));
  NN_TRY(check_distinct(where, inputs, outputs));
  NN_TRY(check_distinct(where, outputs, inputs));
  OH_NN_UInt32Array *const lists[] = {&inputs, &outputs};
  NN_TRY(adopt_lists(model, lists, sizeof lists / sizeof *lists));
  model->inputs = inputs;
  model->outputs = outputs;
  return OH_NN_SUCCESS;
}
