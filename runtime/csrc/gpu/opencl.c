/* device.h on OpenCL 1.2. Each tensor is a sub-buffer of the arena or of some weights. */
#include "device.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "opencl_driver.h"

enum { MAX_PLATFORMS = 16, MAX_DEVICES = 64 };

#if UINTPTR_MAX > UINT32_MAX
#define LIB "lib64"
#else
#define LIB "lib"
#endif

#define MEMBER(name, result, ...) result (*name)(__VA_ARGS__);
static struct { OPENCL_FUNCTIONS(MEMBER) } driver;

/* The devices of all platforms, in the driver's order. */
static cl_device_id devices[MAX_DEVICES];
static cl_platform_id platform_of[MAX_DEVICES];

typedef struct {
  cl_mem memory;
  cl_buffer_region region;
} View;

struct kiln_device {
  cl_device_id id;
  cl_context context;
  cl_program *programs; /* by unit */
  View *weights;        /* in pieces, since one buffer may hold only a quarter of the memory */
  int32_t piece_count;
  uint64_t max_buffer_bytes, max_threads;
};

struct kiln_queue {
  kiln_device *device;
  cl_command_queue commands;
  cl_mem arena;
  kiln_region host_arena;
  cl_kernel *kernels; /* by step: each keeps its arguments, so none can be shared */
  cl_event *events;   /* by step, during a run */
  View *views;        /* by argument */
};

static nnkiln_status check(nnkiln_context *context, int32_t result, nnkiln_status status,
                           const char *doing) {
  if (!result) return NNKILN_SUCCESS;
  if (result == CL_MEM_OBJECT_ALLOCATION_FAILURE || result == CL_OUT_OF_HOST_MEMORY ||
      result == CL_INVALID_BUFFER_SIZE)
    return kiln_fail(context, NNKILN_MEMORY_ERROR, "OpenCL could not %s: out of memory (error %d)",
                     doing, result);
  if (result == CL_INVALID_WORK_GROUP_SIZE)
    return kiln_fail(context, NNKILN_UNSUPPORTED,
                     "OpenCL could not %s: the device's work-groups are too small", doing);
  return kiln_fail(context, status, "OpenCL could not %s (error %d)", doing, result);
}

#define TRY(call, status, doing)                                   \
  do {                                                             \
    nnkiln_status failure = check(context, (call), status, doing); \
    if (failure) return failure;                                   \
  } while (0)

/* A property of up to 64 bits, or 0 if the device does not tell. All targets are little-endian. */
static uint64_t property(cl_device_id id, uint32_t name) {
  uint64_t value = 0;
  return driver.clGetDeviceInfo(id, name, sizeof value, &value, NULL) ? 0 : value;
}

static int32_t list_devices(void) {
  cl_platform_id platforms[MAX_PLATFORMS];
  uint32_t platform_count, count = 0;
  if (driver.clGetPlatformIDs(MAX_PLATFORMS, platforms, &platform_count)) return 0;
  for (uint32_t i = 0; i < platform_count && i < MAX_PLATFORMS && count < MAX_DEVICES; i++) {
    uint32_t found, room = MAX_DEVICES - count;
    if (driver.clGetDeviceIDs(platforms[i], CL_DEVICE_TYPE_ALL, room, devices + count, &found))
      continue;
    for (; found && count < MAX_DEVICES; found--) platform_of[count++] = platforms[i];
  }
  return (int32_t)count;
}

/* An accelerator may be an FPGA's emulator. */
static int preference(cl_device_id id) {
  uint64_t type = property(id, CL_DEVICE_TYPE);
  return type & CL_DEVICE_TYPE_GPU ? 2 : !(type & CL_DEVICE_TYPE_CPU);
}

nnkiln_status kiln_find_devices(nnkiln_context *context, int32_t *count, int32_t *best) {
#define NAME(name, ...) #name,
  static const char *const names[] = {OPENCL_FUNCTIONS(NAME)};
  /* OpenHarmony has no ICD loader. runtime/drivers.py has the same list. */
#define VENDOR(name) name, "/vendor/" LIB "/chipsetsdk/" name
  static const char *const usual[] = {"libOpenCL.so.1",          "libOpenCL.so",
                                      VENDOR("libGLES_mali.so"), VENDOR("libhvgr_v200.so"),
                                      VENDOR("libEGL_impl.so"),  NULL};
  const char *const named[] = {getenv("NNKILN_OPENCL_DRIVER"), NULL};
  const char *const *files = named[0] && *named[0] ? named : usual;
  static bool is_open;
  nnkiln_status status = is_open ? NNKILN_SUCCESS
                                 : kiln_open_driver(context, "OpenCL", files, names,
                                                    sizeof names / sizeof *names, &driver);
  if (status) return status;
  is_open = true;
  if (!(*count = list_devices()))
    return kiln_fail(context, NNKILN_UNAVAILABLE_DEVICE,
                     "OpenCL has no device; install the driver of this machine's GPU, or compile "
                     "the model for a CPU");
  *best = 0;
  for (int32_t i = 1; i < *count; i++)
    if (preference(devices[i]) > preference(devices[*best])) *best = i;
  return NNKILN_SUCCESS;
}

static void append_build_log(nnkiln_context *context, cl_program program, cl_device_id id) {
  size_t bytes;
  if (driver.clGetProgramBuildInfo(program, id, CL_PROGRAM_BUILD_LOG, 0, NULL, &bytes)) return;
  char *log = calloc(bytes + 1, 1);
  if (log && !driver.clGetProgramBuildInfo(program, id, CL_PROGRAM_BUILD_LOG, bytes, log, NULL))
    kiln_append(context, ":\n%s", log);
  free(log);
}

static nnkiln_status build_kernels(nnkiln_context *context, kiln_device *device) {
  const kiln_offload *offload = kiln_tables.offload;
  uint64_t arithmetic = property(device->id, CL_DEVICE_SINGLE_FP_CONFIG);
  bool rounds = arithmetic & CL_FP_CORRECTLY_ROUNDED_DIVIDE_SQRT;
  char options[80];
  snprintf(options, sizeof options, "-w%s%s", rounds ? " -cl-fp32-correctly-rounded-divide-sqrt" : "",
           arithmetic & CL_FP_FMA ? "" : " -DKILN_NO_FMA");
  for (int32_t i = 0; i < offload->image_count; i++) {
    const char *text = kiln_tables.weights + offload->images[i].offset;
    int32_t result;
    cl_program program = driver.clCreateProgramWithSource(device->context, 1, &text, NULL, &result);
    TRY(result, NNKILN_FAILED, "read the library's kernels");
    device->programs[offload->images[i].unit] = program;
    result = driver.clBuildProgram(program, 1, &device->id, options, NULL, NULL);
    nnkiln_status status = check(context, result, NNKILN_UNSUPPORTED, "build the kernels");
    if (!status) continue;
    append_build_log(context, program, device->id);
    return status;
  }
  return NNKILN_SUCCESS;
}

static void release(cl_mem *memory) {
  if (*memory) driver.clReleaseMemObject(*memory);
  *memory = NULL;
}

static nnkiln_status allocate(nnkiln_context *context, const kiln_device *device, cl_mem *memory,
                              size_t bytes, const void *content, cl_command_queue toucher,
                              const char *purpose) {
  int32_t result = CL_INVALID_BUFFER_SIZE;
  uint64_t flags = content ? CL_MEM_READ_ONLY | CL_MEM_COPY_HOST_PTR : CL_MEM_READ_WRITE;
  /* Some drivers accept any size, and fail only at the first use. */
  *memory = bytes > device->max_buffer_bytes
                ? NULL
                : driver.clCreateBuffer(device->context, flags, bytes, (void *)content, &result);
  /* Some back a buffer only at its first use, which must be now, while a smaller can be tried. */
  if (!result && toucher)
    result = driver.clEnqueueWriteBuffer(toucher, *memory, 1, 0, 1, "", 0, NULL, NULL);
  nnkiln_status status = check(context, result, NNKILN_MEMORY_ERROR, "allocate device memory");
  if (status) release(memory);
  if (status)
    kiln_append(context, "; its largest buffer is %" PRIu64 " bytes, and %s %zu",
                device->max_buffer_bytes, purpose, bytes);
  return status;
}

/* None can be empty. */
static cl_buffer_region region_of(const nnkiln_context *context, const kiln_argument *argument) {
  return (cl_buffer_region){(size_t)context->values[argument->position],
                            (size_t)kiln_max(1, context->values[argument->bytes])};
}

static size_t end_of(cl_buffer_region region) { return region.origin + region.size; }

static const View *piece_with(const kiln_device *device, cl_buffer_region wanted) {
  for (const View *piece = device->weights; piece < device->weights + device->piece_count; piece++)
    if (piece->region.origin <= wanted.origin && end_of(wanted) <= end_of(piece->region))
      return piece;
  return NULL;
}

/* Weights lie in the order of their first use, so each extends the last piece or starts one. */
static nnkiln_status upload_weights(nnkiln_context *context, kiln_device *device) {
  const kiln_program *program = &kiln_tables;
  if (!KILN_ALLOCATE(device->weights, program->argument_count)) return kiln_fail_for_memory(context);
  cl_buffer_region *last = NULL;
  for (int32_t i = 0; i < program->argument_count; i++) {
    if (program->arguments[i].storage != KILN_DEVICE_WEIGHT) continue;
    cl_buffer_region region = region_of(context, &program->arguments[i]);
    if (piece_with(device, region)) continue;
    if (last && last->origin <= region.origin &&
        end_of(region) - last->origin <= device->max_buffer_bytes)
      last->size = end_of(region) - last->origin;
    else *(last = &device->weights[device->piece_count++].region) = region;
  }
  const char *weights = program->weights + program->offload->weight_offset;
  nnkiln_status status = NNKILN_SUCCESS;
  for (int32_t i = 0; i < device->piece_count && !status; i++) {
    View *piece = &device->weights[i];
    status = allocate(context, device, &piece->memory, piece->region.size,
                      weights + piece->region.origin, NULL, "the weights need");
  }
  return status;
}

nnkiln_status kiln_open_device(nnkiln_context *context, int32_t number, char *name,
                               kiln_device **opened) {
  const kiln_offload *offload = kiln_tables.offload;
  cl_device_id id = devices[number];
  TRY(driver.clGetDeviceInfo(id, CL_DEVICE_NAME, KILN_DEVICE_NAME_BYTES - 1, name, NULL),
      NNKILN_UNAVAILABLE_DEVICE, "describe the device");
  uint64_t alignment = property(id, CL_DEVICE_MEM_BASE_ADDR_ALIGN) / 8;
  if (alignment > (uint64_t)offload->alignment)
    return kiln_fail(context, NNKILN_UNSUPPORTED,
                     "the %s aligns buffers to %" PRIu64 " bytes, but the library only to %d", name,
                     alignment, offload->alignment);
  kiln_device *device = *opened = calloc(1, sizeof *device);
  if (!device || !KILN_ALLOCATE(device->programs, offload->unit_count))
    return kiln_fail_for_memory(context);
  device->id = id;
  device->max_buffer_bytes = property(id, CL_DEVICE_MAX_MEM_ALLOC_SIZE);
  device->max_threads = property(id, CL_DEVICE_ADDRESS_BITS) < 64 ? UINT32_MAX : INT64_MAX;
  int32_t result;
  intptr_t properties[] = {CL_CONTEXT_PLATFORM, (intptr_t)platform_of[number], 0};
  device->context = driver.clCreateContext(properties, 1, &id, NULL, NULL, &result);
  TRY(result, NNKILN_UNAVAILABLE_DEVICE, "open the device");
  nnkiln_status status = build_kernels(context, device);
  return status ? status : upload_weights(context, device);
}

void kiln_close_device(kiln_device *device) {
  for (int32_t i = 0; i < device->piece_count; i++) release(&device->weights[i].memory);
  for (int32_t unit = 0; device->programs && unit < kiln_tables.offload->unit_count; unit++)
    if (device->programs[unit]) driver.clReleaseProgram(device->programs[unit]);
  if (device->context) driver.clReleaseContext(device->context);
  free(device->weights);
  free(device->programs);
  free(device);
}

nnkiln_status kiln_open_queue(nnkiln_context *context, kiln_device *device, kiln_queue **opened) {
  const kiln_program *program = &kiln_tables;
  kiln_queue *queue = *opened = calloc(1, sizeof *queue);
  if (!queue || !KILN_ALLOCATE(queue->kernels, program->step_count) ||
      !KILN_ALLOCATE(queue->events, program->step_count) ||
      !KILN_ALLOCATE(queue->views, program->argument_count))
    return kiln_fail_for_memory(context);
  queue->device = device;
  int32_t result;
  queue->commands =
      driver.clCreateCommandQueue(device->context, device->id, CL_QUEUE_PROFILING_ENABLE, &result);
  TRY(result, NNKILN_FAILED, "create a queue");
  for (int32_t i = 0; i < program->step_count; i++) {
    if (program->steps[i].action != KILN_LAUNCH) continue;
    const kiln_device_kernel *kernel = &program->offload->kernels[program->steps[i].kernel];
    cl_program unit = device->programs[kernel->unit];
    queue->kernels[i] = driver.clCreateKernel(unit, kernel->name, &result);
    TRY(result, NNKILN_FAILED, "find a kernel");
    size_t most; /* less than the device's, if the kernel needs many registers */
    TRY(driver.clGetKernelWorkGroupInfo(queue->kernels[i], device->id, CL_KERNEL_WORK_GROUP_SIZE,
                                        sizeof most, &most, NULL),
        NNKILN_FAILED, "describe a kernel");
    if (most < (size_t)kernel->threads)
      return kiln_fail(context, NNKILN_UNSUPPORTED,
                       "the device runs the kernel %s in work-groups of at most %zu, but it needs "
                       "%d; compile the model with a smaller --work-group",
                       kernel->name, most, kernel->threads);
  }
  return NNKILN_SUCCESS;
}

static void release_arena(kiln_queue *queue) {
  for (int32_t i = 0; queue->views && i < kiln_tables.argument_count; i++)
    release(&queue->views[i].memory);
  release(&queue->arena);
}

void kiln_close_queue(kiln_queue *queue) {
  for (int32_t i = 0; queue->kernels && i < kiln_tables.step_count; i++)
    if (queue->kernels[i]) driver.clReleaseKernel(queue->kernels[i]);
  release_arena(queue);
  if (queue->commands) driver.clReleaseCommandQueue(queue->commands);
  kiln_release(&queue->host_arena);
  free(queue->kernels);
  free(queue->events);
  free(queue->views);
  free(queue);
}

nnkiln_status kiln_replace_host_arena(nnkiln_context *context, kiln_queue *queue, size_t bytes,
                                      char **data) {
  kiln_release(&queue->host_arena);
  bool fits = kiln_reserve(&queue->host_arena, bytes, bytes);
  *data = queue->host_arena.data;
  return fits ? NNKILN_SUCCESS
              : kiln_fail(context, NNKILN_MEMORY_ERROR, "cannot allocate %zu bytes", bytes);
}

nnkiln_status kiln_replace_device_arena(nnkiln_context *context, kiln_queue *queue, size_t bytes) {
  release_arena(queue);
  return allocate(context, queue->device, &queue->arena, bytes, NULL, queue->commands,
                  "a run needs");
}

/* Makes the sub-buffer of an argument anew if the shapes have moved it. */
static int32_t update_view(const nnkiln_context *context, kiln_queue *queue, int32_t index) {
  const kiln_argument *argument = &kiln_tables.arguments[index];
  cl_buffer_region region = region_of(context, argument);
  View *view = &queue->views[index];
  if (view->memory && !memcmp(&view->region, &region, sizeof region)) return 0;
  release(&view->memory);
  view->region = region;
  View whole = {queue->arena, {0, 0}};
  if (argument->storage == KILN_DEVICE_WEIGHT) whole = *piece_with(queue->device, region);
  region.origin -= whole.region.origin;
  int32_t result;
  view->memory =
      driver.clCreateSubBuffer(whole.memory, 0, CL_BUFFER_CREATE_TYPE_REGION, &region, &result);
  return result;
}

static nnkiln_status put_kernel(nnkiln_context *context, kiln_queue *queue, int32_t index,
                                cl_event *event) {
  const kiln_step *step = &kiln_tables.steps[index];
  const kiln_device_kernel *kernel = &kiln_tables.offload->kernels[step->kernel];
  cl_kernel handle = queue->kernels[index];
  size_t blocks = (size_t)context->values[step->tasks], threads = (size_t)kernel->threads;
  if (blocks > queue->device->max_threads / threads)
    return kiln_fail(context, NNKILN_INVALID_PARAMETER,
                     "the inputs are too large: the device cannot launch %zu work-groups", blocks);
  uint32_t position = 0;
  for (int32_t i = step->first_argument; i < step->first_argument + kernel->buffer_count; i++) {
    TRY(update_view(context, queue, i), NNKILN_FAILED, "place a tensor");
    TRY(driver.clSetKernelArg(handle, position++, sizeof(cl_mem), &queue->views[i].memory),
        NNKILN_FAILED, "pass a tensor");
  }
  for (int32_t i = 0; i < kernel->symbol_count; i++) {
    const int64_t *extent = &context->values[kernel->symbols[i]];
    TRY(driver.clSetKernelArg(handle, position++, sizeof *extent, extent), NNKILN_FAILED,
        "pass an extent");
  }
  size_t total = blocks * threads;
  TRY(driver.clEnqueueNDRangeKernel(queue->commands, handle, 1, NULL, &total, &threads, 0, NULL,
                                    event),
      NNKILN_FAILED, "launch a kernel");
  return NNKILN_SUCCESS;
}

static int32_t put_copy(nnkiln_context *context, kiln_queue *queue, const kiln_step *step,
                        cl_event *event) {
  bool uploads = step->action == KILN_UPLOAD;
  void *host = context->arguments[step->first_argument + !uploads];
  size_t offset = (size_t)context->values[kiln_arguments_of(step)[uploads].position];
  size_t bytes = (size_t)context->values[step->tasks];
  cl_command_queue commands = queue->commands;
  cl_mem arena = queue->arena;
  if (uploads)
    return driver.clEnqueueWriteBuffer(commands, arena, 0, offset, bytes, host, 0, NULL, event);
  return driver.clEnqueueReadBuffer(commands, arena, 0, offset, bytes, host, 0, NULL, event);
}

static nnkiln_status put_steps(nnkiln_context *context, kiln_queue *queue, int32_t first,
                               int32_t end, bool is_timed) {
  for (int32_t i = first; i < end; i++) {
    const kiln_step *step = &kiln_tables.steps[i];
    if (context->values[step->tasks] <= 0) continue;
    /* Only an event tells that a result was not delivered: `clFinish` succeeds regardless. */
    cl_event *event = is_timed || step->action == KILN_DOWNLOAD ? &queue->events[i] : NULL;
    if (step->action != KILN_LAUNCH) {
      TRY(put_copy(context, queue, step, event), NNKILN_FAILED, "copy between host and device");
      continue;
    }
    nnkiln_status status = put_kernel(context, queue, i, event);
    if (status) return kiln_blame_kernel(context, status, i);
  }
  return NNKILN_SUCCESS;
}

static nnkiln_status read_times(nnkiln_context *context, const kiln_queue *queue, int32_t first,
                                int32_t end, int64_t *times) {
  static const uint32_t moments[] = {CL_PROFILING_COMMAND_START, CL_PROFILING_COMMAND_END};
  int64_t origin = -1, now = 0;
  for (int32_t i = first; i < end; i++)
    for (int moment = 0; moment < 2; moment++) {
      int64_t stamp;
      if (queue->events[i]) {
        TRY(driver.clGetEventProfilingInfo(queue->events[i], moments[moment], sizeof stamp, &stamp,
                                           NULL),
            NNKILN_FAILED, "read a step's time");
        if (origin < 0) origin = stamp;
        now = kiln_max(now, stamp - origin);
      }
      *times++ = now;
    }
  return NNKILN_SUCCESS;
}

nnkiln_status kiln_run_queue(nnkiln_context *context, kiln_queue *queue, int32_t first, int32_t end,
                             int64_t *times) {
  nnkiln_status status = put_steps(context, queue, first, end, times != NULL);
  int32_t result = driver.clFinish(queue->commands);
  for (int32_t i = first; i < end && !result; i++)
    if (queue->events[i]) result = driver.clWaitForEvents(1, &queue->events[i]);
  if (!status) status = check(context, result, NNKILN_FAILED, "finish the run");
  if (!status && times) status = read_times(context, queue, first, end, times);
  for (int32_t i = first; i < end; i++) {
    if (queue->events[i]) driver.clReleaseEvent(queue->events[i]);
    queue->events[i] = NULL;
  }
  return status;
}
