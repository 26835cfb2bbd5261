/* State: the inputs and outputs that the context owns, and that a session carries between runs. */
#include "runtime.h"

#include <string.h>

static const kiln_port *input_of(int32_t state) {
  return &kiln_tables.inputs[kiln_tables.input_count + state];
}

static int64_t *shape_of(nnkiln_context *context, int32_t state) {
  return context->input_shapes[kiln_tables.input_count + state];
}

static kiln_result *result_of(nnkiln_context *context, int32_t state) {
  return &context->results[kiln_tables.output_count + state];
}

static void blame_state(nnkiln_context *context, int32_t state) {
  const nnkiln_tensor *tensor = &input_of(state)->tensor;
  kiln_fail(context, NNKILN_INVALID_PARAMETER, "state \"%s\" has shape ", tensor->name);
  kiln_append_shape(context, shape_of(context, state), NULL, tensor->rank);
}

static nnkiln_status bind_extent(nnkiln_context *context, int32_t state, int32_t axis) {
  const kiln_port *port = input_of(state);
  const kiln_state *declared = &kiln_tables.states[state];
  int64_t *values = context->values, *extent = &shape_of(context, state)[axis];
  if (!context->has_state) *extent = values[declared->start[axis]];
  if (!kiln_fits_declaration(&port->tensor, axis, *extent)) {
    blame_state(context, state);
    kiln_append_declaration(context, &port->tensor, axis);
    kiln_append(context, "; reset the session");
    return NNKILN_INVALID_PARAMETER;
  }
  /* An extent that starts as a symbol follows that input for the whole session. */
  bool follows = declared->start[axis] < kiln_tables.symbol_count;
  kiln_slot own = port->extents[axis], source = follows ? declared->start[axis] : own;
  if (values[source] >= 0 && values[source] != *extent) {
    blame_state(context, state);
    kiln_append(context, " from the session's earlier runs, but axis %d is now %" PRId64, axis,
                values[source]);
    kiln_append(context, " by \"%s\"; keep that extent as it was, or reset the session",
                kiln_first_input_with(source)->name);
    return NNKILN_INVALID_PARAMETER;
  }
  if (own < kiln_tables.symbol_count) values[own] = *extent;
  return NNKILN_SUCCESS;
}

nnkiln_status kiln_bind_state_extents(nnkiln_context *context) {
  nnkiln_status status = NNKILN_SUCCESS;
  for (int32_t i = 0; i < kiln_tables.state_count; i++)
    for (int32_t axis = 0; axis < input_of(i)->tensor.rank && !status; axis++)
      status = bind_extent(context, i, axis);
  return status;
}

void kiln_append_state(nnkiln_context *context) {
  for (int32_t i = 0; i < kiln_tables.state_count; i++) {
    const nnkiln_tensor *tensor = &input_of(i)->tensor;
    for (int32_t axis = 0; axis < tensor->rank; axis++) {
      kiln_slot start = kiln_tables.states[i].start[axis];
      if (!tensor->extent_names[axis] || start < kiln_tables.symbol_count || context->values[start])
        continue;
      kiln_append(context, " (the state has grown to %s = %" PRId64 ")", tensor->extent_names[axis],
                  shape_of(context, i)[axis]);
      return;
    }
  }
}

void kiln_append_overwritten(nnkiln_context *context) {
  for (int32_t i = 0; i < kiln_tables.state_count; i++) {
    int32_t step = kiln_tables.states[i].overwriter;
    if (step == KILN_NONE || step >= context->steps_begun) continue;
    kiln_append(context, ". This run may have overwritten state \"%s\", so the session needs a reset",
                input_of(i)->tensor.name);
    return;
  }
}

static nnkiln_status fail_for_state(nnkiln_context *context, int32_t state, size_t bytes) {
  return kiln_fail(context, NNKILN_MEMORY_ERROR, "cannot allocate %zu bytes for state \"%s\"",
                   bytes, input_of(state)->tensor.name);
}

nnkiln_status kiln_bind_state_input(nnkiln_context *context, int32_t state) {
  const kiln_state *declared = &kiln_tables.states[state];
  kiln_held_state *held = &context->states[state];
  if (context->has_state || declared->is_in_place) return NNKILN_SUCCESS;
  if (declared->initial != KILN_NONE) {
    held->data = kiln_tables.weights + context->values[declared->initial];
    return NNKILN_SUCCESS;
  }
  size_t bytes = kiln_size(context->values[input_of(state)->bytes]);
  if (!kiln_reserve_state(&held->region, bytes, 0)) return fail_for_state(context, state, bytes);
  held->data = memset(held->region.data, 0, bytes);
  return NNKILN_SUCCESS;
}

nnkiln_status kiln_bind_state_output(nnkiln_context *context, int32_t state) {
  const kiln_port *port = &kiln_tables.outputs[kiln_tables.output_count + state];
  kiln_result *result = result_of(context, state);
  bool is_in_place = kiln_tables.states[state].is_in_place;
  size_t bytes = kiln_size(context->values[port->bytes]);
  size_t saved = is_in_place && context->has_state ? context->states[state].bytes : 0;
  if (!kiln_reserve_state(&result->owned, bytes, saved))
    return fail_for_state(context, state, bytes);
  result->latest = (nnkiln_output){result->owned.data, bytes};
  /* No kernel writes the zeros that such a cache starts with. */
  if (is_in_place && !context->has_state && context->values[input_of(state)->bytes])
    memset(result->owned.data, 0, bytes);
  return NNKILN_SUCCESS;
}

void kiln_commit_state(nnkiln_context *context) {
  for (int32_t i = 0; i < kiln_tables.state_count; i++) {
    const kiln_state *declared = &kiln_tables.states[i];
    kiln_held_state *held = &context->states[i];
    kiln_result *result = result_of(context, i);
    if (declared->is_kept_if_empty && !result->latest.bytes) continue;
    held->bytes = result->latest.bytes;
    if (!declared->is_in_place) {
      kiln_region written = result->owned;
      result->owned = held->region;
      held->region = written;
      held->data = written.data;
    }
    int64_t *shape = shape_of(context, i);
    for (int32_t axis = 0; axis < input_of(i)->tensor.rank; axis++) {
      int64_t next = context->values[declared->next[axis]];
      if (shape[axis] != next) context->state_is_reshaped = true;
      shape[axis] = next;
    }
  }
  context->has_state = true;
}

nnkiln_status kiln_begin_session(nnkiln_context *context) {
  nnkiln_status status = kiln_try_lock(context);
  if (status) return status;
  context->is_session = true;
  context->has_state = context->resized = false;
  return kiln_unlock(context, NNKILN_SUCCESS);
}
