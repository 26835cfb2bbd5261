/* A stand-in for libcuda.so.1 that aborts on any misuse, and computes the kernels of the tests.
 *
 * Work is done only when its stream is synchronised, and a device address faults on the host.
 * MOCK_DEVICES lists the compute capabilities. `mock_fail` makes a later call fail.
 */
#include <pthread.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "gpu/cuda_driver.h"

#define REQUIRE(x) ((x) ? (void)0 : (fprintf(stderr, "%s: not %s\n", __func__, #x), abort()))
#define REMOTE (1ull << 62)

typedef struct {
  enum { COPY, KERNEL, EVENT } kind;
  void *to;
  const void *from;
  size_t bytes;
  cu_function function;
  unsigned blocks;
  uint64_t parameters[3];
  cu_event event;
} Work;

typedef struct { Work items[64]; int count; } List;
struct CUstream_st { List work; int clock; };
struct CUgraph_st { List work; };
struct CUgraphExec_st { List work; };
struct CUevent_st { int time; };
struct CUmod_st { const char *text; };
struct CUfunc_st { const char *name; };
struct CUctx_st { int capability; };

static struct CUfunc_st functions[] = {{"scale"}, {"add"}, {"find_negative"}};
static struct CUctx_st contexts[4];
static _Thread_local cu_context stack[8];
static _Thread_local int depth;
static _Thread_local unsigned capture_mode;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct { const char *name; int calls; } counts[64];
static struct { char *data; size_t bytes; int is_pinned; } blocks[256];
static int device_count, countdown, failure;
static _Atomic int alive;
static char loaded[128];
size_t mock_memory = 1 << 24;

static int *counter(const char *name) {
  int i = 0;
  while (counts[i].name && strcmp(counts[i].name, name)) i++;
  if (!counts[i].name) counts[i].name = strdup(name);
  return &counts[i].calls;
}

int mock_calls(const char *name) { return *counter(name); }
int mock_alive(void) { return alive; }
int mock_depth(void) { return depth + (int)capture_mode; }
const char *mock_loaded(void) { return loaded; }
/* Returns how many calls the last failure was still waiting for. */
int mock_fail(int after, int result) {
  int left = countdown;
  countdown = after, failure = result;
  return left;
}

static cu_result called(const char *name, int may_fail) {
  pthread_mutex_lock(&lock);
  ++*counter(name);
  cu_result result = may_fail && countdown && !--countdown ? failure : 0;
  pthread_mutex_unlock(&lock);
  return result;
}

#define CALL(may_fail) for (cu_result result = called(__func__, may_fail); result;) return result
/* As if another thread were always capturing a stream. */
#define IN_CONTEXT(may_fail) REQUIRE(depth > 0 && capture_mode == CUDA_CAPTURE_RELAXED); CALL(may_fail)
#define MAKE(place) (atomic_fetch_add(&alive, 1), *(place) = calloc(1, sizeof **(place)))
#define DISPOSE(object) (REQUIRE(object), atomic_fetch_sub(&alive, 1), free(object), 0)

static int block_with(const void *data, size_t bytes, int is_pinned) {
  int found = -1;
  pthread_mutex_lock(&lock);
  for (int i = 0; i < 256; i++)
    if (blocks[i].data && blocks[i].is_pinned == is_pinned && (char *)data >= blocks[i].data &&
        (char *)data + bytes <= blocks[i].data + blocks[i].bytes)
      found = i;
  pthread_mutex_unlock(&lock);
  return found;
}

static void *local(cu_address address, size_t bytes) {
  void *data = (void *)(address ^ REMOTE);
  REQUIRE(address % 256 == 0 && block_with(data, bytes, 0) >= 0);
  return data;
}

static cu_result allocate(void **data, size_t bytes, int is_pinned) {
  REQUIRE(bytes > 0);
  size_t used = bytes;
  int slot = 0;
  pthread_mutex_lock(&lock);
  for (int i = 0; i < 256; i++) {
    if (!blocks[i].data) slot = i;
    else if (!blocks[i].is_pinned) used += blocks[i].bytes;
  }
  int fits = is_pinned || used <= mock_memory;
  if (fits) {
    REQUIRE(!posix_memalign(data, 256, bytes));
    blocks[slot].data = memset(*data, 0xff, bytes);
    blocks[slot].bytes = bytes, blocks[slot].is_pinned = is_pinned;
    alive++;
  }
  pthread_mutex_unlock(&lock);
  return fits ? 0 : CUDA_OUT_OF_MEMORY;
}

static cu_result release(void *data, int is_pinned) {
  int i = block_with(data, 1, is_pinned);
  REQUIRE(i >= 0 && blocks[i].data == data);
  pthread_mutex_lock(&lock);
  blocks[i].data = NULL;
  pthread_mutex_unlock(&lock);
  return DISPOSE(data);
}

static cu_result append(List *list, Work work) {
  REQUIRE(list->count < 64);
  list->items[list->count++] = work;
  return 0;
}

static void compute(const Work *work) {
  size_t count = 4 * work->blocks, bytes = count * sizeof(float);
  const float *x = local(work->parameters[0], bytes);
  int which = (int)(work->function - functions);
  if (which == 2) {
    float *least = local(work->parameters[2], sizeof(float));
    *least = 0;
    for (size_t i = 0; i < count; i++) *least = x[i] < *least ? x[i] : *least;
    *(uint8_t *)local(work->parameters[1], 1) = *least < 0;
    return;
  }
  const float *y = local(work->parameters[1], which ? bytes : 4 * sizeof(float));
  float *z = local(work->parameters[2], bytes);
  for (size_t i = 0; i < count; i++) z[i] = which ? x[i] + y[i] : x[i] * y[i % 4];
}

static Work launch_of(const cu_launch *launch) {
  REQUIRE(launch->grid[0] > 0 && launch->grid[1] == 1 && launch->grid[2] == 1);
  REQUIRE(launch->block[0] == 4 && launch->block[1] == 1 && launch->block[2] == 1);
  REQUIRE(!launch->shared_bytes && !launch->extra);
  Work work = {KERNEL, .function = launch->function, .blocks = launch->grid[0]};
  for (int i = 0; i < 3; i++) work.parameters[i] = *(uint64_t *)launch->parameters[i];
  REQUIRE(strstr(loaded, "fixed") || *(int64_t *)launch->parameters[3] == work.blocks);
  return work;
}

cu_result cuGetErrorName(cu_result result, const char **text) {
  *text = result == CUDA_NO_DEVICE ? "CUDA_ERROR_NO_DEVICE" : "CUDA_ERROR_MOCK";
  return 0;
}
cu_result cuGetErrorString(cu_result result, const char **text) {
  *text = result == CUDA_OUT_OF_MEMORY ? "out of memory" : NULL;
  return !*text;
}
cu_result cuInit(unsigned flags) {
  REQUIRE(!flags);
  CALL(1);
  char *next = getenv("MOCK_DEVICES");
  for (device_count = 0; *next; device_count++)
    contexts[device_count].capability = (int)strtol(next, &next, 10);
  return device_count ? 0 : CUDA_NO_DEVICE;
}
cu_result cuDriverGetVersion(int *version) { return *version = 12040, 0; }
cu_result cuDeviceGetCount(int *count) { CALL(1); return *count = device_count, 0; }
cu_result cuDeviceGet(int *device, int number) {
  REQUIRE(number >= 0 && number < device_count);
  CALL(1);
  return *device = number, 0;
}
cu_result cuDeviceGetName(char *name, int room, int device) {
  CALL(1);
  return snprintf(name, room, "Mock GPU %d", device), 0;
}
cu_result cuDeviceGetAttribute(int *value, unsigned name, int device) {
  REQUIRE(name == 75 || name == 76);
  CALL(1);
  int capability = contexts[device].capability;
  return *value = name == 75 ? capability / 10 : capability % 10, 0;
}
cu_result cuDevicePrimaryCtxRetain(cu_context *context, int device) {
  CALL(1);
  return *context = &contexts[device], 0;
}
cu_result cuThreadExchangeStreamCaptureMode(unsigned *mode) {
  unsigned previous = capture_mode;
  capture_mode = *mode;
  return *mode = previous, 0;
}
cu_result cuCtxPushCurrent_v2(cu_context context) {
  REQUIRE(context && depth < 8);
  return stack[depth++] = context, 0;
}
cu_result cuCtxPopCurrent_v2(cu_context *context) {
  REQUIRE(depth > 0);
  return *context = stack[--depth], 0;
}

cu_result cuModuleLoadData(cu_module *module, const void *image) {
  IN_CONTEXT(1);
  if (getenv("MOCK_NO_BINARY") && !strncmp(image, "sm_", 3)) return CUDA_NO_BINARY;
  snprintf(loaded, sizeof loaded, "%s", (const char *)image);
  return MAKE(module)->text = image, 0;
}
cu_result cuModuleGetFunction(cu_function *function, cu_module module, const char *name) {
  IN_CONTEXT(1);
  REQUIRE(strstr(module->text, name));
  for (*function = functions; strcmp((*function)->name, name);) ++*function;
  return 0;
}
cu_result cuModuleUnload(cu_module module) { IN_CONTEXT(0); return DISPOSE(module); }

cu_result cuMemAlloc_v2(cu_address *address, size_t bytes) {
  IN_CONTEXT(1);
  void *data = NULL;
  cu_result result = allocate(&data, bytes, 0);
  return *address = (cu_address)data ^ REMOTE, result;
}
cu_result cuMemFree_v2(cu_address address) { IN_CONTEXT(0); return release(local(address, 1), 0); }
cu_result cuMemHostAlloc(void **data, size_t bytes, unsigned flags) {
  REQUIRE(!flags);
  IN_CONTEXT(1);
  return allocate(data, bytes, 1);
}
cu_result cuMemFreeHost(void *data) { IN_CONTEXT(0); return release(data, 1); }
cu_result cuMemcpyHtoDAsync_v2(cu_address to, const void *from, size_t bytes, cu_stream stream) {
  IN_CONTEXT(1);
  if (block_with(from, bytes, 1) < 0) called("unpinned uploads", 0);
  return append(&stream->work, (Work){COPY, .to = local(to, bytes), from, bytes});
}
cu_result cuMemcpyDtoHAsync_v2(void *to, cu_address from, size_t bytes, cu_stream stream) {
  IN_CONTEXT(1);
  REQUIRE(block_with(to, bytes, 1) >= 0);
  return append(&stream->work, (Work){COPY, .to = to, local(from, bytes), bytes});
}

cu_result cuStreamCreate(cu_stream *stream, unsigned flags) {
  REQUIRE(flags == 1); /* or it would wait for other libraries' work */
  IN_CONTEXT(1);
  return MAKE(stream), 0;
}
/* The clock gains a microsecond for each copy and kernel. */
cu_result cuStreamSynchronize(cu_stream stream) {
  for (Work *work = stream->work.items; stream->work.count; stream->work.count--, work++) {
    if (work->kind == KERNEL) compute(work);
    if (work->kind == COPY) memcpy(work->to, work->from, work->bytes);
    if (work->kind == EVENT) work->event->time = stream->clock + 1;
    else stream->clock++;
  }
  IN_CONTEXT(1);
  return 0;
}
cu_result cuStreamDestroy_v2(cu_stream stream) {
  IN_CONTEXT(0);
  REQUIRE(!stream->work.count);
  return DISPOSE(stream);
}
cu_result cuLaunchKernel(cu_function function, unsigned x, unsigned y, unsigned z, unsigned a,
                         unsigned b, unsigned c, unsigned shared, cu_stream stream,
                         void **parameters, void **extra) {
  IN_CONTEXT(1);
  cu_launch launch = {function, {x, y, z}, {a, b, c}, shared, parameters, extra};
  return append(&stream->work, launch_of(&launch));
}

cu_result cuEventCreate(cu_event *event, unsigned flags) {
  REQUIRE(!flags);
  IN_CONTEXT(1);
  return MAKE(event), 0;
}
cu_result cuEventRecord(cu_event event, cu_stream stream) {
  IN_CONTEXT(1);
  return append(&stream->work, (Work){EVENT, .event = event});
}
cu_result cuEventElapsedTime(float *milliseconds, cu_event start, cu_event end) {
  IN_CONTEXT(1);
  REQUIRE(start->time && end->time);
  return *milliseconds = (float)(end->time - start->time) / 1000, 0;
}
cu_result cuEventDestroy_v2(cu_event event) { IN_CONTEXT(0); return DISPOSE(event); }

cu_result cuGraphCreate(cu_graph *graph, unsigned flags) {
  REQUIRE(!flags);
  IN_CONTEXT(1);
  return MAKE(graph), 0;
}
/* Each node must wait for the one before, or a real device would run them at once. */
static cu_result add(cu_node *node, cu_graph graph, const cu_node *after, size_t count, Work work) {
  List *list = &graph->work;
  *node = NULL;
  REQUIRE(count == (list->count > 0) && !count == !after);
  REQUIRE(!count || *after == (cu_node)&list->items[list->count - 1]);
  *node = (cu_node)&list->items[list->count];
  return append(list, work);
}
cu_result cuGraphAddKernelNode(cu_node *node, cu_graph graph, const cu_node *after, size_t count,
                               const cu_launch *launch) {
  IN_CONTEXT(1);
  return add(node, graph, after, count, launch_of(launch));
}
static void *end_of(const struct cu_place *place, size_t bytes) {
  REQUIRE(!place->x && !place->y && !place->z && !place->level && !place->reserved);
  if (place->memory == CUDA_DEVICE_MEMORY) return local(place->device, bytes);
  REQUIRE(place->memory == CUDA_HOST_MEMORY && block_with(place->host, bytes, 1) >= 0);
  return place->host;
}
cu_result cuGraphAddMemcpyNode(cu_node *node, cu_graph graph, const cu_node *after, size_t count,
                               const cu_copy *copy, cu_context context) {
  IN_CONTEXT(1);
  size_t bytes = copy->bytes;
  REQUIRE(context == stack[depth - 1] && bytes && copy->height == 1 && copy->depth == 1);
  Work work = {COPY, .to = end_of(&copy->destination, bytes), end_of(&copy->source, bytes), bytes};
  return add(node, graph, after, count, work);
}
cu_result cuGraphAddEventRecordNode(cu_node *node, cu_graph graph, const cu_node *after,
                                    size_t count, cu_event event) {
  IN_CONTEXT(1);
  return add(node, graph, after, count, (Work){EVENT, .event = event});
}
cu_result cuGraphInstantiateWithFlags(cu_executable *executable, cu_graph graph,
                                      unsigned long long flags) {
  REQUIRE(!flags);
  IN_CONTEXT(1);
  return MAKE(executable)->work = graph->work, 0;
}
cu_result cuGraphLaunch(cu_executable executable, cu_stream stream) {
  IN_CONTEXT(1);
  for (int i = 0; i < executable->work.count; i++) append(&stream->work, executable->work.items[i]);
  return 0;
}
cu_result cuGraphExecDestroy(cu_executable graph) { IN_CONTEXT(0); return DISPOSE(graph); }
cu_result cuGraphDestroy(cu_graph graph) { IN_CONTEXT(0); return DISPOSE(graph); }
