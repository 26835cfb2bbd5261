/* What the two libraries have in common. They are built together, so none of it is an ABI. */
#ifndef NN_SHARED_H
#define NN_SHARED_H

#define _GNU_SOURCE
#define _FILE_OFFSET_BITS 64

#include <inttypes.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <neural_network_runtime/neural_network_runtime.h>
#include <nnkiln.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "records and caches are little-endian");

/* The limits are NNRt's. */
enum { NN_MAX_RANK = 10, NN_MAX_MEMORY = 1 << 30, NN_CPU_ID = 1 };

typedef OH_NN_ReturnCode nn_status;

#define NN_PRINTF(position) __attribute__((format(printf, position, position + 1)))

/* Says why on standard error, and returns `status`. */
NN_PRINTF(2) nn_status nn_fail(nn_status status, const char *format, ...);
nn_status nn_out_of_memory(void);

/* Checks of a public function's arguments. `result` is what it then returns. */
#define NN_CHECK_OR(result, holds, name, complaint)                      \
  do {                                                                   \
    if (!(holds)) {                                                      \
      nn_fail(OH_NN_FAILED, "%s: %s %s", __func__, name, complaint);     \
      return result;                                                     \
    }                                                                    \
  } while (0)
#define NN_NEED_OR(result, pointer) NN_CHECK_OR(result, pointer, #pointer, "must not be null")
#define NN_NEED(pointer) NN_NEED_OR(OH_NN_INVALID_PARAMETER, pointer)
#define NN_NEED_SOME(count) NN_CHECK_OR(OH_NN_INVALID_PARAMETER, count, #count, "must not be 0")
#define NN_NEED_EMPTY(place) \
  NN_CHECK_OR(OH_NN_INVALID_PARAMETER, place && !*place, #place, "must point to a null pointer")

#define NN_TRY(call)              \
  do {                            \
    nn_status tried = (call);     \
    if (tried) return tried;      \
  } while (0)

/* These say so if there is no memory. The first gives zeros. */
void *nn_allocate(size_t count, size_t size);
void *nn_copy(const void *items, size_t count, size_t size);

nn_status nn_check_device(size_t id, nn_status refusal);

typedef struct nn_type {
  OH_NN_DataType dtype;
  uint32_t rank;
  int32_t shape[NN_MAX_RANK];
} nn_type;

/* Such as "FLOAT32[2, -1]". It is a value, so that it can be made among printf's arguments. */
typedef struct nn_type_text {
  char text[16 + 13 * NN_MAX_RANK];
} nn_type_text;

typedef struct nn_dtype {
  const char *name;
  uint32_t bytes;
} nn_dtype;

/* Generated, by OH_NN_DataType. */
extern const nn_dtype nn_dtypes[OH_NN_FLOAT64 + 1];

nn_status nn_check_dtype(OH_NN_DataType dtype);
nn_status nn_set_shape(nn_type *type, const int32_t *shape, size_t rank);
bool nn_is_dynamic(const nn_type *type);
/* These leave out dynamic extents, and stop at UINT64_MAX. */
uint64_t nn_element_count(const nn_type *type);
uint64_t nn_byte_size(const nn_type *type);
nn_type_text nn_show(const nn_type *type);

struct NN_TensorDesc {
  nn_type type;
  OH_NN_Format format;
  char *name; /* may be null */
};

/* A model as the bytes that record.py reads. A model and its compilations share one. */
typedef struct nn_record {
  atomic_int references;
  uint8_t *data; /* null until the model is finished */
  size_t bytes;
} nn_record;

void nn_release_record(nn_record *record);

/* How every OH_NNModel starts, and all that the core library sees of one. */
typedef struct nn_model_head {
  nn_record *record;
} nn_model_head;

/* An input or an output of an executor. */
typedef struct nn_port {
  const char *name;
  nn_type declared;
  nn_type latest;
  size_t minimum[NN_MAX_RANK];
  size_t maximum[NN_MAX_RANK];
} nn_port;

/* The memory that a run uses for a port. */
typedef struct nn_binding {
  nn_type type;
  void *data;
  size_t bytes;
} nn_binding;

/* Memory that the deprecated calls allocate for a port. The data follows, in the same block. */
typedef struct nn_allocation {
  OH_NN_Memory memory;
  struct nn_allocation *next;
  size_t port;
  bool is_copy; /* SetInput's, which the caller never sees */
} nn_allocation;

/* Each array of ports or bindings has the inputs, and then the outputs. */
struct OH_NNExecutor {
  struct nn_image *image;
  struct nn_queue *queue;
  size_t input_count;
  size_t output_count;
  nn_port *ports;

  pthread_mutex_t lock; /* for the rest, and for the ports' latest shapes */
  nnkiln_context *context;
  nnkiln_input *inputs;
  nnkiln_output *outputs;
  nn_binding *bindings; /* RunSync's */
  nn_binding *settings; /* the deprecated calls' */
  nn_allocation *allocations;
};

nn_status nn_check_index(const char *side, size_t index, size_t count);
nn_status nn_check_input(const nn_port *port, const nn_binding *binding);

/* The core library exports this for the other. The caller holds the executor's lock. */
nn_status nnkiln_nnrt_run(OH_NNExecutor *executor, const nn_binding *bindings);

#endif
