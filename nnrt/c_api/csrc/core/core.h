/* What the files of libneural_network_core.so share. */
#ifndef NN_CORE_H
#define NN_CORE_H

#include "../shared.h"

/* Generated: the target that the library is for, and the Python that built it, or null. */
extern const char *const nn_own_target;
extern const char *const nn_own_python;

typedef struct nn_bytes {
  const uint8_t *data;
  size_t size;
} nn_bytes;

/* The reason for a failure that Build may yet recover from, and so does not print at once. */
typedef struct nn_why {
  char text[2048];
} nn_why;

NN_PRINTF(3) nn_status nn_explain(nn_why *why, nn_status status, const char *format, ...);
/* Puts the subject of a reason before it. */
nn_status nn_blame(nn_why *why, nn_status status, const char *subject);

/* files.c. After a failure, errno has the cause. */
int nn_memory_file(nn_bytes content);
bool nn_write_all(int fd, nn_bytes content);
bool nn_map(int fd, nn_bytes *content);
void nn_unmap(nn_bytes content);
int nn_open(const char *path);
bool nn_publish(const char *path, nn_bytes first, nn_bytes second);

/* sha256.c */
enum { NN_DIGEST_BYTES = 32 };
void nn_sha256(const nn_bytes *parts, size_t count, uint8_t digest[NN_DIGEST_BYTES]);

/* cache.c */
enum { NN_MAX_CACHE_HEADER = 96 };

typedef struct nn_cache_label {
  uint32_t version;
  bool has_digest;
  uint8_t digest[NN_DIGEST_BYTES]; /* of the model's record */
} nn_cache_label;

nn_status nn_decode_cache(nn_bytes cache, nn_cache_label *label, nn_bytes *library, nn_why *why);
/* Fills `header`, and returns the part of it that goes before the library. */
nn_bytes nn_encode_cache(const nn_cache_label *label, nn_bytes library,
                         uint8_t header[NN_MAX_CACHE_HEADER]);

/* elf.c */
nn_status nn_check_library(nn_bytes library, nn_why *why);

/* image.c: a loaded library, which a compilation and its executors share. */
typedef struct nn_image {
  atomic_int references;
  int fd;
  void *handle;
  const nnkiln_model *model;
} nn_image;

nn_status nn_load_bytes(nn_bytes library, nn_image **image, nn_why *why);
nn_status nn_load_file(const char *path, nn_image **image, nn_why *why);
void nn_release_image(nn_image *image);

/* compiler.c. `library` lies in `reply`, which the caller unmaps whatever the status. */
nn_status nn_run_compiler(const nn_record *record, const char *target, nn_bytes *reply,
                          nn_bytes *library, nn_why *why);

/* compilation.c and build.c */
struct OH_NNCompilation {
  nn_record *record;
  char *offline_path;
  nn_bytes offline_buffer;
  nn_bytes imported;
  char *cache_folder;
  char *target;
  char *threads;
  size_t device;
  OH_NN_PerformanceMode performance_mode;
  OH_NN_Priority priority;
  nn_cache_label label;

  nn_image *image; /* null until it is built */
  int32_t thread_count;
};

/* tensor_desc.c and tensor.c */
struct NN_Tensor {
  atomic_int references; /* the caller's, and one for each queued run */
  NN_TensorDesc desc;
  int fd;
  bool owns_fd;
  uint8_t *mapping;
  size_t size;
  size_t offset;
};

NN_TensorDesc *nn_describe(const nn_port *port);
void nn_release_tensor(NN_Tensor *tensor);

/* run.c. The executor's lock is held for the last two. */
typedef struct nn_tensors {
  NN_Tensor *const *items;
  size_t count;
} nn_tensors;

nn_status nn_bind(const OH_NNExecutor *executor, nn_tensors inputs, nn_tensors outputs,
                  nn_binding *bindings);
/* Leaves the results in the context, for `nn_deliver` to copy. It may take `nanoseconds`. */
nn_status nn_run_aside(OH_NNExecutor *executor, const nn_binding *bindings, int64_t nanoseconds);
nn_status nn_deliver(OH_NNExecutor *executor, NN_Tensor *const *outputs);

/* executor.c and queue.c */
void nn_free_executor(OH_NNExecutor *executor);
struct nn_queue *nn_create_queue(void);
/* Frees the executor once its queue is empty. */
void nn_close_queue(OH_NNExecutor *executor);

#endif
