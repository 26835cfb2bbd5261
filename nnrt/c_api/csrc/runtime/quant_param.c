/* NN_QuantParam, and attaching quantisation to a model's tensor. */
#include "model.h"

#include <math.h>

NN_QuantParam *OH_NNQuantParam_Create(void) { return nn_allocate(1, sizeof(NN_QuantParam)); }

OH_NN_ReturnCode OH_NNQuantParam_SetScales(NN_QuantParam *quantParams, const double *scales,
                                           size_t quantCount) {
  NN_NEED(quantParams);
  NN_NEED(scales);
  NN_NEED_SOME(quantCount);
  double *copy = nn_copy(scales, quantCount, sizeof *scales);
  if (!copy) return OH_NN_MEMORY_ERROR;
  free(quantParams->scales);
  quantParams->scales = copy;
  quantParams->scale_count = quantCount;
  return OH_NN_SUCCESS;
}

OH_NN_ReturnCode OH_NNQuantParam_SetZeroPoints(NN_QuantParam *quantParams,
                                               const int32_t *zeroPoints, size_t quantCount) {
  NN_NEED(quantParams);
  NN_NEED(zeroPoints);
  NN_NEED_SOME(quantCount);
  int32_t *copy = nn_copy(zeroPoints, quantCount, sizeof *zeroPoints);
  if (!copy) return OH_NN_MEMORY_ERROR;
  free(quantParams->zero_points);
  quantParams->zero_points = copy;
  quantParams->zero_point_count = quantCount;
  return OH_NN_SUCCESS;
}

OH_NN_ReturnCode OH_NNQuantParam_SetNumBits(NN_QuantParam *quantParams, const uint32_t *numBits,
                                            size_t quantCount) {
  NN_NEED(quantParams);
  NN_NEED(numBits);
  NN_NEED_SOME(quantCount);
  uint32_t *copy = nn_copy(numBits, quantCount, sizeof *numBits);
  if (!copy) return OH_NN_MEMORY_ERROR;
  free(quantParams->bits);
  quantParams->bits = copy;
  quantParams->bits_count = quantCount;
  return OH_NN_SUCCESS;
}

OH_NN_ReturnCode OH_NNQuantParam_Destroy(NN_QuantParam **quantParams) {
  NN_NEED(quantParams);
  NN_NEED(*quantParams);
  free((*quantParams)->scales);
  free((*quantParams)->zero_points);
  free((*quantParams)->bits);
  free(*quantParams);
  *quantParams = NULL;
  return OH_NN_SUCCESS;
}

/* Whether the lists suit the tensor is for the compiler to say: it may yet become a parameter. */
static nn_status check_lists(uint32_t index, const OH_NN_QuantParam *quant) {
  const nn_status invalid = OH_NN_INVALID_PARAMETER;
  if (!quant->quantCount || !quant->scale || !quant->zeroPoint || !quant->numBits)
    return nn_fail(invalid, "tensor %" PRIu32 ": quantisation needs scales, zero points and bit "
                   "counts, and at least one of each", index);
  for (uint32_t i = 0; i < quant->quantCount; i++) {
    if (quant->numBits[i] != 8)
      return nn_fail(invalid, "tensor %" PRIu32 ": a bit count is %" PRIu32 "; each must be 8",
                     index, quant->numBits[i]);
    if (!isfinite(quant->scale[i]) || quant->scale[i] < 0)
      return nn_fail(invalid, "tensor %" PRIu32 ": a scale is %g; each must be positive and finite",
                     index, quant->scale[i]);
  }
  return OH_NN_SUCCESS;
}

nn_status nn_set_quantisation(nn_operand *tensor, uint32_t index, const OH_NN_QuantParam *quant) {
  NN_TRY(check_lists(index, quant));
  double *scales = nn_copy(quant->scale, quant->quantCount, sizeof *scales);
  int32_t *zero_points = nn_copy(quant->zeroPoint, quant->quantCount, sizeof *zero_points);
  if (!scales || !zero_points) {
    free(scales);
    free(zero_points);
    return OH_NN_MEMORY_ERROR;
  }
  free(tensor->scales);
  free(tensor->zero_points);
  tensor->quant_count = quant->quantCount;
  tensor->scales = scales;
  tensor->zero_points = zero_points;
  return OH_NN_SUCCESS;
}
