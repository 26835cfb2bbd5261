/* A run: checking the caller's memory, then calling the kernels in order. */
#include "runtime.h"

#include <string.h>

#include "float_mode.h"

static nnkiln_status check_memory(nnkiln_context *context, const char *kind, const kiln_port *port,
                                  const void *data, size_t bytes) {
  const nnkiln_tensor *tensor = &port->tensor;
  int64_t needed = context->values[port->bytes];
  if (!data) bytes = 0;
  if (bytes < (uint64_t)needed)
    return kiln_fail(context, NNKILN_INVALID_PARAMETER,
                     "%s \"%s\" was given %zu bytes, but its shape needs %" PRId64, kind,
                     tensor->name, bytes, needed);
  if (needed && (uintptr_t)data & (uintptr_t)(tensor->element_bytes - 1))
    return kiln_fail(context, NNKILN_INVALID_PARAMETER,
                     "%s \"%s\" is at %p, but its address must be a multiple of %d", kind,
                     tensor->name, data, tensor->element_bytes);
  return NNKILN_SUCCESS;
}

static bool overlaps(nnkiln_output output, const void *data, size_t bytes) {
  uintptr_t a = (uintptr_t)output.data, b = (uintptr_t)data;
  return a < b + bytes && b < a + output.bytes && bytes && output.bytes;
}

/* Kernels assume that what they write is no other tensor's memory. */
static nnkiln_status check_overlap(nnkiln_context *context, const nnkiln_input *inputs,
                                   int32_t index, nnkiln_output output) {
  /* Outputs whose shapes are known before the run are bound in order, and before the others. */
  int32_t bound = kiln_tables.outputs[index].before_run ? kiln_tables.output_count : index;
  const char *format = "output \"%s\" overlaps %s \"%s\"; it needs memory of its own";
  const char *name = kiln_tables.outputs[index].tensor.name;
  for (int32_t i = 0; i < kiln_tables.input_count; i++) {
    const kiln_port *port = &kiln_tables.inputs[i];
    if (overlaps(output, inputs[i].data, (size_t)context->values[port->bytes]))
      return kiln_fail(context, NNKILN_INVALID_PARAMETER, format, name, "input", port->tensor.name);
  }
  for (int32_t i = 0; i < bound; i++)
    if (i != index &&
        overlaps(output, context->results[i].latest.data, context->results[i].latest.bytes))
      return kiln_fail(context, NNKILN_INVALID_PARAMETER, format, name, "output",
                       kiln_tables.outputs[i].tensor.name);
  return NNKILN_SUCCESS;
}

/* Writing a result that the context holds, or growing its region, would destroy such an input. */
static nnkiln_status hold_result(nnkiln_context *context, const nnkiln_input *inputs,
                                 int32_t index) {
  kiln_result *result = &context->results[index];
  const char *name = kiln_tables.outputs[index].tensor.name;
  for (int32_t i = 0; i < kiln_tables.input_count; i++)
    if (overlaps((nnkiln_output){result->owned.data, result->owned.bytes}, inputs[i].data,
                 inputs[i].bytes))
      return kiln_fail(context, NNKILN_INVALID_PARAMETER,
                       "input \"%s\" is the last run's output \"%s\", which this run replaces; "
                       "copy it first", kiln_tables.inputs[i].tensor.name, name);
  if (!kiln_reserve(&result->owned, result->latest.bytes, result->latest.bytes))
    return kiln_fail(context, NNKILN_MEMORY_ERROR,
                     "cannot allocate %" PRId64 " bytes for output \"%s\"",
                     context->values[kiln_tables.outputs[index].bytes], name);
  result->latest.data = result->owned.data;
  return NNKILN_SUCCESS;
}

static nnkiln_status bind_output(nnkiln_context *context, const nnkiln_input *inputs,
                                 const nnkiln_output *outputs, int32_t index) {
  if (index >= kiln_tables.output_count)
    return kiln_bind_state_output(context, index - kiln_tables.output_count);
  const kiln_port *port = &kiln_tables.outputs[index];
  nnkiln_output *latest = &context->results[index].latest;
  latest->data = outputs ? outputs[index].data : NULL;
  latest->bytes = kiln_size(context->values[port->bytes]);
  /* The run goes on without a buffer that is too small, so that every shape becomes known. */
  if (port->before_run && latest->data && outputs[index].bytes < latest->bytes) latest->data = NULL;
  nnkiln_status status =
      latest->data ? check_memory(context, "output", port, latest->data, outputs[index].bytes)
                   : hold_result(context, inputs, index);
  return status ? status : check_overlap(context, inputs, index, *latest);
}

static const void *input_data(nnkiln_context *context, const nnkiln_input *inputs, int32_t index) {
  int32_t state = index - kiln_tables.input_count;
  return state < 0 ? inputs[index].data : context->states[state].data;
}

static nnkiln_status bind_memory(nnkiln_context *context, const nnkiln_input *inputs,
                                 const nnkiln_output *outputs) {
  const kiln_program *program = &kiln_tables;
  nnkiln_status status = NNKILN_SUCCESS;
  if (!inputs && program->input_count)
    return kiln_fail(context, NNKILN_INVALID_PARAMETER, "the inputs are null; the model takes %d",
                     program->input_count);
  for (int32_t i = 0; i < program->input_count && !status; i++)
    status = check_memory(context, "input", &program->inputs[i], inputs[i].data, inputs[i].bytes);
  for (int32_t i = 0; i < program->state_count && !status; i++)
    status = kiln_bind_state_input(context, i);
  for (int32_t i = 0; i < program->output_count + program->state_count && !status; i++)
    if (program->outputs[i].before_run) context->results[i].latest = (nnkiln_output){0};
    else status = bind_output(context, inputs, outputs, i);
  for (int32_t i = 0; i < context->caller_argument_count && !status; i++) {
    int32_t index = context->caller_arguments[i];
    const kiln_argument *argument = &program->arguments[index];
    context->arguments[index] = argument->storage == KILN_INPUT
                                    ? (void *)input_data(context, inputs, argument->position)
                                    : context->results[argument->position].latest.data;
  }
  return status;
}

static void call_kernel(void *job, int32_t worker, int64_t begin, int64_t end) {
  const kiln_launch *launch = job;
  nnkiln_context *context = launch->context;
  char *scratch = context->scratch + (size_t)worker * context->scratch_stride;
  kiln_last_call *last = KILN_LAST_CALL(scratch);
  last->follows_on = begin > 0 && last->serial == launch->serial && last->end == begin;
  last->serial = launch->serial;
  last->end = end;
  last->context = context;
  uint64_t float_state = kiln_float_state();
  bool switches = !kiln_is_in_float_mode(float_state, context->float_mode);
  if (switches) kiln_set_float_state(context->float_mode);
  int32_t status = launch->kernel(launch->buffers, launch->extents, scratch, begin, end);
  if (switches) kiln_set_float_state(float_state);
  if (status) atomic_store_explicit(&context->kernel_status, status, memory_order_relaxed);
}

static nnkiln_status run_step(nnkiln_context *context, int32_t index) {
  kiln_launch *launch = &context->launches[index];
  if (launch->tasks > 0 && launch->workers == 1) call_kernel(launch, 0, 0, launch->tasks);
  else if (launch->tasks > 0) {
    launch->serial = ++context->launches_shared;
    context->executor.parallel_for(context->executor.state, call_kernel, launch, launch->tasks,
                                   launch->grain, launch->workers);
  }
  if (atomic_load_explicit(&context->kernel_status, memory_order_relaxed))
    return kiln_fail(context, NNKILN_FAILED, "the kernel of step %d returned %d", index,
                     atomic_exchange(&context->kernel_status, 0));
  if (kiln_tables.steps[index].failure == KILN_NONE) return NNKILN_SUCCESS;
  const kiln_failure *failure = &kiln_tables.failures[kiln_tables.steps[index].failure];
  if (!*(const uint8_t *)context->arguments[failure->flag]) return NNKILN_SUCCESS;
  kiln_fail_with_message(context, NNKILN_FAILED, failure->message);
  kiln_append_elements(context, context->arguments[failure->evidence], failure->evidence_dtype,
                       context->values[failure->evidence_count]);
  return NNKILN_FAILED;
}

/* Steps of the device that follow each other go to it together, and are timed by its clock. */
static nnkiln_status run_steps(nnkiln_context *context, int32_t first, int32_t end, int64_t *times,
                               int64_t origin) {
  const kiln_step *steps = kiln_tables.steps;
  nnkiln_status status = NNKILN_SUCCESS;
  for (int32_t i = first, next; i < end && !status; i = next) {
    bool is_call = steps[i].action == KILN_CALL;
    if ((status = kiln_check_watch(context, is_call ? context->launches[i].cycles : INT32_MAX)))
      break;
    int64_t start = times ? kiln_nanoseconds() - origin : 0;
    context->steps_begun = next = i + 1;
    if (is_call) {
      status = run_step(context, i);
      if (times) times[2 * i] = start, times[2 * i + 1] = kiln_nanoseconds() - origin;
      continue;
    }
    while (next < end && steps[next].action != KILN_CALL) next++;
    status = kiln_tables.offload->launcher->run(context, i, next, times ? times + 2 * i : NULL);
    for (int32_t j = 2 * i; times && !status && j < 2 * next; j++) times[j] += start;
  }
  return status;
}

/* Gives memory to the outputs whose sizes have just become known. */
static nnkiln_status bind_late_outputs(nnkiln_context *context, const kiln_block *block,
                                       const nnkiln_input *inputs, const nnkiln_output *outputs) {
  const kiln_argument *arguments = kiln_tables.arguments;
  nnkiln_status status = NNKILN_SUCCESS;
  for (int32_t i = block->allocations.first; i < block->allocations.end && !status; i++)
    if (arguments[i].storage == KILN_OUTPUT)
      status = bind_output(context, inputs, outputs, arguments[i].position);
  for (int32_t i = block->arguments.first; i < block->arguments.end; i++)
    if (arguments[i].storage == KILN_OUTPUT)
      context->arguments[i] = context->results[arguments[i].position].latest.data;
  return status;
}

/* A step that runs many times is reported from its first start, for its total time. */
static void add_times(const int64_t *latest, kiln_range steps, int64_t *times) {
  for (int32_t i = 2 * steps.first; i < 2 * steps.end; i += 2) {
    if (!times[i + 1]) times[i] = times[i + 1] = latest[i];
    times[i + 1] += latest[i + 1] - latest[i];
  }
}

static nnkiln_status run_blocks(nnkiln_context *context, const nnkiln_input *inputs,
                                const nnkiln_output *outputs, int64_t *times, int64_t origin) {
  const kiln_program *program = &kiln_tables;
  int64_t *latest = times ? context->block_times : NULL;
  if (times) memset(times, 0, 2 * (size_t)program->step_count * sizeof *times);
  nnkiln_status status = NNKILN_SUCCESS;
  for (int32_t i = 0; i < program->block_count;) {
    const kiln_block *block = &program->blocks[i];
    status = kiln_check_watch(context, 0); /* a loop may have no steps */
    if (!status && (context->block != block || i)) status = kiln_enter_block(context, block);
    if (!status) status = bind_late_outputs(context, block, inputs, outputs);
    if (!status) status = run_steps(context, block->steps.first, block->steps.end, latest, origin);
    if (status) return status;
    if (times) add_times(latest, block->steps, times);
    i = context->values[block->condition] > 0 ? i + 1 : block->otherwise;
    if ((status = kiln_assign(context, block))) return status;
  }
  context->has_shapes = true;
  for (int32_t i = 0; outputs && i < program->output_count && !status; i++)
    if (outputs[i].data && !context->holds_overflow)
      status =
          check_memory(context, "output", &program->outputs[i], outputs[i].data, outputs[i].bytes);
  return status;
}

nnkiln_status kiln_run_timed(nnkiln_context *context, const nnkiln_input *inputs,
                             const nnkiln_output *outputs, int64_t *times) {
  nnkiln_status status = kiln_try_lock(context);
  if (status) return status;
  int64_t origin = times ? kiln_nanoseconds() : 0;
  uint64_t float_mode = kiln_kernel_float_mode();
  if (context->float_mode != float_mode) context->float_mode = float_mode;
  context->has_shapes = false;
  context->steps_begun = 0;
  kiln_forget_last_run(context);
  kiln_start_watch(&context->watch);
  status = kiln_resize(context);
  if (!status && context->borrows_arena && kiln_tables.step_count) kiln_clear_last_calls(context);
  if (!status) status = bind_memory(context, inputs, outputs);
  if (!status)
    status = kiln_tables.block_count == 1
                 ? run_steps(context, 0, kiln_tables.step_count, times, origin)
                 : run_blocks(context, inputs, outputs, times, origin);
  kiln_end_watch(&context->watch);
  context->has_results = !status;
  if (!status && context->is_session) kiln_commit_state(context);
  if (status && context->has_state) kiln_append_overwritten(context);
  return kiln_unlock(context, status);
}

nnkiln_status kiln_run(nnkiln_context *context, const nnkiln_input *inputs,
                       const nnkiln_output *outputs) {
  return kiln_run_timed(context, inputs, outputs, NULL);
}

static nnkiln_status get_output(nnkiln_context *context, int32_t index, nnkiln_output *output) {
  nnkiln_status status = kiln_check_index(context, "output", index, kiln_tables.output_count);
  if (status) return status;
  if (!output)
    return kiln_fail(context, NNKILN_INVALID_PARAMETER, "the place for the output is null");
  if (!context->has_results)
    return kiln_fail(context, NNKILN_OPERATION_FORBIDDEN,
                     "there are no outputs until a run has succeeded");
  *output = context->results[index].latest;
  return NNKILN_SUCCESS;
}

nnkiln_status kiln_get_output(nnkiln_context *context, int32_t index, nnkiln_output *output) {
  nnkiln_status status = kiln_try_lock(context);
  return status ? status : kiln_unlock(context, get_output(context, index, output));
}

nnkiln_status kiln_set_overflow(nnkiln_context *context, int32_t holds) {
  nnkiln_status status = kiln_try_lock(context);
  if (status) return status;
  context->holds_overflow = holds;
  return kiln_unlock(context, status);
}
