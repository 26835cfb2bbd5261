/* Messages, memory and checks of tensors' types. Each library has its own copy. */
#include "shared.h"

#include <stdarg.h>

nn_status nn_fail(nn_status status, const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  flockfile(stderr);
  fputs("nnkiln: ", stderr);
  vfprintf(stderr, format, arguments);
  fputc('\n', stderr);
  funlockfile(stderr);
  va_end(arguments);
  return status;
}

nn_status nn_out_of_memory(void) {
  return nn_fail(OH_NN_MEMORY_ERROR, "there is not enough memory");
}

void *nn_allocate(size_t count, size_t size) {
  void *items = calloc(count ? count : 1, size);
  if (!items) nn_out_of_memory();
  return items;
}

void *nn_copy(const void *items, size_t count, size_t size) {
  void *copy = nn_allocate(count, size);
  if (copy && count) memcpy(copy, items, count * size);
  return copy;
}

void nn_release_record(nn_record *record) {
  if (!record || atomic_fetch_sub(&record->references, 1) > 1) return;
  free(record->data);
  free(record);
}

nn_status nn_check_device(size_t id, nn_status refusal) {
  if (id == 0 || id == NN_CPU_ID) return OH_NN_SUCCESS;
  return nn_fail(refusal, "there is no device %zu; give %d, the CPU, or 0", id, NN_CPU_ID);
}

nn_status nn_check_dtype(OH_NN_DataType dtype) {
  if ((uint32_t)dtype <= OH_NN_FLOAT64) return OH_NN_SUCCESS;
  return nn_fail(OH_NN_INVALID_PARAMETER, "the data type is %d; it must be an OH_NN_DataType",
                 (int)dtype);
}

nn_status nn_set_shape(nn_type *type, const int32_t *shape, size_t rank) {
  if (rank > NN_MAX_RANK)
    return nn_fail(OH_NN_INVALID_PARAMETER, "the shape has %zu extents; it may have at most %d",
                   rank, NN_MAX_RANK);
  if (rank && !shape)
    return nn_fail(OH_NN_INVALID_PARAMETER, "the shape is null; give its %zu extents", rank);
  if (rank) memmove(type->shape, shape, rank * sizeof *shape);
  type->rank = (uint32_t)rank;
  return OH_NN_SUCCESS;
}

bool nn_is_dynamic(const nn_type *type) {
  for (uint32_t axis = 0; axis < type->rank; axis++)
    if (type->shape[axis] < 0) return true;
  return false;
}

static uint64_t saturated_product(uint64_t a, uint64_t b) {
  uint64_t product;
  return __builtin_mul_overflow(a, b, &product) ? UINT64_MAX : product;
}

uint64_t nn_element_count(const nn_type *type) {
  uint64_t count = 1;
  for (uint32_t axis = 0; axis < type->rank; axis++)
    if (type->shape[axis] >= 0) count = saturated_product(count, (uint64_t)type->shape[axis]);
  return count;
}

uint64_t nn_byte_size(const nn_type *type) {
  return saturated_product(nn_element_count(type), nn_dtypes[type->dtype].bytes);
}

nn_type_text nn_show(const nn_type *type) {
  nn_type_text shown;
  char *end = shown.text + sprintf(shown.text, "%s[", nn_dtypes[type->dtype].name);
  for (uint32_t axis = 0; axis < type->rank; axis++)
    end += sprintf(end, "%s%" PRId32, axis ? ", " : "", type->shape[axis]);
  strcpy(end, "]");
  return shown;
}

nn_status nn_check_index(const char *side, size_t index, size_t count) {
  if (index < count) return OH_NN_SUCCESS;
  return nn_fail(OH_NN_INVALID_PARAMETER, "there is no %s %zu; the model has %zu, numbered from 0",
                 side, index, count);
}

nn_status nn_check_input(const nn_port *port, const nn_binding *binding) {
  const nn_type *type = &binding->type;
  if (type->dtype != port->declared.dtype || type->rank != port->declared.rank)
    return nn_fail(OH_NN_INVALID_PARAMETER, "input \"%s\" is %s, but the model takes %s",
                   port->name, nn_show(type).text, nn_show(&port->declared).text);
  for (uint32_t axis = 0; axis < type->rank; axis++) {
    int32_t extent = type->shape[axis];
    if (extent < 0 || (size_t)extent < port->minimum[axis] || (size_t)extent > port->maximum[axis])
      return nn_fail(OH_NN_INVALID_PARAMETER,
                     "input \"%s\" is %s; axis %" PRIu32 " must be from %zu to %zu", port->name,
                     nn_show(type).text, axis, port->minimum[axis], port->maximum[axis]);
  }
  if (binding->bytes < nn_byte_size(type))
    return nn_fail(OH_NN_INVALID_PARAMETER, "input \"%s\" has %zu bytes, but %s takes %" PRIu64,
                   port->name, binding->bytes, nn_show(type).text, nn_byte_size(type));
  return OH_NN_SUCCESS;
}
