/* The arena: intermediate tensors and then each thread's scratch, in our memory or the caller's. */
#include "runtime.h"

enum { TENSOR_ALIGNMENT = 64 };

typedef struct {
  size_t tensors, scratch_stride, all;
} ArenaBytes;

static size_t padded(int64_t bytes) {
  return (kiln_size(bytes) + KILN_PADDING - 1) / KILN_PADDING * KILN_PADDING;
}

static ArenaBytes measure(const nnkiln_context *context, const kiln_block *block) {
  ArenaBytes bytes = {padded(context->values[block->arena_bytes]),
                      padded(context->values[block->scratch_bytes]) + KILN_PADDING, 0};
  if (__builtin_mul_overflow(bytes.scratch_stride, (size_t)context->executor.threads, &bytes.all) ||
      __builtin_add_overflow(bytes.all, bytes.tensors, &bytes.all))
    bytes.all = SIZE_MAX;
  return bytes;
}

KILN_COLD static nnkiln_status fail_to_allocate(nnkiln_context *context, const kiln_block *block) {
  return kiln_fail(context, NNKILN_MEMORY_ERROR,
                   "cannot allocate %" PRId64 " bytes, and %" PRId64 " for each thread,",
                   context->values[block->arena_bytes], context->values[block->scratch_bytes]);
}

void kiln_clear_last_calls(nnkiln_context *context) {
  for (int32_t i = 0; i < context->executor.threads; i++)
    *KILN_LAST_CALL(context->scratch + (size_t)i * context->scratch_stride) = (kiln_last_call){0};
}

nnkiln_status kiln_reserve_arena(nnkiln_context *context, const kiln_block *block) {
  ArenaBytes bytes = measure(context, block);
  nnkiln_status status = NNKILN_SUCCESS;
  if (bytes.all > PTRDIFF_MAX) return fail_to_allocate(context, block);
  if (kiln_tables.offload)
    status = kiln_tables.offload->launcher->reserve(context, bytes.all);
  else if (context->borrows_arena && bytes.all > context->arena.bytes)
    status = kiln_fail(context, NNKILN_MEMORY_ERROR, "the arena has %zu bytes, but a run needs %zu",
                       context->arena.bytes, bytes.all);
  else if (!kiln_reserve(&context->arena, bytes.all, bytes.tensors))
    status = fail_to_allocate(context, block);
  if (status) return status;
  context->scratch_stride = bytes.scratch_stride;
  context->scratch = context->arena.data + bytes.tensors + KILN_PADDING;
  /* A borrowed one may be in another context's use until the run. */
  if (!context->borrows_arena) kiln_clear_last_calls(context);
  return NNKILN_SUCCESS;
}

static nnkiln_status check_can_borrow(nnkiln_context *context) {
  if (!kiln_tables.offload && kiln_tables.block_count == 1) return NNKILN_SUCCESS;
  return kiln_fail(context, NNKILN_UNSUPPORTED, "the context needs an arena of its own, since %s",
                   kiln_tables.offload ? "the device's driver allocates it"
                                       : "data decides some of the model's shapes or branches");
}

static nnkiln_status get_arena_bytes(nnkiln_context *context, size_t *bytes) {
  if (!bytes) return kiln_fail(context, NNKILN_INVALID_PARAMETER, "the place for the size is null");
  nnkiln_status status = check_can_borrow(context);
  if (!status && !context->resized) status = kiln_compute_extents(context);
  if (status) return status;
  *bytes = measure(context, kiln_tables.blocks).all;
  return *bytes > PTRDIFF_MAX ? fail_to_allocate(context, kiln_tables.blocks) : NNKILN_SUCCESS;
}

nnkiln_status kiln_get_arena_bytes(nnkiln_context *context, size_t *bytes) {
  nnkiln_status status = kiln_try_lock(context);
  return status ? status : kiln_unlock(context, get_arena_bytes(context, bytes));
}

static nnkiln_status set_arena(nnkiln_context *context, void *data, size_t bytes) {
  nnkiln_status status = check_can_borrow(context);
  if (status) return status;
  if ((uintptr_t)data % TENSOR_ALIGNMENT)
    return kiln_fail(context, NNKILN_INVALID_PARAMETER,
                     "the arena is at %p, but its address must be a multiple of %d", data,
                     TENSOR_ALIGNMENT);
  if (!context->borrows_arena) kiln_release(&context->arena);
  context->arena = (kiln_region){data, data ? bytes : 0};
  context->borrows_arena = data;
  context->resized = false;
  return NNKILN_SUCCESS;
}

nnkiln_status kiln_set_arena(nnkiln_context *context, void *data, size_t bytes) {
  nnkiln_status status = kiln_try_lock(context);
  return status ? status : kiln_unlock(context, set_arena(context, data, bytes));
}
