/* NN_TensorDesc */
#include "core.h"

NN_TensorDesc *OH_NNTensorDesc_Create(void) { return nn_allocate(1, sizeof(NN_TensorDesc)); }

NN_TensorDesc *nn_describe(const nn_port *port) {
  NN_TensorDesc *desc = OH_NNTensorDesc_Create();
  if (!desc) return NULL;
  desc->type = port->declared;
  if (OH_NNTensorDesc_SetName(desc, port->name)) OH_NNTensorDesc_Destroy(&desc);
  return desc;
}

OH_NN_ReturnCode OH_NNTensorDesc_Destroy(NN_TensorDesc **tensorDesc) {
  NN_NEED(tensorDesc);
  NN_NEED(*tensorDesc);
  free((*tensorDesc)->name);
  free(*tensorDesc);
  *tensorDesc = NULL;
  return OH_NN_SUCCESS;
}

OH_NN_ReturnCode OH_NNTensorDesc_SetName(NN_TensorDesc *tensorDesc, const char *name) {
  NN_NEED(tensorDesc);
  NN_NEED(name);
  char *copy = nn_copy(name, strlen(name) + 1, 1);
  if (!copy) return OH_NN_MEMORY_ERROR;
  free(tensorDesc->name);
  tensorDesc->name = copy;
  return OH_NN_SUCCESS;
}

OH_NN_ReturnCode OH_NNTensorDesc_GetName(const NN_TensorDesc *tensorDesc, const char **name) {
  NN_NEED(tensorDesc);
  NN_NEED_EMPTY(name);
  *name = tensorDesc->name ? tensorDesc->name : "";
  return OH_NN_SUCCESS;
}

OH_NN_ReturnCode OH_NNTensorDesc_SetDataType(NN_TensorDesc *tensorDesc, OH_NN_DataType dataType) {
  NN_NEED(tensorDesc);
  NN_TRY(nn_check_dtype(dataType));
  tensorDesc->type.dtype = dataType;
  return OH_NN_SUCCESS;
}

OH_NN_ReturnCode OH_NNTensorDesc_GetDataType(const NN_TensorDesc *tensorDesc,
                                             OH_NN_DataType *dataType) {
  NN_NEED(tensorDesc);
  NN_NEED(dataType);
  *dataType = tensorDesc->type.dtype;
  return OH_NN_SUCCESS;
}

OH_NN_ReturnCode OH_NNTensorDesc_SetShape(NN_TensorDesc *tensorDesc, const int32_t *shape,
                                          size_t shapeLength) {
  NN_NEED(tensorDesc);
  NN_NEED(shape);
  NN_NEED_SOME(shapeLength);
  return nn_set_shape(&tensorDesc->type, shape, shapeLength);
}

OH_NN_ReturnCode OH_NNTensorDesc_GetShape(const NN_TensorDesc *tensorDesc, int32_t **shape,
                                          size_t *shapeLength) {
  NN_NEED(tensorDesc);
  NN_NEED_EMPTY(shape);
  NN_NEED(shapeLength);
  *shape = tensorDesc->type.rank ? (int32_t *)tensorDesc->type.shape : NULL;
  *shapeLength = tensorDesc->type.rank;
  return OH_NN_SUCCESS;
}

OH_NN_ReturnCode OH_NNTensorDesc_SetFormat(NN_TensorDesc *tensorDesc, OH_NN_Format format) {
  NN_NEED(tensorDesc);
  if ((uint32_t)format > OH_NN_FORMAT_ND)
    return nn_fail(OH_NN_INVALID_PARAMETER, "the format is %d; it must be an OH_NN_Format",
                   (int)format);
  tensorDesc->format = format;
  return OH_NN_SUCCESS;
}

OH_NN_ReturnCode OH_NNTensorDesc_GetFormat(const NN_TensorDesc *tensorDesc, OH_NN_Format *format) {
  NN_NEED(tensorDesc);
  NN_NEED(format);
  *format = tensorDesc->format;
  return OH_NN_SUCCESS;
}

static nn_status narrow_size(const nn_type *type, uint64_t size, size_t *result) {
  if (size >= SIZE_MAX)
    return nn_fail(OH_NN_INVALID_PARAMETER, "the size of %s does not fit a size_t",
                   nn_show(type).text);
  *result = (size_t)size;
  return OH_NN_SUCCESS;
}

OH_NN_ReturnCode OH_NNTensorDesc_GetElementCount(const NN_TensorDesc *tensorDesc,
                                                 size_t *elementCount) {
  NN_NEED(tensorDesc);
  NN_NEED(elementCount);
  const nn_type *type = &tensorDesc->type;
  NN_CHECK_OR(OH_NN_INVALID_PARAMETER, type->rank || type->dtype, "tensorDesc",
              "needs a shape, or a data type to be a scalar");
  *elementCount = 0;
  if (nn_is_dynamic(type)) return OH_NN_DYNAMIC_SHAPE;
  return narrow_size(type, nn_element_count(type), elementCount);
}

OH_NN_ReturnCode OH_NNTensorDesc_GetByteSize(const NN_TensorDesc *tensorDesc, size_t *byteSize) {
  NN_NEED(tensorDesc);
  NN_NEED(byteSize);
  const nn_type *type = &tensorDesc->type;
  *byteSize = 0;
  if (nn_is_dynamic(type)) return OH_NN_SUCCESS;
  NN_CHECK_OR(OH_NN_INVALID_PARAMETER, type->dtype, "tensorDesc", "needs a data type");
  return narrow_size(type, nn_byte_size(type), byteSize);
}
