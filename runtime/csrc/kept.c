/* What one segment hands on to the next: tensors in memory of their own, and extents. */
#include "runtime.h"

#include <stdlib.h>
#include <string.h>

nnkiln_status kiln_keep(nnkiln_context *context, int32_t index, int64_t bytes, int64_t saved) {
  kiln_region *kept = &context->kept[index];
  if (kept->data && (size_t)bytes <= kept->bytes) return NNKILN_SUCCESS;
  /* With room to spare, what grows in each turn of a loop is moved only a few times. */
  size_t roomy = kept->bytes + kept->bytes / 2;
  size_t size = roomy > (size_t)bytes ? roomy : (size_t)bytes + 1;
  void *data;
  if (!kiln_could_fill((size_t)bytes) || posix_memalign(&data, KILN_APART, size))
    return kiln_fail(context, NNKILN_MEMORY_ERROR,
                     "cannot allocate %" PRId64 " bytes for a tensor whose size depends on data",
                     bytes);
  if (saved) memcpy(data, kept->data, (size_t)saved);
  free(kept->data);
  *kept = (kiln_region){data, size};
  return NNKILN_SUCCESS;
}

static nnkiln_status store(nnkiln_context *context, const kiln_move *move) {
  int64_t offset = context->values[move->offset], end;
  int64_t bytes = context->values[kiln_tables.arguments[move->source].bytes];
  if (__builtin_add_overflow(offset, bytes, &end)) end = INT64_MAX;
  nnkiln_status status = kiln_keep(context, move->target, end, offset);
  if (!status && bytes)
    memcpy(context->kept[move->target].data + offset, context->arguments[move->source],
           (size_t)bytes);
  return status;
}

nnkiln_status kiln_make_moves(nnkiln_context *context, const kiln_segment *segment) {
  int64_t *values = context->values;
  nnkiln_status status = NNKILN_SUCCESS;
  for (int32_t i = segment->moves.first; i < segment->moves.end && !status; i++) {
    const kiln_move *move = &kiln_tables.moves[i];
    switch (move->action) {
      case KILN_SET: values[move->target] = values[move->source]; break;
      case KILN_READ:
        memcpy(&values[move->target],
               (const char *)context->arguments[move->source] + values[move->offset],
               sizeof *values);
        break;
      case KILN_STORE: status = store(context, move); break;
      case KILN_SWAP: {
        kiln_region other = context->kept[move->source];
        context->kept[move->source] = context->kept[move->target];
        context->kept[move->target] = other;
      }
    }
  }
  return status;
}
