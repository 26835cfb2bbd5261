/* The calls of NNRt's first version, which take OH_NN_Tensor and OH_NN_Memory. */
#include "model.h"

enum { ALIGNMENT = 64 };

_Static_assert(sizeof(nn_allocation) <= ALIGNMENT, "the data starts one alignment into its block");

static nn_status read_type(const OH_NN_Tensor *tensor, nn_type *type) {
  NN_TRY(nn_check_dtype(tensor->dataType));
  *type = (nn_type){.dtype = tensor->dataType};
  return nn_set_shape(type, tensor->dimensions, tensor->dimensionCount);
}

OH_NN_ReturnCode OH_NNModel_AddTensor(OH_NNModel *model, const OH_NN_Tensor *tensor) {
  NN_NEED(model);
  NN_NEED(tensor);
  NN_TRY(nn_check_open(model));
  nn_type type;
  NN_TRY(read_type(tensor, &type));
  return nn_add_operand(model, &type, NULL, tensor->type, tensor->quantParam);
}

/* The executor's lock is held in these three. */

static nn_allocation *add_allocation(OH_NNExecutor *executor, size_t port, size_t length,
                                     bool is_copy) {
  void *block;
  if (length > SIZE_MAX - ALIGNMENT || posix_memalign(&block, ALIGNMENT, ALIGNMENT + length)) {
    nn_out_of_memory();
    return NULL;
  }
  /* The members of OH_NN_Memory are const, so it cannot be assigned. */
  nn_allocation made = {{(char *)block + ALIGNMENT, length}, executor->allocations, port, is_copy};
  return executor->allocations = memcpy(block, &made, sizeof made);
}

/* With a null `memory`, finds the port's copy. The link holds null if there is none. */
static nn_allocation **find_allocation(OH_NNExecutor *executor, size_t port,
                                       const OH_NN_Memory *memory) {
  nn_allocation **link = &executor->allocations;
  for (; *link; link = &(*link)->next)
    if ((*link)->port == port && (memory ? &(*link)->memory == memory : (*link)->is_copy)) break;
  return link;
}

/* Also unsets every input and output that uses it. */
static void remove_allocation(OH_NNExecutor *executor, nn_allocation **link) {
  nn_allocation *removed = *link;
  for (size_t i = 0; i < executor->input_count + executor->output_count; i++)
    if (executor->settings[i].data == removed->memory.data) executor->settings[i].data = NULL;
  *link = removed->next;
  free(removed);
}

static nn_status read_input(const OH_NNExecutor *executor, uint32_t index,
                            const OH_NN_Tensor *tensor, nn_binding *binding) {
  NN_TRY(nn_check_index("input", index, executor->input_count));
  if (tensor->type != OH_NN_TENSOR)
    return nn_fail(OH_NN_INVALID_PARAMETER,
                   "input %" PRIu32 " has type %d; it must be OH_NN_TENSOR", index,
                   (int)tensor->type);
  NN_TRY(read_type(tensor, &binding->type));
  return nn_check_input(&executor->ports[index], binding);
}

static void set_port(OH_NNExecutor *executor, size_t port, nn_binding binding) {
  pthread_mutex_lock(&executor->lock);
  executor->settings[port] = binding;
  pthread_mutex_unlock(&executor->lock);
}

OH_NN_ReturnCode OH_NNExecutor_SetInput(OH_NNExecutor *executor, uint32_t inputIndex,
                                        const OH_NN_Tensor *tensor, const void *dataBuffer,
                                        size_t length) {
  NN_NEED(executor);
  NN_NEED(tensor);
  NN_NEED(dataBuffer);
  NN_NEED_SOME(length);
  nn_binding binding = {.bytes = length};
  NN_TRY(read_input(executor, inputIndex, tensor, &binding));
  binding.bytes = (size_t)nn_byte_size(&binding.type);

  pthread_mutex_lock(&executor->lock);
  nn_allocation **link = find_allocation(executor, inputIndex, NULL);
  nn_allocation *copy = *link;
  if (!copy || copy->memory.length < binding.bytes) {
    if (copy) remove_allocation(executor, link);
    copy = add_allocation(executor, inputIndex, binding.bytes, true);
  }
  if (copy) binding.data = memcpy(copy->memory.data, dataBuffer, binding.bytes);
  executor->settings[inputIndex] = binding;
  pthread_mutex_unlock(&executor->lock);
  return copy ? OH_NN_SUCCESS : OH_NN_MEMORY_ERROR;
}

OH_NN_ReturnCode OH_NNExecutor_SetInputWithMemory(OH_NNExecutor *executor, uint32_t inputIndex,
                                                  const OH_NN_Tensor *tensor,
                                                  const OH_NN_Memory *memory) {
  NN_NEED(executor);
  NN_NEED(tensor);
  NN_NEED(memory);
  NN_NEED(memory->data);
  nn_binding binding = {.data = memory->data, .bytes = memory->length};
  NN_TRY(read_input(executor, inputIndex, tensor, &binding));
  set_port(executor, inputIndex, binding);
  return OH_NN_SUCCESS;
}

OH_NN_ReturnCode OH_NNExecutor_SetOutput(OH_NNExecutor *executor, uint32_t outputIndex,
                                         void *dataBuffer, size_t length) {
  NN_NEED(executor);
  NN_NEED(dataBuffer);
  NN_NEED_SOME(length);
  NN_TRY(nn_check_index("output", outputIndex, executor->output_count));
  size_t port = executor->input_count + outputIndex;
  const nn_type *type = &executor->ports[port].declared;
  if (!nn_is_dynamic(type) && length < nn_byte_size(type))
    return nn_fail(OH_NN_INVALID_PARAMETER, "output \"%s\" has %zu bytes, but %s takes %" PRIu64,
                   executor->ports[port].name, length, nn_show(type).text, nn_byte_size(type));
  set_port(executor, port, (nn_binding){*type, dataBuffer, length});
  return OH_NN_SUCCESS;
}

OH_NN_ReturnCode OH_NNExecutor_SetOutputWithMemory(OH_NNExecutor *executor, uint32_t outputIndex,
                                                   const OH_NN_Memory *memory) {
  NN_NEED(executor);
  NN_NEED(memory);
  return OH_NNExecutor_SetOutput(executor, outputIndex, memory->data, memory->length);
}

static nn_status check_settings(const OH_NNExecutor *executor) {
  for (size_t i = 0; i < executor->input_count + executor->output_count; i++) {
    bool is_input = i < executor->input_count;
    if (!executor->settings[i].data)
      return nn_fail(OH_NN_INVALID_PARAMETER,
                     "\"%s\" has no memory; call OH_NNExecutor_Set%s first",
                     executor->ports[i].name, is_input ? "Input" : "Output");
  }
  return OH_NN_SUCCESS;
}

OH_NN_ReturnCode OH_NNExecutor_Run(OH_NNExecutor *executor) {
  NN_NEED(executor);
  pthread_mutex_lock(&executor->lock);
  nn_status status = check_settings(executor);
  if (!status) status = nnkiln_nnrt_run(executor, executor->settings);
  pthread_mutex_unlock(&executor->lock);
  return status;
}

static OH_NN_Memory *allocate_memory(OH_NNExecutor *executor, size_t port, size_t length) {
  if (!length || length > NN_MAX_MEMORY) {
    nn_fail(OH_NN_INVALID_PARAMETER, "the length is %zu; it must be from 1 to 1 GiB", length);
    return NULL;
  }
  pthread_mutex_lock(&executor->lock);
  nn_allocation *made = add_allocation(executor, port, length, false);
  pthread_mutex_unlock(&executor->lock);
  if (!made) return NULL;
  memset(made->memory.data, 0, length);
  return &made->memory;
}

OH_NN_Memory *OH_NNExecutor_AllocateInputMemory(OH_NNExecutor *executor, uint32_t inputIndex,
                                                size_t length) {
  NN_NEED_OR(NULL, executor);
  if (nn_check_index("input", inputIndex, executor->input_count)) return NULL;
  return allocate_memory(executor, inputIndex, length);
}

OH_NN_Memory *OH_NNExecutor_AllocateOutputMemory(OH_NNExecutor *executor, uint32_t outputIndex,
                                                 size_t length) {
  NN_NEED_OR(NULL, executor);
  if (nn_check_index("output", outputIndex, executor->output_count)) return NULL;
  return allocate_memory(executor, executor->input_count + outputIndex, length);
}

static void destroy_memory(OH_NNExecutor *executor, size_t port, OH_NN_Memory **memory) {
  if (!memory || !*memory) return;
  pthread_mutex_lock(&executor->lock);
  nn_allocation **link = find_allocation(executor, port, *memory);
  if (*link) {
    remove_allocation(executor, link);
    *memory = NULL;
  } else {
    nn_fail(OH_NN_INVALID_PARAMETER, "the memory was not allocated for \"%s\"; give its own index",
            executor->ports[port].name);
  }
  pthread_mutex_unlock(&executor->lock);
}

void OH_NNExecutor_DestroyInputMemory(OH_NNExecutor *executor, uint32_t inputIndex,
                                      OH_NN_Memory **memory) {
  NN_NEED_OR(, executor);
  if (nn_check_index("input", inputIndex, executor->input_count)) return;
  destroy_memory(executor, inputIndex, memory);
}

void OH_NNExecutor_DestroyOutputMemory(OH_NNExecutor *executor, uint32_t outputIndex,
                                       OH_NN_Memory **memory) {
  NN_NEED_OR(, executor);
  if (nn_check_index("output", outputIndex, executor->output_count)) return;
  destroy_memory(executor, executor->input_count + outputIndex, memory);
}
