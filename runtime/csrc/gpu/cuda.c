/* device.h on NVIDIA's driver.
 *
 * It works in the device's primary context, which it shares with the likes of PyTorch, and leaves
 * each thread's current context as it was. Graphs are built node by node: capturing a stream would
 * make another thread's synchronisation of the device fail.
 */
#include "device.h"

#include <stdlib.h>
#include <string.h>

#include "cuda_driver.h"

enum {
  /* Covers the lengths that a text model commonly meets. A graph takes some KB for each kernel. */
  MAX_GRAPHS = 128,
  MAX_BLOCKS = INT32_MAX,
  ORIN = 87 /* its compute capability */
};

#define MEMBER(name, ...) cu_result (*name)(__VA_ARGS__);
static struct { CUDA_FUNCTIONS(MEMBER) } driver;

struct kiln_device {
  cu_context context;
  cu_module *modules;     /* by unit */
  cu_function *functions; /* by kernel */
  cu_address weights;
};

/* A run of steps at one set of shapes. Until the shapes come a second time it has no graph. */
typedef struct Replay {
  struct Replay *next;
  cu_executable graph;
  bool is_timed;
  int64_t symbols[];
} Replay;

struct kiln_queue {
  kiln_device *device;
  cu_stream stream;
  cu_address arena;
  void *host_arena;
  bool uses_graphs;
  Replay **replays;      /* by first step, the latest first */
  cu_event *events;      /* the one before each step and after the last; made when first needed */
  cu_address *addresses; /* by argument */
  void **parameters;     /* of one launch */
};

/* Where work is put: into a graph, each node after the last, or else straight into the stream. */
typedef struct {
  cu_graph graph;
  cu_node last;
} Sink;

static nnkiln_status check(nnkiln_context *context, cu_result result, nnkiln_status status,
                           const char *doing) {
  if (!result) return NNKILN_SUCCESS;
  const char *name = NULL, *meaning = NULL;
  driver.cuGetErrorName(result, &name);
  driver.cuGetErrorString(result, &meaning);
  return kiln_fail(context, result == CUDA_OUT_OF_MEMORY ? NNKILN_MEMORY_ERROR : status,
                   "CUDA could not %s: %s (%s, %u)", doing, meaning ? meaning : "unknown error",
                   name ? name : "error", result);
}

#define TRY(call, status, doing)                                   \
  do {                                                             \
    nnkiln_status failure = check(context, (call), status, doing); \
    if (failure) return failure;                                   \
  } while (0)

/* While any thread captures a stream, as PyTorch does, only one in the relaxed mode may allocate.
 * `mode` gets the thread's own, to go back to. */
static cu_result push(const kiln_device *device, unsigned int *mode) {
  cu_result result = driver.cuCtxPushCurrent_v2(device->context);
  *mode = CUDA_CAPTURE_RELAXED;
  if (!result) driver.cuThreadExchangeStreamCaptureMode(mode);
  return result;
}

static nnkiln_status enter(nnkiln_context *context, const kiln_device *device, unsigned int *mode) {
  return check(context, push(device, mode), NNKILN_UNAVAILABLE_DEVICE, "use the device");
}

static nnkiln_status leave(unsigned int mode, nnkiln_status status) {
  cu_context ours;
  driver.cuThreadExchangeStreamCaptureMode(&mode);
  driver.cuCtxPopCurrent_v2(&ours);
  return status;
}

static nnkiln_status allocate(nnkiln_context *context, cu_address *address, size_t bytes,
                              const char *purpose) {
  nnkiln_status status = check(context, driver.cuMemAlloc_v2(address, bytes), NNKILN_FAILED,
                               "allocate device memory");
  if (!status) return status;
  *address = 0;
  kiln_append(context, "; %s %zu bytes", purpose, bytes);
  return status;
}

nnkiln_status kiln_find_devices(nnkiln_context *context, int32_t *count, int32_t *best) {
#define NAME(name, ...) #name,
  static const char *const names[] = {CUDA_FUNCTIONS(NAME)};
  static const char *const files[] = {"libcuda.so.1", NULL};
  static bool is_open;
  nnkiln_status status = is_open ? NNKILN_SUCCESS
                                 : kiln_open_driver(context, "CUDA", files, names,
                                                    sizeof names / sizeof *names, &driver);
  if (status) return status;
  is_open = true;
  cu_result result = driver.cuInit(0);
  if (!result) result = driver.cuDeviceGetCount(count);
  if (!result && !*count) result = CUDA_NO_DEVICE;
  status = check(context, result, NNKILN_UNAVAILABLE_DEVICE, "find a device");
  if (result == CUDA_NOT_INITIALIZED)
    kiln_append(context, "; it cannot be used in a process that was forked after using it");
  *best = 0;
  return status;
}

/* Machine code runs on later GPUs of its major version, but a Jetson's is for that one alone.
 * PTX is compiled for any later GPU. */
static bool can_run(const kiln_image *image, int capability) {
  if (image->capability > capability) return false;
  if (image->is_text || image->capability == capability) return true;
  return image->capability / 10 == capability / 10 && image->capability != ORIN && capability != ORIN;
}

static const kiln_image *image_for(int32_t unit, int capability, bool as_text) {
  const kiln_offload *offload = kiln_tables.offload;
  const kiln_image *best = NULL;
  for (int32_t i = 0; i < offload->image_count; i++) {
    const kiln_image *image = &offload->images[i];
    if (image->unit == unit && image->is_text == as_text && can_run(image, capability)) best = image;
  }
  return best;
}

static cu_result load_unit(cu_module *module, int32_t unit, int capability) {
  cu_result result = CUDA_NO_BINARY;
  for (int as_text = 0; as_text < 2 && result == CUDA_NO_BINARY; as_text++) {
    const kiln_image *image = image_for(unit, capability, as_text);
    if (image) result = driver.cuModuleLoadData(module, kiln_tables.weights + image->offset);
  }
  return result;
}

static nnkiln_status load_kernels(nnkiln_context *context, kiln_device *device, int capability) {
  const kiln_offload *offload = kiln_tables.offload;
  for (int32_t unit = 0; unit < offload->unit_count; unit++) {
    cu_module module;
    nnkiln_status status = check(context, load_unit(&module, unit, capability), NNKILN_UNSUPPORTED,
                                 "load the library's kernels");
    int version;
    if (status == NNKILN_UNSUPPORTED && !driver.cuDriverGetVersion(&version))
      kiln_append(context, "; the driver is for CUDA %d.%d, and must be as new as the compiler was",
                  version / 1000, version % 1000 / 10);
    if (status) return status;
    device->modules[unit] = module;
  }
  for (int32_t i = 0; i < offload->kernel_count; i++) {
    const kiln_device_kernel *kernel = &offload->kernels[i];
    cu_module module = device->modules[kernel->unit];
    TRY(driver.cuModuleGetFunction(&device->functions[i], module, kernel->name), NNKILN_FAILED,
        "find a kernel");
  }
  return NNKILN_SUCCESS;
}

static nnkiln_status upload_weights(nnkiln_context *context, kiln_device *device) {
  const kiln_offload *offload = kiln_tables.offload;
  size_t bytes = (size_t)offload->weight_bytes;
  nnkiln_status status = allocate(context, &device->weights, bytes, "the weights need");
  if (status) return status;
  cu_stream stream;
  TRY(driver.cuStreamCreate(&stream, CUDA_NON_BLOCKING), NNKILN_FAILED, "create a stream");
  const char *weights = kiln_tables.weights + offload->weight_offset;
  cu_result result = driver.cuMemcpyHtoDAsync_v2(device->weights, weights, bytes, stream);
  if (!result) result = driver.cuStreamSynchronize(stream);
  driver.cuStreamDestroy_v2(stream);
  return check(context, result, NNKILN_FAILED, "upload the weights");
}

nnkiln_status kiln_open_device(nnkiln_context *context, int32_t number, char *name,
                               kiln_device **result) {
  const kiln_offload *offload = kiln_tables.offload;
  int handle, major, minor;
  cu_result asked = driver.cuDeviceGet(&handle, number);
  if (!asked) asked = driver.cuDeviceGetName(name, KILN_DEVICE_NAME_BYTES - 1, handle);
  if (!asked) asked = driver.cuDeviceGetAttribute(&major, CUDA_CAPABILITY_MAJOR, handle);
  if (!asked) asked = driver.cuDeviceGetAttribute(&minor, CUDA_CAPABILITY_MINOR, handle);
  TRY(asked, NNKILN_UNAVAILABLE_DEVICE, "describe the device");
  int capability = 10 * major + minor;
  if (offload->unit_count && capability < offload->images->capability)
    return kiln_fail(context, NNKILN_UNSUPPORTED,
                     "the %s has compute capability %d.%d, but the library needs %d.%d or later",
                     name, major, minor, offload->images->capability / 10,
                     offload->images->capability % 10);
  /* Never released, as in NVIDIA's own runtime: making it anew takes a good part of a second. */
  cu_context primary;
  TRY(driver.cuDevicePrimaryCtxRetain(&primary, handle), NNKILN_UNAVAILABLE_DEVICE,
      "open the device");
  kiln_device *device = *result = calloc(1, sizeof *device);
  if (device) device->context = primary;
  if (!device || !KILN_ALLOCATE(device->modules, offload->unit_count) ||
      !KILN_ALLOCATE(device->functions, offload->kernel_count))
    return kiln_fail_for_memory(context);
  unsigned int mode;
  nnkiln_status status = enter(context, device, &mode);
  if (status) return status;
  status = load_kernels(context, device, capability);
  return leave(mode, status ? status : upload_weights(context, device));
}

void kiln_close_device(kiln_device *device) {
  unsigned int mode;
  if (!push(device, &mode)) {
    for (int32_t unit = 0; device->modules && unit < kiln_tables.offload->unit_count; unit++)
      if (device->modules[unit]) driver.cuModuleUnload(device->modules[unit]);
    if (device->weights) driver.cuMemFree_v2(device->weights);
    leave(mode, NNKILN_SUCCESS);
  }
  free(device->modules);
  free(device->functions);
  free(device);
}

nnkiln_status kiln_open_queue(nnkiln_context *context, kiln_device *device, kiln_queue **result) {
  const kiln_program *program = &kiln_tables;
  kiln_queue *queue = *result = calloc(1, sizeof *queue);
  if (queue) queue->device = device;
  if (!queue || !KILN_ALLOCATE(queue->replays, program->step_count) ||
      !KILN_ALLOCATE(queue->events, program->step_count + 1) ||
      !KILN_ALLOCATE(queue->addresses, program->argument_count) ||
      !KILN_ALLOCATE(queue->parameters, program->argument_count + program->symbol_count))
    return kiln_fail_for_memory(context);
  const char *graphs = getenv("NNKILN_CUDA_GRAPHS");
  queue->uses_graphs = !graphs || strcmp(graphs, "0");
  unsigned int mode;
  nnkiln_status status = enter(context, device, &mode);
  if (status) return status;
  cu_stream stream;
  status = check(context, driver.cuStreamCreate(&stream, CUDA_NON_BLOCKING), NNKILN_FAILED,
                 "create a stream");
  if (!status) queue->stream = stream;
  return leave(mode, status);
}

static void forget(Replay **link) {
  for (Replay *replay; (replay = *link); free(replay)) {
    if (replay->graph) driver.cuGraphExecDestroy(replay->graph);
    *link = replay->next;
  }
}

/* Graphs hold addresses in both arenas. */
static void forget_all(kiln_queue *queue) {
  for (int32_t i = 0; queue->replays && i < kiln_tables.step_count; i++) forget(&queue->replays[i]);
}

void kiln_close_queue(kiln_queue *queue) {
  unsigned int mode;
  bool entered = !push(queue->device, &mode);
  forget_all(queue);
  for (int32_t i = 0; queue->events && i <= kiln_tables.step_count; i++)
    if (queue->events[i]) driver.cuEventDestroy_v2(queue->events[i]);
  if (queue->arena) driver.cuMemFree_v2(queue->arena);
  if (queue->host_arena) driver.cuMemFreeHost(queue->host_arena);
  if (queue->stream) driver.cuStreamDestroy_v2(queue->stream);
  if (entered) leave(mode, NNKILN_SUCCESS);
  free(queue->replays);
  free(queue->events);
  free(queue->addresses);
  free(queue->parameters);
  free(queue);
}

nnkiln_status kiln_replace_host_arena(nnkiln_context *context, kiln_queue *queue, size_t bytes,
                                      char **data) {
  unsigned int mode;
  nnkiln_status status = enter(context, queue->device, &mode);
  if (status) return status;
  forget_all(queue);
  if (queue->host_arena) driver.cuMemFreeHost(queue->host_arena);
  status = check(context, driver.cuMemHostAlloc(&queue->host_arena, bytes, 0), NNKILN_FAILED,
                 "allocate pinned memory");
  if (status) {
    queue->host_arena = NULL;
    kiln_append(context, "; a run needs %zu bytes", bytes);
  }
  *data = queue->host_arena;
  return leave(mode, status);
}

nnkiln_status kiln_replace_device_arena(nnkiln_context *context, kiln_queue *queue, size_t bytes) {
  unsigned int mode;
  nnkiln_status status = enter(context, queue->device, &mode);
  if (status) return status;
  forget_all(queue);
  if (queue->arena) driver.cuMemFree_v2(queue->arena);
  return leave(mode, allocate(context, &queue->arena, bytes, "a run needs"));
}

static cu_address address_of(const nnkiln_context *context, const kiln_queue *queue,
                             const kiln_argument *argument) {
  cu_address base = argument->storage == KILN_DEVICE_ARENA ? queue->arena : queue->device->weights;
  return base + (cu_address)context->values[argument->position];
}

/* Calls the driver's function that adds a node. It must not write where it reads the last one. */
#define APPEND(sink, add, ...)                                                                \
  ({                                                                                          \
    cu_node before = (sink)->last;                                                            \
    driver.add(&(sink)->last, (sink)->graph, before ? &before : NULL, !!before, __VA_ARGS__); \
  })

static cu_result put_kernel(nnkiln_context *context, kiln_queue *queue, const kiln_step *step,
                            Sink *sink) {
  const kiln_device_kernel *kernel = &kiln_tables.offload->kernels[step->kernel];
  void **next = queue->parameters;
  for (int32_t i = 0; i < kernel->buffer_count; i++) {
    queue->addresses[i] = address_of(context, queue, &kiln_arguments_of(step)[i]);
    *next++ = &queue->addresses[i];
  }
  for (int32_t i = 0; i < kernel->symbol_count; i++) *next++ = &context->values[kernel->symbols[i]];
  cu_launch launch = {
      .function = queue->device->functions[step->kernel],
      .grid = {(unsigned int)context->values[step->tasks], 1, 1},
      .block = {(unsigned int)kernel->threads, 1, 1},
      .parameters = queue->parameters,
  };
  if (sink->graph) return APPEND(sink, cuGraphAddKernelNode, &launch);
  return driver.cuLaunchKernel(launch.function, launch.grid[0], 1, 1, launch.block[0], 1, 1, 0,
                               queue->stream, launch.parameters, NULL);
}

static cu_result put_copy(nnkiln_context *context, kiln_queue *queue, const kiln_step *step,
                          Sink *sink) {
  bool uploads = step->action == KILN_UPLOAD;
  void *host = context->arguments[step->first_argument + !uploads];
  cu_address device = address_of(context, queue, &kiln_arguments_of(step)[uploads]);
  size_t bytes = (size_t)context->values[step->tasks];
  if (!sink->graph)
    return uploads ? driver.cuMemcpyHtoDAsync_v2(device, host, bytes, queue->stream)
                   : driver.cuMemcpyDtoHAsync_v2(host, device, bytes, queue->stream);
  struct cu_place here = {.memory = CUDA_HOST_MEMORY, .host = host};
  struct cu_place there = {.memory = CUDA_DEVICE_MEMORY, .device = device};
  cu_copy copy = {uploads ? here : there, uploads ? there : here, bytes, 1, 1};
  return APPEND(sink, cuGraphAddMemcpyNode, &copy, queue->device->context);
}

static cu_result put_event(kiln_queue *queue, int32_t index, Sink *sink) {
  cu_event event = queue->events[index];
  cu_result result = event ? 0 : driver.cuEventCreate(&event, 0);
  if (result) return result;
  queue->events[index] = event;
  if (sink->graph) return APPEND(sink, cuGraphAddEventRecordNode, event);
  return driver.cuEventRecord(event, queue->stream);
}

static nnkiln_status put_steps(nnkiln_context *context, kiln_queue *queue, int32_t first,
                               int32_t end, bool is_timed, Sink *sink) {
  for (int32_t i = first; i < end; i++) {
    const kiln_step *step = &kiln_tables.steps[i];
    int64_t tasks = context->values[step->tasks];
    if (is_timed) TRY(put_event(queue, i, sink), NNKILN_FAILED, "time a step");
    if (tasks <= 0) continue;
    if (step->action != KILN_LAUNCH) {
      TRY(put_copy(context, queue, step, sink), NNKILN_FAILED, "copy between host and device");
      continue;
    }
    nnkiln_status status =
        tasks > MAX_BLOCKS
            ? kiln_fail(context, NNKILN_INVALID_PARAMETER,
                        "the inputs are too large: CUDA cannot launch %" PRId64 " blocks", tasks)
            : check(context, put_kernel(context, queue, step, sink), NNKILN_FAILED,
                    "launch a kernel");
    if (status) return kiln_blame_kernel(context, status, i);
  }
  if (is_timed) TRY(put_event(queue, end, sink), NNKILN_FAILED, "time a step");
  return NNKILN_SUCCESS;
}

/* Leaves the replay without a graph if there is nothing to do. */
static nnkiln_status build_graph(nnkiln_context *context, kiln_queue *queue, int32_t first,
                                 int32_t end, Replay *replay) {
  Sink sink = {0};
  TRY(driver.cuGraphCreate(&sink.graph, 0), NNKILN_FAILED, "create a graph");
  nnkiln_status status = put_steps(context, queue, first, end, replay->is_timed, &sink);
  if (!status && sink.last)
    status = check(context, driver.cuGraphInstantiateWithFlags(&replay->graph, sink.graph, 0),
                   NNKILN_FAILED, "instantiate a graph");
  if (status) replay->graph = NULL;
  driver.cuGraphDestroy(sink.graph);
  return status;
}

/* Moves the replay for the present shapes to the front of `list`. Null: it is not worth a graph. */
static Replay *find_replay(const nnkiln_context *context, Replay **list, bool is_timed) {
  size_t bytes = (size_t)kiln_tables.symbol_count * sizeof(int64_t);
  Replay **link = list, *replay;
  for (int32_t count = 1; (replay = *link); link = &replay->next, count++) {
    if (replay->is_timed == is_timed && !memcmp(replay->symbols, context->values, bytes)) {
      *link = replay->next;
      replay->next = *list;
      return *list = replay;
    }
    if (count == MAX_GRAPHS) {
      forget(link);
      break;
    }
  }
  if (!(replay = calloc(1, sizeof *replay + bytes))) return NULL;
  replay->is_timed = is_timed;
  memcpy(replay->symbols, context->values, bytes);
  replay->next = *list;
  *list = replay;
  /* Building a graph costs several runs, which shapes that never come back do not repay. */
  return is_timed || !bytes ? replay : NULL;
}

static nnkiln_status submit(nnkiln_context *context, kiln_queue *queue, int32_t first, int32_t end,
                            bool is_timed) {
  Replay *replay =
      queue->uses_graphs ? find_replay(context, &queue->replays[first], is_timed) : NULL;
  if (!replay) return put_steps(context, queue, first, end, is_timed, &(Sink){0});
  nnkiln_status status =
      replay->graph ? NNKILN_SUCCESS : build_graph(context, queue, first, end, replay);
  if (status || !replay->graph) return status;
  return check(context, driver.cuGraphLaunch(replay->graph, queue->stream), NNKILN_FAILED,
               "launch a graph");
}

static nnkiln_status read_times(nnkiln_context *context, const kiln_queue *queue, int32_t first,
                                int32_t end, int64_t *times) {
  int64_t now = 0;
  for (int32_t i = first; i < end; i++) {
    float milliseconds;
    TRY(driver.cuEventElapsedTime(&milliseconds, queue->events[i], queue->events[i + 1]),
        NNKILN_FAILED, "read a step's time");
    *times++ = now;
    *times++ = now += kiln_max(0, (int64_t)(milliseconds * 1e6));
  }
  return NNKILN_SUCCESS;
}

nnkiln_status kiln_run_queue(nnkiln_context *context, kiln_queue *queue, int32_t first, int32_t end,
                             int64_t *times) {
  unsigned int mode;
  nnkiln_status status = enter(context, queue->device, &mode);
  if (status) return status;
  status = submit(context, queue, first, end, times != NULL);
  cu_result result = driver.cuStreamSynchronize(queue->stream);
  if (!status) status = check(context, result, NNKILN_FAILED, "finish the run");
  if (!status && times) status = read_times(context, queue, first, end, times);
  return leave(mode, status);
}
