/* Holds an operation's parameters to the operator table. */
#include "model.h"

/* An element as an integer in the same order, as intervals.py has it, and as a number to show. */
static int64_t ordinal_of(const nn_operand *tensor, size_t index, double *number) {
  const void *data = tensor->data;
  int64_t ordinal;
  switch (tensor->type.dtype) {
    case OH_NN_BOOL: ordinal = tensor->data[index] != 0; break;
    case OH_NN_INT8: ordinal = ((const int8_t *)data)[index]; break;
    case OH_NN_INT64: ordinal = ((const int64_t *)data)[index]; break;
    default: ordinal = ((const int32_t *)data)[index]; break; /* int32, or a float32's bits */
  }
  *number = (double)ordinal;
  if (tensor->type.dtype != OH_NN_FLOAT32) return ordinal;
  float real;
  memcpy(&real, tensor->data + index * sizeof real, sizeof real);
  *number = real;
  return ordinal < 0 ? INT32_MIN - ordinal : ordinal;
}

static bool is_within(const nn_condition *condition, int64_t ordinal) {
  for (size_t i = 0; i < condition->count; i++)
    if (condition->intervals[i].low <= ordinal && ordinal <= condition->intervals[i].high)
      return true;
  return false;
}

static nn_status check_values(const char *where, const nn_parameter *parameter,
                              const nn_operand *tensor, const nn_condition *condition,
                              nn_status refusal) {
  size_t count = (size_t)nn_element_count(&tensor->type);
  for (size_t i = 0; condition->text && i < count; i++) {
    double number;
    if (!is_within(condition, ordinal_of(tensor, i, &number)))
      return nn_fail(refusal, "%s: parameter %s holds %.9g%s; it must be %s", where,
                     parameter->name, number,
                     refusal == OH_NN_UNSUPPORTED ? ", which is not supported" : "",
                     condition->text);
  }
  return OH_NN_SUCCESS;
}

static nn_status check_parameter_shape(const char *where, const nn_parameter *parameter,
                                       const nn_type *type) {
  if (parameter->length == NN_ANY_LENGTH) {
    if (type->rank <= 1) return OH_NN_SUCCESS;
    return nn_fail(OH_NN_INVALID_PARAMETER, "%s: parameter %s is %s; it must be a flat list", where,
                   parameter->name, nn_show(type).text);
  }
  uint32_t long_axes = 0;
  for (uint32_t axis = 0; axis < type->rank; axis++) long_axes += type->shape[axis] != 1;
  if (nn_element_count(type) == (uint64_t)parameter->length && long_axes <= parameter->rank)
    return OH_NN_SUCCESS;
  return nn_fail(OH_NN_INVALID_PARAMETER,
                 "%s: parameter %s is %s; its size must be %" PRId32 ", and its rank %" PRIu32,
                 where, parameter->name, nn_show(type).text, parameter->length, parameter->rank);
}

/* Notes in `given`, which is by parameter, the one that a tensor stands for. */
static nn_status match_parameter(const nn_operator *op, const char *where, const nn_operand *tensor,
                                 uint32_t index, const nn_operand *given[]) {
  const nn_parameter *meant = NULL;
  for (size_t i = 0; i < op->spelling_count; i++) {
    const nn_parameter *candidate = &op->parameters[op->spellings[i].parameter];
    if (op->spellings[i].kind == tensor->kind && (!meant || candidate->dtype == tensor->type.dtype))
      meant = candidate;
  }
  const nn_status invalid = OH_NN_INVALID_PARAMETER;
  if (!meant)
    return nn_fail(invalid, "%s: tensor %" PRIu32 " is %s, which is not one of its parameters; "
                   "call OH_NNModel_SetTensorType", where, index, nn_kinds[tensor->kind]);
  const nn_operand **place = &given[meant - op->parameters];
  if (*place)
    return nn_fail(invalid, "%s: parameter %s is given twice; give it once", where, meant->name);
  if (tensor->type.dtype != meant->dtype)
    return nn_fail(invalid, "%s: parameter %s (tensor %" PRIu32 ") is %s; it must be %s", where,
                   meant->name, index, nn_dtypes[tensor->type.dtype].name,
                   nn_dtypes[meant->dtype].name);
  if (!tensor->data)
    return nn_fail(invalid, "%s: parameter %s (tensor %" PRIu32 ") has no data; set that first",
                   where, meant->name, index);
  *place = tensor;
  return OH_NN_SUCCESS;
}

static bool is_given(const nn_operator *op, const nn_operand *const given[], const char *name) {
  for (size_t i = 0; name && i < op->parameter_count; i++)
    if (given[i] && !strcmp(op->parameters[i].name, name)) return true;
  return false;
}

static nn_status check_parameter(const nn_operator *op, const char *where, size_t index,
                                 const nn_operand *const given[], uint32_t output_count) {
  const nn_status invalid = OH_NN_INVALID_PARAMETER;
  const nn_parameter *parameter = &op->parameters[index];
  const nn_operand *tensor = given[index];
  if (!tensor && parameter->is_required)
    return nn_fail(invalid, "%s: parameter %s is missing; it has no default", where,
                   parameter->name);
  if (!tensor) return OH_NN_SUCCESS;
  if (is_given(op, given, parameter->excludes))
    return nn_fail(invalid, "%s: parameters %s and %s are both given; give one", where,
                   parameter->name, parameter->excludes);
  NN_TRY(check_parameter_shape(where, parameter, &tensor->type));
  NN_TRY(check_values(where, parameter, tensor, &parameter->allowed, invalid));
  NN_TRY(check_values(where, parameter, tensor, &parameter->supported, OH_NN_UNSUPPORTED));
  double number;
  int64_t count = parameter->counts_outputs ? ordinal_of(tensor, 0, &number) : 0;
  if (!count || count == output_count) return OH_NN_SUCCESS;
  return nn_fail(invalid, "%s: parameter %s is %" PRId64 "; it must be 0 or %" PRIu32
                 ", the outputs' count", where, parameter->name, count, output_count);
}

nn_status nn_check_parameters(const OH_NNModel *model, const nn_operator *op, const char *where,
                              OH_NN_UInt32Array indices, uint32_t output_count) {
  const nn_operand *given[NN_MAX_PARAMETERS] = {0};
  for (uint32_t i = 0; i < indices.size; i++)
    NN_TRY(match_parameter(op, where, &model->tensors[indices.data[i]], indices.data[i], given));
  /* Those that may be unsupported come last, since NNRt has a code only for what is invalid. */
  for (size_t i = 0; i < op->parameter_count; i++)
    if (!op->parameters[i].supported.text)
      NN_TRY(check_parameter(op, where, i, given, output_count));
  for (size_t i = 0; i < op->parameter_count; i++)
    if (op->parameters[i].supported.text)
      NN_TRY(check_parameter(op, where, i, given, output_count));
  return OH_NN_SUCCESS;
}
