/* What is live across basic blocks: heap buffers, and the assignments at the end of a block. */
#include "runtime.h"

#include <stdlib.h>
#include <string.h>

nnkiln_status kiln_grow(nnkiln_context *context, int32_t index, int64_t bytes, int64_t saved) {
  kiln_region *buffer = &context->heap_buffers[index];
  if (buffer->data && kiln_size(bytes) <= buffer->bytes) return NNKILN_SUCCESS;
  /* With room to spare, what grows in each iteration of a loop is copied only a few times. */
  size_t roomy = buffer->bytes + buffer->bytes / 2;
  size_t size = roomy > (size_t)bytes ? roomy : (size_t)bytes + 1;
  void *data;
  if (bytes > PTRDIFF_MAX || !kiln_could_fill((size_t)bytes) ||
      posix_memalign(&data, KILN_PADDING, size))
    return kiln_fail(context, NNKILN_MEMORY_ERROR,
                     "cannot allocate %" PRId64 " bytes for a tensor whose size depends on data",
                     bytes);
  if (saved) memcpy(data, buffer->data, (size_t)saved);
  free(buffer->data);
  *buffer = (kiln_region){data, size};
  return NNKILN_SUCCESS;
}

static nnkiln_status store(nnkiln_context *context, const kiln_assignment *assignment) {
  int64_t offset = context->values[assignment->offset], end;
  int64_t bytes = context->values[kiln_tables.arguments[assignment->source].bytes];
  if (__builtin_add_overflow(offset, bytes, &end)) end = INT64_MAX;
  nnkiln_status status = kiln_grow(context, assignment->target, end, offset);
  if (!status && bytes)
    memcpy(context->heap_buffers[assignment->target].data + offset,
           context->arguments[assignment->source], (size_t)bytes);
  return status;
}

nnkiln_status kiln_assign(nnkiln_context *context, const kiln_block *block) {
  int64_t *values = context->values;
  nnkiln_status status = NNKILN_SUCCESS;
  for (int32_t i = block->assignments.first; i < block->assignments.end && !status; i++) {
    const kiln_assignment *assignment = &kiln_tables.assignments[i];
    switch (assignment->action) {
      case KILN_SET: values[assignment->target] = values[assignment->source]; break;
      case KILN_READ:
        memcpy(&values[assignment->target],
               (const char *)context->arguments[assignment->source] + values[assignment->offset],
               sizeof *values);
        break;
      case KILN_STORE: status = store(context, assignment); break;
      case KILN_SWAP: {
        kiln_region other = context->heap_buffers[assignment->source];
        context->heap_buffers[assignment->source] = context->heap_buffers[assignment->target];
        context->heap_buffers[assignment->target] = other;
      }
    }
  }
  return status;
}
