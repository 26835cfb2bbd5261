/* Writes a model as the bytes that record.py describes. They are the same on every target, so a
 * cache's digest of them holds on the device too.
 */
#include "model.h"

enum { RECORD_FORMAT = 1 };

/* With no data, it only measures. */
typedef struct writer {
  uint8_t *data;
  uint64_t bytes;
} writer;

static void put_bytes(writer *out, const void *data, size_t bytes) {
  if (out->data && bytes) memcpy(out->data + out->bytes, data, bytes);
  out->bytes += bytes;
}

static void put_number(writer *out, uint32_t number) { put_bytes(out, &number, sizeof number); }

static void put_array(writer *out, const void *items, uint32_t count, size_t size) {
  put_number(out, count);
  put_bytes(out, items, count * size);
}

static void put_indices(writer *out, OH_NN_UInt32Array indices) {
  put_array(out, indices.data, indices.size, sizeof *indices.data);
}

static void put_model(writer *out, const OH_NNModel *model) {
  put_number(out, RECORD_FORMAT);
  put_number(out, model->tensor_count);
  for (uint32_t i = 0; i < model->tensor_count; i++) {
    const nn_operand *tensor = &model->tensors[i];
    put_number(out, tensor->type.dtype);
    put_number(out, tensor->kind);
    put_array(out, tensor->name, tensor->name ? (uint32_t)strlen(tensor->name) : 0, 1);
    put_array(out, tensor->type.shape, tensor->type.rank, sizeof(int32_t));
    put_array(out, tensor->data, tensor->data ? (uint32_t)nn_byte_size(&tensor->type) : 0, 1);
    put_array(out, tensor->scales, tensor->quant_count, sizeof(double));
    put_array(out, tensor->zero_points, tensor->quant_count, sizeof(int32_t));
  }
  put_number(out, model->operation_count);
  for (uint32_t i = 0; i < model->operation_count; i++) {
    const nn_operation *operation = &model->operations[i];
    put_number(out, operation->op);
    put_indices(out, operation->parameters);
    put_indices(out, operation->inputs);
    put_indices(out, operation->outputs);
  }
  put_indices(out, model->inputs);
  put_indices(out, model->outputs);
}

nn_status nn_write_record(const OH_NNModel *model, nn_record *record) {
  writer measure = {0};
  put_model(&measure, model);
  size_t bytes = (size_t)measure.bytes;
  if (bytes != measure.bytes) return nn_out_of_memory();
  writer out = {nn_allocate(bytes, 1), 0};
  if (!out.data) return OH_NN_MEMORY_ERROR;
  put_model(&out, model);
  record->data = out.data;
  record->bytes = bytes;
  return OH_NN_SUCCESS;
}
