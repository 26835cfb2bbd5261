/* All that depends on extents: checking them, placing tensors and planning launches. */
#include "runtime.h"

enum {
  /* A launch costs only about 400 cycles, but with less work than this for each thread, moving
   * the step's data between cores costs more than sharing the work saves. The schedules'
   * `_THREADED_CYCLES` is twice this. */
  CYCLES_PER_THREAD = 5000,
  /* Claiming a range that another core has looked at takes about a tenth of this. */
  CYCLES_PER_GRAIN = 2500
};

static void blame_input(nnkiln_context *context, const nnkiln_tensor *tensor, const int64_t *shape,
                        int32_t rank) {
  kiln_fail(context, NNKILN_INVALID_PARAMETER, "input \"%s\" has shape ", tensor->name);
  kiln_append_shape(context, shape, NULL, rank);
}

void kiln_append_declaration(nnkiln_context *context, const nnkiln_tensor *tensor, int32_t axis) {
  kiln_append(context, ", but the model takes ");
  kiln_append_shape(context, tensor->shape, tensor->extent_names, tensor->rank);
  if (axis >= tensor->rank || !tensor->extent_names[axis]) return;
  kiln_append(context, " with %s from %" PRId64, tensor->extent_names[axis], tensor->minimum[axis]);
  if (tensor->maximum[axis] == INT64_MAX) kiln_append(context, " up");
  else kiln_append(context, " to %" PRId64, tensor->maximum[axis]);
}

static bool fits_declaration(nnkiln_context *context, const nnkiln_tensor *tensor,
                             const int64_t *shape, int32_t rank) {
  if (rank < 0 || (rank && !shape)) {
    kiln_fail(context, NNKILN_INVALID_PARAMETER,
              "input \"%s\" was given a null shape or a negative rank; it needs %d extents",
              tensor->name, tensor->rank);
    return false;
  }
  int32_t axis = 0;
  if (rank == tensor->rank) {
    while (axis < rank && kiln_fits_declaration(tensor, axis, shape[axis]) &&
           shape[axis] <= PTRDIFF_MAX)
      axis++;
    if (axis == rank) return true;
  }
  blame_input(context, tensor, shape, rank);
  if (rank == tensor->rank && shape[axis] > PTRDIFF_MAX)
    kiln_append(context, ", which is too large for this processor's 32-bit addresses");
  else kiln_append_declaration(context, tensor, rank == tensor->rank ? axis : tensor->rank);
  return false;
}

static nnkiln_status set_input_shape(nnkiln_context *context, int32_t index, const int64_t *shape,
                                     int32_t rank) {
  nnkiln_status status = kiln_check_index(context, "input", index, kiln_tables.input_count);
  if (status) return status;
  const nnkiln_tensor *tensor = &kiln_tables.inputs[index].tensor;
  kiln_forget_last_run(context);
  bool fits = fits_declaration(context, tensor, shape, rank);
  /* A refusal unsets the shape, so that a caller who misses it does not run with the old one. */
  if (!fits) shape = tensor->shape;
  for (int32_t axis = 0; axis < tensor->rank; axis++) {
    if (context->input_shapes[index][axis] != shape[axis]) context->resized = false;
    context->input_shapes[index][axis] = shape[axis];
  }
  return fits ? NNKILN_SUCCESS : NNKILN_INVALID_PARAMETER;
}

nnkiln_status kiln_set_input_shape(nnkiln_context *context, int32_t index, const int64_t *shape,
                                   int32_t rank) {
  nnkiln_status status = kiln_try_lock(context);
  return status ? status : kiln_unlock(context, set_input_shape(context, index, shape, rank));
}

const nnkiln_tensor *kiln_first_input_with(kiln_slot symbol) {
  for (int32_t i = 0;; i++)
    for (int32_t axis = 0; axis < kiln_tables.inputs[i].tensor.rank; axis++)
      if (kiln_tables.inputs[i].extents[axis] == symbol) return &kiln_tables.inputs[i].tensor;
}

static nnkiln_status bind_symbols(nnkiln_context *context) {
  context->has_shapes = false;
  for (kiln_slot symbol = 0; symbol < kiln_tables.symbol_count; symbol++)
    context->values[symbol] = -1;
  for (int32_t i = 0; i < kiln_tables.input_count; i++) {
    const kiln_port *port = &kiln_tables.inputs[i];
    const int64_t *shape = context->input_shapes[i];
    for (int32_t axis = 0; axis < port->tensor.rank; axis++) {
      const char *name = port->tensor.extent_names[axis];
      int64_t *value = &context->values[port->extents[axis]];
      if (!name) continue;
      if (shape[axis] < 0)
        return kiln_fail(context, NNKILN_OPERATION_FORBIDDEN,
                         "input \"%s\" has the dynamic extent %s: set its shape first",
                         port->tensor.name, name);
      if (*value >= 0 && *value != shape[axis]) {
        blame_input(context, &port->tensor, shape, port->tensor.rank);
        kiln_append(context, ", so %s is %" PRId64 ", but it is %" PRId64, name, shape[axis],
                    *value);
        kiln_append(context, " in input \"%s\"; the two must agree",
                    kiln_first_input_with(port->extents[axis])->name);
        return NNKILN_INVALID_PARAMETER;
      }
      *value = shape[axis];
    }
  }
  return kiln_bind_state_extents(context);
}

/* Division rounds down, and gives 0 for a divisor of 0. Returns false on overflow. */
static bool apply(const kiln_formula *formula, const int64_t *values, int64_t *result) {
  int64_t a = values[formula->left], b = values[formula->right];
  switch (formula->function) {
    case KILN_ADD: return !__builtin_add_overflow(a, b, result);
    case KILN_MUL: return !__builtin_mul_overflow(a, b, result);
    case KILN_MIN: *result = kiln_min(a, b); return true;
    case KILN_MAX: *result = kiln_max(a, b); return true;
    default: break;
  }
  if (a == INT64_MIN && b == -1) return false;
  int64_t quotient = b ? a / b : 0, remainder = b ? a % b : 0;
  if (remainder && (remainder < 0) != (b < 0)) quotient -= 1, remainder += b;
  *result = formula->function == KILN_DIV ? quotient : remainder;
  return true;
}

KILN_COLD static nnkiln_status blame_shapes(nnkiln_context *context, nnkiln_status status) {
  for (int32_t i = 0; i < kiln_tables.input_count; i++) {
    const nnkiln_tensor *tensor = &kiln_tables.inputs[i].tensor;
    kiln_append(context, "%s input \"%s\" is ", i ? "," : " when", tensor->name);
    kiln_append_shape(context, context->input_shapes[i], NULL, tensor->rank);
  }
  kiln_append_state(context);
  return status;
}

static nnkiln_status compute_values(nnkiln_context *context, const kiln_block *block) {
  const kiln_program *program = &kiln_tables;
  /* After the entry block it is data that is at fault, as with an index out of range. */
  nnkiln_status refusal = block == program->blocks ? NNKILN_INVALID_PARAMETER : NNKILN_FAILED;
  int64_t *values = context->values;
  for (int32_t i = block->formulas.first; i < block->formulas.end; i++)
    if (!apply(&program->formulas[i], values, &values[program->formulas[i].result]))
      return blame_shapes(context,
                          kiln_fail(context, refusal, "a tensor's size overflows 64 bits"));
  for (int32_t i = block->checks.first; i < block->checks.end; i++) {
    const kiln_check *check = &program->checks[i];
    int64_t left = values[check->left], right = values[check->right];
    if (check->relation == KILN_EQUAL ? left != right : left > right) {
      kiln_fail_with_message(context, refusal, check->message);
      kiln_append_state(context);
      return refusal;
    }
  }
  if (values[block->min_extent] < 0)
    return blame_shapes(
        context, kiln_fail(context, refusal, "the inputs are too small: an extent is negative"));
  return NNKILN_SUCCESS;
}

static nnkiln_status place_tensors(nnkiln_context *context, const kiln_block *block) {
  const kiln_program *program = &kiln_tables;
  for (int32_t i = block->allocations.first; i < block->allocations.end; i++) {
    const kiln_argument *late = &program->arguments[i];
    if (late->storage != KILN_HEAP) continue;
    nnkiln_status status = kiln_grow(context, late->position, context->values[late->bytes], 0);
    if (status) return status;
  }
  for (int32_t i = block->arguments.first; i < block->arguments.end; i++) {
    const kiln_argument *argument = &program->arguments[i];
    if (argument->storage == KILN_ARENA)
      context->arguments[i] = context->arena.data + context->values[argument->position];
    else if (argument->storage == KILN_HEAP)
      context->arguments[i] = context->heap_buffers[argument->position].data;
    else if (argument->storage == KILN_WEIGHT)
      context->arguments[i] = (char *)program->weights + context->values[argument->position];
  }
  return NNKILN_SUCCESS;
}

static void plan_launches(nnkiln_context *context, const kiln_block *block) {
  for (int32_t i = block->steps.first; i < block->steps.end; i++) {
    const kiln_step *step = &kiln_tables.steps[i];
    if (step->action != KILN_CALL) continue;
    int64_t tasks = context->values[step->tasks], cycles = context->values[step->cycles];
    int64_t workers = kiln_min(tasks, cycles / CYCLES_PER_THREAD);
    kiln_range own = step->extents;
    for (int32_t j = own.first; j < own.end; j++)
      context->extents[j] = context->values[kiln_tables.extents[j]];
    context->launches[i] = (kiln_launch){
        .context = context,
        .kernel = kiln_tables.kernels[step->kernel],
        .buffers = context->arguments + step->first_argument,
        .extents = own.first < own.end ? context->extents + own.first : context->values,
        .tasks = tasks,
        .cycles = cycles,
        .grain = kiln_max(1, tasks / kiln_max(1, cycles / CYCLES_PER_GRAIN)),
        .workers = (int32_t)kiln_max(1, kiln_min(workers, context->executor.threads)),
    };
  }
}

nnkiln_status kiln_enter_block(nnkiln_context *context, const kiln_block *block) {
  bool has_steps = block->steps.first < block->steps.end;
  context->block = block;
  nnkiln_status status = compute_values(context, block);
  if (!status && has_steps && (status = kiln_reserve_arena(context, block)))
    blame_shapes(context, status);
  if (!status) status = place_tensors(context, block);
  if (status) context->block = NULL;
  else plan_launches(context, block);
  return status;
}

nnkiln_status kiln_compute_extents(nnkiln_context *context) {
  nnkiln_status status = bind_symbols(context);
  return status ? status : compute_values(context, kiln_tables.blocks);
}

nnkiln_status kiln_resize(nnkiln_context *context) {
  const kiln_offload *offload = kiln_tables.offload;
  nnkiln_status status = offload ? offload->launcher->admit(context) : NNKILN_SUCCESS;
  if (status || context->resized) return status;
  status = bind_symbols(context);
  if (!status) status = kiln_enter_block(context, kiln_tables.blocks);
  context->resized = !status;
  return status;
}

static nnkiln_status get_output_shape(nnkiln_context *context, int32_t index, int64_t *shape,
                                      int32_t rank) {
  nnkiln_status status = kiln_check_index(context, "output", index, kiln_tables.output_count);
  if (status) return status;
  const kiln_port *port = &kiln_tables.outputs[index];
  if (rank != port->tensor.rank || (rank && !shape))
    return kiln_fail(context, NNKILN_INVALID_PARAMETER,
                     "output \"%s\" has %d extents, but there is room for %d", port->tensor.name,
                     port->tensor.rank, shape ? rank : 0);
  status = kiln_resize(context);
  bool is_early = port->before_run && !context->has_shapes;
  const kiln_slot *extents = is_early ? port->before_run : port->extents;
  for (int32_t axis = 0; axis < rank && !status; axis++) shape[axis] = context->values[extents[axis]];
  return status;
}

nnkiln_status kiln_get_output_shape(nnkiln_context *context, int32_t index, int64_t *shape,
                                    int32_t rank) {
  nnkiln_status status = kiln_try_lock(context);
  return status ? status : kiln_unlock(context, get_output_shape(context, index, shape, rank));
}
