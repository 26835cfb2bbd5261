/* Brings a compiled model's library into the process. */
#include "core.h"

#include <dlfcn.h>
#include <errno.h>
#include <unistd.h>

/* dlopen answers a path that it has seen with the old library, even if the file is new. It compares
 * the text, so a count that is spelt in "/." and "//" makes it look at the file.
 */
static void *dlopen_anew(const char *absolute_path) {
  static atomic_uint count;
  enum { BITS = 32 };
  char *path = nn_allocate(2 * BITS + strlen(absolute_path) + 1, 1);
  if (!path) return NULL;
  unsigned number = atomic_fetch_add(&count, 1);
  for (int bit = 0; bit < BITS; bit++) strcat(path, number >> bit & 1 ? "/." : "//");
  void *handle = dlopen(strcat(path, absolute_path), RTLD_NOW | RTLD_LOCAL);
  free(path);
  return handle;
}

static bool can_describe(const nnkiln_tensor *tensor) {
  if (tensor->dtype > OH_NN_FLOAT64 || tensor->rank > NN_MAX_RANK) return false;
  for (int32_t axis = 0; axis < tensor->rank; axis++)
    if (tensor->shape[axis] > INT32_MAX) return false;
  return true;
}

static nn_status check_ports(const nnkiln_model *model, nn_why *why) {
  for (int32_t i = 0; i < model->input_count + model->output_count; i++) {
    const nnkiln_tensor *tensor;
    if (i < model->input_count) model->describe_input(i, &tensor);
    else model->describe_output(i - model->input_count, &tensor);
    if (!can_describe(tensor))
      return nn_explain(why, OH_NN_UNSUPPORTED,
                        "NNRt cannot describe \"%s\": it has no bfloat16, and at most %d extents "
                        "of 31 bits", tensor->name, NN_MAX_RANK);
  }
  return OH_NN_SUCCESS;
}

/* Making a context shows that this processor has the features that the kernels use. */
static nn_status check_processor(const nnkiln_model *model, nn_why *why) {
  nnkiln_context *context;
  nnkiln_status status = model->create(1, &context);
  if (status)
    return nn_explain(why, status == NNKILN_MEMORY_ERROR ? OH_NN_MEMORY_ERROR : OH_NN_INVALID_FILE,
                      "%s", model->last_error(NULL));
  bool can_say = model->struct_bytes > offsetof(nnkiln_model, device_name);
  bool is_for_cpu = !can_say || !model->device_name(context);
  model->destroy(context);
  if (is_for_cpu) return OH_NN_SUCCESS;
  return nn_explain(why, OH_NN_INVALID_FILE, "it is for an accelerator; make it for the target %s",
                    nn_own_target);
}

static nn_status open_model(nn_image *image, const char *path, nn_why *why) {
  image->handle = dlopen_anew(path);
  if (!image->handle) {
    const char *cause = dlerror();
    const char *after_path = cause ? strstr(cause, path) : NULL;
    return nn_explain(why, OH_NN_INVALID_FILE, "it does not load here, where the target is %s: %s",
                      nn_own_target, after_path ? after_path : cause ? cause : "no memory");
  }
  const nnkiln_model *(*get_model)(void);
  *(void **)&get_model = dlsym(image->handle, "nnkiln_get_model");
  if (!get_model || get_model()->abi_version != NNKILN_ABI_VERSION)
    return nn_explain(why, OH_NN_INVALID_FILE, "it lacks ABI version %d; compile it again",
                      NNKILN_ABI_VERSION);
  image->model = get_model();
  NN_TRY(check_ports(image->model, why));
  return check_processor(image->model, why);
}

/* Takes over `fd`. Without a path, the library is loaded through the descriptor. */
static nn_status load_image(int fd, const char *path, nn_image **result, nn_why *why) {
  char through_proc[32];
  snprintf(through_proc, sizeof through_proc, "/proc/self/fd/%d", fd);
  nn_image *image = calloc(1, sizeof *image);
  if (!image) {
    close(fd);
    return nn_explain(why, OH_NN_MEMORY_ERROR, "there is not enough memory");
  }
  atomic_init(&image->references, 1);
  image->fd = fd;
  nn_status status = open_model(image, path ? path : through_proc, why);
  if (status) nn_release_image(image);
  else *result = image;
  return status;
}

nn_status nn_load_bytes(nn_bytes library, nn_image **image, nn_why *why) {
  NN_TRY(nn_check_library(library, why));
  int fd = nn_memory_file(library);
  if (fd < 0)
    return nn_explain(why, OH_NN_MEMORY_ERROR, "it cannot be put in a memory file: %s",
                      strerror(errno));
  return load_image(fd, NULL, image, why);
}

/* By its own path, since a system may let an app run only the code that was installed with it. */
nn_status nn_load_file(const char *path, nn_image **image, nn_why *why) {
  nn_bytes library = {0};
  char *absolute = realpath(path, NULL);
  int fd = absolute ? nn_open(absolute) : -1;
  nn_status status = fd >= 0 && nn_map(fd, &library)
                         ? nn_check_library(library, why)
                         : nn_explain(why, OH_NN_INVALID_PATH, "%s", strerror(errno));
  nn_unmap(library);
  /* dlopen would expand $ORIGIN, $LIB and $PLATFORM. */
  if (!status) status = load_image(fd, strchr(absolute, '$') ? NULL : absolute, image, why);
  else if (fd >= 0) close(fd);
  free(absolute);
  return status;
}

void nn_release_image(nn_image *image) {
  if (!image || atomic_fetch_sub(&image->references, 1) > 1) return;
  if (image->handle) dlclose(image->handle);
  close(image->fd);
  free(image);
}
