/* The tables that the compiler generates for one model. They are no part of the ABI. */
#ifndef NNKILN_PROGRAM_H
#define NNKILN_PROGRAM_H

#include "nnkiln.h"

#pragma GCC visibility push(hidden)

typedef int32_t kiln_kernel(void *const *buffers, const int64_t *extents, void *scratch,
                            int64_t begin, int64_t end);

/* An index into a context's values: the symbols, the constants, then each formula's result. */
typedef int32_t kiln_slot;
enum { KILN_NONE = -1 };

typedef struct {
  int32_t first, end;
} kiln_range;

typedef struct {
  enum { KILN_ADD, KILN_MUL, KILN_DIV, KILN_MOD, KILN_MIN, KILN_MAX } function;
  kiln_slot left, right, result;
} kiln_formula;

/* A piece of a message: text, then a value. The last piece has KILN_NONE for its value. */
typedef struct {
  const char *text;
  kiln_slot value;
} kiln_phrase;

typedef struct {
  kiln_slot left;
  enum { KILN_EQUAL, KILN_AT_MOST } relation;
  kiln_slot right;
  int32_t message; /* its first phrase */
} kiln_check;

typedef struct {
  nnkiln_tensor tensor;
  const kiln_slot *extents;
  const kiln_slot *before_run; /* the same, but -1 where data decides; null if it decides none */
  kiln_slot bytes;
} kiln_port;

/* The ports of the states follow the caller's, in one order among inputs and among outputs. */
typedef struct {
  const kiln_slot *start; /* the first run's extents: constants, or symbols of the caller's inputs */
  const kiln_slot *next;  /* the input's extents after a run */
  kiln_slot initial;      /* an offset among the weights, or KILN_NONE for zeros */
  int32_t is_in_place;    /* the input has no memory, and the output keeps its bytes as it grows */
  int32_t is_kept_if_empty;
  int32_t overwriter; /* the step that may write over earlier runs' bytes, or KILN_NONE */
} kiln_state;

typedef struct {
  enum {
    KILN_INPUT,
    KILN_OUTPUT,
    KILN_WEIGHT,
    KILN_ARENA,
    KILN_HEAP, /* live across basic blocks, so outside the arena */
    KILN_DEVICE_WEIGHT,
    KILN_DEVICE_ARENA
  } storage;
  int32_t position; /* an input's, output's or heap buffer's index; else an offset's slot */
  kiln_slot bytes;  /* KILN_NONE for a step on the host */
} kiln_argument;

typedef struct {
  int32_t message;
  int32_t flag, evidence; /* arguments */
  int32_t evidence_dtype;
  kiln_slot evidence_count;
} kiln_failure;

/* A call's `kernel` is among the program's, and a launch's among the device's, with a thread block
 * for each task. The others copy a byte for each task, from their first argument to their second.
 */
typedef struct {
  enum { KILN_CALL, KILN_LAUNCH, KILN_UPLOAD, KILN_DOWNLOAD } action;
  int32_t kernel;
  int32_t first_argument;
  kiln_slot tasks, cycles;
  int32_t failure; /* or KILN_NONE */
  kiln_range extents; /* that a call's kernel takes. With none, it is given the symbols */
} kiln_step;

typedef struct {
  enum {
    KILN_SET,   /* the symbol `target` to the value in the slot `source` */
    KILN_READ,  /* the symbol `target` from the int64 at `offset` in the argument `source` */
    KILN_STORE, /* the argument `source` at `offset` in the heap buffer `target`, which grows */
    KILN_SWAP   /* the memory of the heap buffers `target` and `source` */
  } action;
  int32_t target, source;
  kiln_slot offset; /* in bytes */
} kiln_assignment;

/* A basic block: steps that run with one set of extents, then assignments, which may change those.
 * The entry block needs only the input shapes, and is the only one unless data decides something.
 */
typedef struct {
  kiln_range formulas, checks, steps, arguments, assignments;
  kiln_range allocations; /* arguments: the heap buffers and data-dependent outputs it makes */
  kiln_slot arena_bytes, device_arena_bytes, scratch_bytes;
  kiln_slot min_extent; /* negative if the extents leave some tensor no valid size */
  kiln_slot condition;  /* unless it is above 0, `otherwise` follows in place of the next block */
  int32_t otherwise;
} kiln_block;

/* On x86-64, a bit of CPUID's register `word` that needs `saved_state` in XCR0.
 * Elsewhere, a bit of the auxiliary vector's entry `leaf`.
 */
typedef struct {
  uint32_t leaf, subleaf, word, bit, saved_state;
  const char *message;
} kiln_feature;

typedef struct {
  const char *name;
  int32_t unit, threads, buffer_count, symbol_count;
  const kiln_slot *symbols;
} kiln_device_kernel;

/* One form of a translation unit: machine code, or text with a zero byte after it. */
typedef struct {
  int32_t unit;
  int32_t capability; /* CUDA's, such as 90 */
  int32_t is_text;
  int64_t offset; /* from the program's weights */
} kiln_image;

/* How the rest of the runtime reaches gpu/, which only a library for an accelerator contains. */
typedef struct {
  /* `detach` follows even if `attach` fails. */
  nnkiln_status (*attach)(nnkiln_context *context, int32_t device);
  void (*detach)(nnkiln_context *context);
  /* Fails if this process cannot use the context's device or its memory. */
  nnkiln_status (*admit)(nnkiln_context *context);
  /* Sizes the device's arena for the present shapes, and the context's own to `host_bytes`. */
  nnkiln_status (*reserve)(nnkiln_context *context, size_t host_bytes);
  /* Runs steps that are not calls. `times` count from the start of the first. */
  nnkiln_status (*run)(nnkiln_context *context, int32_t first, int32_t end, int64_t *times);
} kiln_launcher;

typedef struct {
  const kiln_launcher *launcher;
  int32_t unit_count, image_count, kernel_count;
  int32_t alignment; /* of every offset on the device */
  const kiln_image *images;
  const kiln_device_kernel *kernels;
  int64_t weight_offset, weight_bytes; /* the device's, within the program's weights */
} kiln_offload;

typedef struct {
  const char *level; /* the name of its target */
  const nnkiln_model *model;
  int32_t symbol_count, constant_count, formula_count, heap_count, block_count;
  int32_t input_count, output_count, state_count, argument_count, step_count, feature_count;
  int32_t extent_count;
  const int64_t *constants;
  const kiln_formula *formulas;
  const kiln_check *checks;
  const kiln_phrase *phrases;
  const kiln_port *inputs, *outputs;
  const kiln_state *states;
  const kiln_argument *arguments;
  kiln_kernel *const *kernels;
  const kiln_slot *extents;
  const kiln_step *steps;
  const kiln_failure *failures;
  const kiln_assignment *assignments;
  const kiln_block *blocks;
  const kiln_feature *features;
  const char *weights; /* a pointer, as they may lie beyond the reach of relative addresses */
  const kiln_offload *offload; /* null in a library for a CPU */
} kiln_program;

/* A library has a program for each level of processor: the best first, and then null. */
extern const kiln_program *const kiln_levels[];
/* The last of those, until `kiln_choose_level` finds a better. */
extern const kiln_program *kiln_chosen;
#define kiln_tables (*kiln_chosen)
const nnkiln_model *kiln_choose_level(void);

extern const kiln_launcher kiln_device_launcher;
extern const char kiln_description[], kiln_weights[];

nnkiln_status kiln_describe_input(int32_t index, const nnkiln_tensor **tensor);
nnkiln_status kiln_describe_output(int32_t index, const nnkiln_tensor **tensor);
nnkiln_status kiln_create(int32_t threads, nnkiln_context **context);
nnkiln_status kiln_create_with_executor(const nnkiln_executor *executor, nnkiln_context **context);
void kiln_destroy(nnkiln_context *context);
nnkiln_status kiln_set_input_shape(nnkiln_context *context, int32_t index, const int64_t *shape,
                                   int32_t rank);
nnkiln_status kiln_get_output_shape(nnkiln_context *context, int32_t index, int64_t *shape,
                                    int32_t rank);
nnkiln_status kiln_run(nnkiln_context *context, const nnkiln_input *inputs,
                       const nnkiln_output *outputs);
nnkiln_status kiln_run_timed(nnkiln_context *context, const nnkiln_input *inputs,
                             const nnkiln_output *outputs, int64_t *times);
nnkiln_status kiln_get_output(nnkiln_context *context, int32_t index, nnkiln_output *output);
const char *kiln_last_error(const nnkiln_context *context);
nnkiln_status kiln_create_pool(int32_t threads, nnkiln_executor *executor);
void kiln_destroy_pool(nnkiln_executor *executor);
nnkiln_status kiln_create_on_device(int32_t device, const nnkiln_executor *executor,
                                    nnkiln_context **context);
const char *kiln_device_name(const nnkiln_context *context);
const int64_t *kiln_extents(const nnkiln_context *context);
nnkiln_status kiln_begin_session(nnkiln_context *context);
int32_t kiln_stop(nnkiln_context *context);
nnkiln_status kiln_set_timeout(nnkiln_context *context, int64_t nanoseconds);
nnkiln_status kiln_set_poll(nnkiln_context *context, int32_t (*poll)(void));
nnkiln_status kiln_get_arena_bytes(nnkiln_context *context, size_t *bytes);
nnkiln_status kiln_set_arena(nnkiln_context *context, void *data, size_t bytes);
nnkiln_status kiln_set_overflow(nnkiln_context *context, int32_t holds);

#define KILN_MODEL(text_at, input_count, output_count, step_count, state_count, pair_count, pairs) \
  {NNKILN_ABI_VERSION, sizeof(nnkiln_model), kiln_description + text_at, input_count,              \
   output_count, step_count, kiln_describe_input, kiln_describe_output, kiln_create,               \
   kiln_create_with_executor, kiln_destroy, kiln_set_input_shape, kiln_get_output_shape,           \
   kiln_run, kiln_run_timed, kiln_get_output, kiln_last_error, kiln_create_pool,                   \
   kiln_destroy_pool, kiln_create_on_device, kiln_device_name, kiln_extents,                       \
   kiln_begin_session, state_count, pair_count, pairs, kiln_stop, kiln_set_timeout,                \
   kiln_set_poll, kiln_get_arena_bytes, kiln_set_arena, kiln_set_overflow}

#pragma GCC visibility pop

#endif
