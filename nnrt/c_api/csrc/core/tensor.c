/* NN_Tensor: a description, and a mapping of a file that other processes can be given. */
#include "core.h"

#include <errno.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

static nn_status check_room(const nn_type *type, size_t size, size_t offset) {
  const nn_status invalid = OH_NN_INVALID_PARAMETER;
  if (!type->dtype) return nn_fail(invalid, "a tensor's description needs a data type");
  if (size <= offset || size > NN_MAX_MEMORY)
    return nn_fail(invalid, "a tensor's size is %zu; it must be above %zu, and at most 1 GiB", size,
                   offset);
  if (!nn_is_dynamic(type) && nn_byte_size(type) > size - offset)
    return nn_fail(invalid, "a tensor has %zu bytes, but %s takes %" PRIu64, size - offset,
                   nn_show(type).text, nn_byte_size(type));
  return OH_NN_SUCCESS;
}

static nn_status map_tensor(NN_Tensor *tensor) {
  struct stat facts;
  if (tensor->owns_fd) {
    tensor->fd = nn_memory_file((nn_bytes){0});
    if (tensor->fd < 0 || ftruncate(tensor->fd, (off_t)tensor->size))
      return nn_fail(OH_NN_MEMORY_ERROR, "cannot make a tensor's file: %s", strerror(errno));
  } else if (!fstat(tensor->fd, &facts) && S_ISREG(facts.st_mode) &&
             facts.st_size < (off_t)tensor->size) {
    return nn_fail(OH_NN_INVALID_PARAMETER, "a tensor's size is %zu, but its file has %lld bytes",
                   tensor->size, (long long)facts.st_size);
  }
  void *mapping = mmap(NULL, tensor->size, PROT_READ | PROT_WRITE, MAP_SHARED, tensor->fd, 0);
  if (mapping == MAP_FAILED)
    return nn_fail(OH_NN_MEMORY_ERROR, "cannot map a tensor's file: %s", strerror(errno));
  tensor->mapping = mapping;
  return OH_NN_SUCCESS;
}

/* With an `fd` of -1, the tensor gets a file of its own. */
static NN_Tensor *create_tensor(size_t device, const NN_TensorDesc *desc, int fd, size_t size,
                                size_t offset) {
  if (nn_check_device(device, OH_NN_FAILED) || check_room(&desc->type, size, offset)) return NULL;
  NN_Tensor *tensor = nn_allocate(1, sizeof *tensor);
  if (!tensor) return NULL;
  atomic_init(&tensor->references, 1);
  tensor->desc = (NN_TensorDesc){.type = desc->type, .format = desc->format};
  tensor->fd = fd;
  tensor->owns_fd = fd < 0;
  tensor->size = size;
  tensor->offset = offset;
  if (map_tensor(tensor) || (desc->name && OH_NNTensorDesc_SetName(&tensor->desc, desc->name)))
    OH_NNTensor_Destroy(&tensor);
  return tensor;
}

NN_Tensor *OH_NNTensor_Create(size_t deviceID, NN_TensorDesc *tensorDesc) {
  NN_NEED_OR(NULL, tensorDesc);
  const nn_type *type = &tensorDesc->type;
  NN_CHECK_OR(NULL, !nn_is_dynamic(type), nn_show(type).text,
              "is dynamic; set its shape, or call OH_NNTensor_CreateWithSize");
  uint64_t size = nn_byte_size(type);
  NN_CHECK_OR(NULL, size <= NN_MAX_MEMORY, nn_show(type).text, "must take at most 1 GiB");
  return create_tensor(deviceID, tensorDesc, -1, size ? (size_t)size : 1, 0);
}

NN_Tensor *OH_NNTensor_CreateWithSize(size_t deviceID, NN_TensorDesc *tensorDesc, size_t size) {
  NN_NEED_OR(NULL, tensorDesc);
  return create_tensor(deviceID, tensorDesc, -1, size, 0);
}

NN_Tensor *OH_NNTensor_CreateWithFd(size_t deviceID, NN_TensorDesc *tensorDesc, int fd, size_t size,
                                    size_t offset) {
  NN_NEED_OR(NULL, tensorDesc);
  NN_CHECK_OR(NULL, fd >= 0, "fd", "must not be negative");
  return create_tensor(deviceID, tensorDesc, fd, size, offset);
}

void nn_release_tensor(NN_Tensor *tensor) {
  if (atomic_fetch_sub(&tensor->references, 1) > 1) return;
  if (tensor->mapping) munmap(tensor->mapping, tensor->size);
  if (tensor->owns_fd && tensor->fd >= 0) close(tensor->fd);
  free(tensor->desc.name);
  free(tensor);
}

OH_NN_ReturnCode OH_NNTensor_Destroy(NN_Tensor **tensor) {
  NN_NEED(tensor);
  NN_NEED(*tensor);
  nn_release_tensor(*tensor);
  *tensor = NULL;
  return OH_NN_SUCCESS;
}

NN_TensorDesc *OH_NNTensor_GetTensorDesc(const NN_Tensor *tensor) {
  NN_NEED_OR(NULL, tensor);
  return (NN_TensorDesc *)&tensor->desc;
}

void *OH_NNTensor_GetDataBuffer(const NN_Tensor *tensor) {
  NN_NEED_OR(NULL, tensor);
  return tensor->mapping + tensor->offset;
}

OH_NN_ReturnCode OH_NNTensor_GetFd(const NN_Tensor *tensor, int *fd) {
  NN_NEED(tensor);
  NN_NEED(fd);
  *fd = tensor->fd;
  return OH_NN_SUCCESS;
}

OH_NN_ReturnCode OH_NNTensor_GetSize(const NN_Tensor *tensor, size_t *size) {
  NN_NEED(tensor);
  NN_NEED(size);
  *size = tensor->size;
  return OH_NN_SUCCESS;
}

OH_NN_ReturnCode OH_NNTensor_GetOffset(const NN_Tensor *tensor, size_t *offset) {
  NN_NEED(tensor);
  NN_NEED(offset);
  *offset = tensor->offset;
  return OH_NN_SUCCESS;
}
