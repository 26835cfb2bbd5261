/* The interface of every library that nnkiln compiles.
 *
 * Within one ABI version nothing here changes, except that members may be added at the end of
 * nnkiln_model and nnkiln_tensor.
 */
#ifndef NNKILN_ABI_VERSION
#define NNKILN_ABI_VERSION 1

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* The numbers are those of NNRt's OH_NN_ReturnCode. */
typedef int32_t nnkiln_status;
enum {
  NNKILN_SUCCESS = 0,
  NNKILN_FAILED = 1,
  NNKILN_INVALID_PARAMETER = 2,
  NNKILN_MEMORY_ERROR = 3,
  NNKILN_OPERATION_FORBIDDEN = 4,
  NNKILN_TIMEOUT = 9,
  NNKILN_UNSUPPORTED = 10,
  NNKILN_UNAVAILABLE_DEVICE = 14
};

/* The device that NNKILN_DEVICE numbers in the environment, or else the driver's first GPU. */
enum { NNKILN_DEFAULT_DEVICE = -1 };

/* The numbers are those of NNRt's OH_NN_DataType. A bool is one byte, 0 or 1. */
enum {
  NNKILN_BOOL = 1,
  NNKILN_INT8 = 2,
  NNKILN_INT16 = 3,
  NNKILN_INT32 = 4,
  NNKILN_INT64 = 5,
  NNKILN_UINT8 = 6,
  NNKILN_UINT16 = 7,
  NNKILN_UINT32 = 8,
  NNKILN_UINT64 = 9,
  NNKILN_FLOAT16 = 10,
  NNKILN_FLOAT32 = 11,
  NNKILN_FLOAT64 = 12,
  NNKILN_BFLOAT16 = 64 /* not one of NNRt's: the upper 16 bits of a float32 */
};

/* An input or output as the model declares it. Each array has `rank` entries. */
typedef struct nnkiln_tensor {
  const char *name;
  int32_t dtype;
  int32_t element_bytes;
  int32_t rank;
  const int64_t *shape;            /* -1 where an extent is dynamic */
  const char *const *extent_names; /* such as "batch"; null where an extent is fixed */
  const int64_t *minimum;          /* inclusive bounds of each extent */
  const int64_t *maximum;
} nnkiln_tensor;

/* The caller's memory for one tensor: dense, row-major and aligned to its element size. */
typedef struct nnkiln_input {
  const void *data;
  size_t bytes;
} nnkiln_input;

typedef struct nnkiln_output {
  void *data; /* null: the context holds the result until its next run */
  size_t bytes;
} nnkiln_output;

/* One of the model's own key-value pairs, in UTF-8. */
typedef struct nnkiln_metadata {
  const char *key;
  const char *value;
} nnkiln_metadata;

/* Computes the tasks from `begin` up to `end`, in the scratch memory of `worker`. */
typedef void (*nnkiln_work)(void *job, int32_t worker, int64_t begin, int64_t end);

/* `parallel_for` calls `work` on ranges that cover each task from 0 up to `tasks` once, and returns
 * when all have finished. Calls that overlap in time have different `worker` numbers, from 0 up to
 * `workers`, which is at most `threads`. A range shorter than `grain` is allowed, but wasteful.
 */
typedef struct nnkiln_executor {
  void (*parallel_for)(void *state, nnkiln_work work, void *job, int64_t tasks, int64_t grain,
                       int32_t workers);
  void *state;
  int32_t threads;
} nnkiln_executor;

/* All that a run works with. One thread at a time may use a context, and a second is refused.
 * A model may have many.
 */
typedef struct nnkiln_context nnkiln_context;

typedef struct nnkiln_model {
  uint32_t abi_version;
  uint32_t struct_bytes;   /* tells which later members are there */
  const char *description; /* JSON */
  int32_t input_count;
  int32_t output_count;
  int32_t step_count;

  nnkiln_status (*describe_input)(int32_t index, const nnkiln_tensor **tensor);
  nnkiln_status (*describe_output)(int32_t index, const nnkiln_tensor **tensor);

  /* `threads` counts the caller; 0 means as many as its affinity and cgroups allow. */
  nnkiln_status (*create)(int32_t threads, nnkiln_context **context);
  nnkiln_status (*create_with_executor)(const nnkiln_executor *executor, nnkiln_context **context);
  void (*destroy)(nnkiln_context *context);

  /* Needed only for an input with a dynamic extent. The shape stays until it is set again. */
  nnkiln_status (*set_input_shape)(nnkiln_context *context, int32_t index, const int64_t *shape,
                                   int32_t rank);
  /* Writes `rank` extents. One that depends on data is -1 until after the run. After a run
   * the shape is that of its result, until an input's shape is set again. */
  nnkiln_status (*get_output_shape)(nnkiln_context *context, int32_t index, int64_t *shape,
                                    int32_t rank);

  /* Null `outputs` leaves every result in the context. */
  nnkiln_status (*run)(nnkiln_context *context, const nnkiln_input *inputs,
                       const nnkiln_output *outputs);
  /* Also writes each step's start and end, in nanoseconds since the run began. */
  nnkiln_status (*run_timed)(nnkiln_context *context, const nnkiln_input *inputs,
                             const nnkiln_output *outputs, int64_t *times);
  /* Where the last run, which must have succeeded, put a result. */
  nnkiln_status (*get_output)(nnkiln_context *context, int32_t index, nnkiln_output *output);

  /* Why the last call failed. With a null context: the last call that was given none. */
  const char *(*last_error)(const nnkiln_context *context);

  /* A thread pool that any models' contexts may share. This library must outlive it. */
  nnkiln_status (*create_pool)(int32_t threads, nnkiln_executor *executor);
  void (*destroy_pool)(nnkiln_executor *executor);

  /* Only a library for an accelerator takes a `device` other than the default. */
  nnkiln_status (*create_on_device)(int32_t device, const nnkiln_executor *executor,
                                    nnkiln_context **context);
  /* The accelerator that a context is on, or null if the library is for a CPU. */
  const char *(*device_name)(const nnkiln_context *context);

  /* For tools: the latest values of the extents that the description lists under "symbols". */
  const int64_t *(*extents)(const nnkiln_context *context);

  /* State, such as a key-value cache, is among neither the inputs nor the outputs. Each run starts
   * from the initial state, unless its context has begun a session. Then it continues from the
   * last run that succeeded. Beginning again resets the state, and keeps its memory.
   */
  nnkiln_status (*begin_session)(nnkiln_context *context);
  int32_t state_count;

  int32_t metadata_count;
  const nnkiln_metadata *metadata;

  /* A run can end early, with NNKILN_TIMEOUT, before any step or iteration of a loop.
   * Any thread or signal handler may call `stop`, which returns at once: 1 if a run was going on.
   */
  int32_t (*stop)(nnkiln_context *context);
  /* Limits each later run, from its start. A negative time removes the limit. */
  nnkiln_status (*set_timeout)(nnkiln_context *context, int64_t nanoseconds);
  /* For an interpreter's signals: a long run on the process's main thread calls `poll` every 20 ms
   * or so, and ends if that gives anything but 0. It may be null. */
  nnkiln_status (*set_poll)(nnkiln_context *context, int32_t (*poll)(void));

  /* The memory of intermediate tensors and scratch, for the present input shapes. */
  nnkiln_status (*get_arena_bytes)(nnkiln_context *context, size_t *bytes);
  /* Lends it, aligned to 64 bytes. It holds nothing between runs. Null takes it back. */
  nnkiln_status (*set_arena)(nnkiln_context *context, void *data, size_t bytes);

  /* If `holds`, a result whose shape depends on data and that overflows its buffer stays in the
   * context, and the run succeeds. `get_output` tells where it is. */
  nnkiln_status (*set_overflow)(nnkiln_context *context, int32_t holds);
} nnkiln_model;

/* Every library exports this name, for dlsym. */
const nnkiln_model *nnkiln_get_model(void);

#ifdef __cplusplus
}
#endif

#endif
