/* The part of running on an accelerator that is the same for every driver. */
#include "device.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* A device, for as long as some context is on it. */
typedef struct SharedDevice {
  struct SharedDevice *next;
  kiln_device *device;
  int32_t number, contexts;
  char name[KILN_DEVICE_NAME_BYTES];
} SharedDevice;

struct kiln_attachment {
  SharedDevice *shared;
  kiln_queue *queue;
  size_t device_bytes;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static SharedDevice *shared_devices;
static _Atomic pid_t process; /* the one that opened the driver */

nnkiln_status kiln_open_driver(nnkiln_context *context, const char *api, const char *const *files,
                               const char *const *names, size_t count, void *table) {
  void *driver = dlopen(*files, RTLD_NOW | RTLD_LOCAL);
  if (!driver) /* the first name is the one that most people lack */
    kiln_fail(context, NNKILN_UNAVAILABLE_DEVICE,
              "there is no %s driver (%s); install one, or compile the model for a CPU", api,
              dlerror());
  while (!driver && *++files) driver = dlopen(*files, RTLD_NOW | RTLD_LOCAL);
  if (!driver) return NNKILN_UNAVAILABLE_DEVICE;
  context->error[0] = 0;
  atomic_store(&process, getpid());
  for (size_t i = 0; i < count; i++) {
    void *function = dlsym(driver, names[i]);
    if (!function)
      return kiln_fail(context, NNKILN_UNSUPPORTED,
                       "the %s driver is too old: it lacks %s; install a newer one", api, names[i]);
    memcpy((char *)table + i * sizeof function, &function, sizeof function);
  }
  return NNKILN_SUCCESS;
}

nnkiln_status kiln_blame_kernel(nnkiln_context *context, nnkiln_status status, int32_t step) {
  const char *name = kiln_tables.offload->kernels[kiln_tables.steps[step].kernel].name;
  kiln_append(context, ", in step %d (%s)", step, name);
  return status;
}

static bool is_forked(void) {
  pid_t opener = atomic_load(&process);
  return opener && opener != getpid();
}

static nnkiln_status admit(nnkiln_context *context) {
  if (!is_forked()) return NNKILN_SUCCESS;
  return kiln_fail(context, NNKILN_OPERATION_FORBIDDEN,
                   "this process was forked after the device's driver was opened, which no driver "
                   "survives; load the library after the fork, or start a new program");
}

static nnkiln_status choose_device(nnkiln_context *context, int32_t *number) {
  int32_t count, best;
  nnkiln_status status = kiln_find_devices(context, &count, &best);
  if (status) return status;
  const char *named = getenv("NNKILN_DEVICE");
  long long wanted = *number;
  if (wanted == NNKILN_DEFAULT_DEVICE && named && *named) {
    char *rest;
    wanted = strtoll(named, &rest, 10);
    if (*rest)
      return kiln_fail(context, NNKILN_INVALID_PARAMETER,
                       "NNKILN_DEVICE is \"%s\"; it must be a device's number, from 0 to %d", named,
                       count - 1);
  } else if (wanted == NNKILN_DEFAULT_DEVICE) {
    wanted = best;
  }
  if (wanted < 0 || wanted >= count)
    return kiln_fail(context, NNKILN_UNAVAILABLE_DEVICE,
                     "there is no device %lld: the driver has %d, numbered from 0", wanted, count);
  *number = (int32_t)wanted;
  return NNKILN_SUCCESS;
}

static nnkiln_status acquire_device(nnkiln_context *context, int32_t number) {
  SharedDevice *shared = shared_devices;
  while (shared && shared->number != number) shared = shared->next;
  if (!shared) {
    if (!(shared = calloc(1, sizeof *shared))) return kiln_fail_for_memory(context);
    nnkiln_status status = kiln_open_device(context, number, shared->name, &shared->device);
    if (status) {
      if (shared->device) kiln_close_device(shared->device);
      free(shared);
      return status;
    }
    shared->number = number;
    shared->next = shared_devices;
    shared_devices = shared;
  }
  shared->contexts++;
  context->attachment->shared = shared;
  return NNKILN_SUCCESS;
}

static void release_device(SharedDevice *shared) {
  if (--shared->contexts) return;
  SharedDevice **link = &shared_devices;
  while (*link != shared) link = &(*link)->next;
  *link = shared->next;
  kiln_close_device(shared->device);
  free(shared);
}

static nnkiln_status attach(nnkiln_context *context, int32_t number) {
  nnkiln_status status = admit(context); /* before the lock, which a lost thread may hold */
  if (status) return status;
  kiln_attachment *attachment = context->attachment = calloc(1, sizeof *attachment);
  if (!attachment) return kiln_fail_for_memory(context);
  pthread_mutex_lock(&lock);
  status = choose_device(context, &number);
  if (!status) status = acquire_device(context, number);
  pthread_mutex_unlock(&lock);
  if (status) return status;
  context->device_name = attachment->shared->name;
  return kiln_open_queue(context, attachment->shared->device, &attachment->queue);
}

static void detach(nnkiln_context *context) {
  kiln_attachment *attachment = context->attachment;
  context->arena = (kiln_region){0}; /* it is the queue's */
  if (attachment && attachment->shared && !is_forked()) {
    if (attachment->queue) kiln_close_queue(attachment->queue);
    pthread_mutex_lock(&lock);
    release_device(attachment->shared);
    pthread_mutex_unlock(&lock);
  }
  free(attachment);
}

/* A driver takes milliseconds to allocate, so an arena that has had to grow gets spare room. */
static size_t with_room(size_t needed, size_t present) {
  size_t roomy = present + present / 2;
  return roomy > needed ? roomy : needed;
}

static nnkiln_status reserve_host(nnkiln_context *context, size_t needed) {
  kiln_region *arena = &context->arena;
  if (needed <= arena->bytes) return NNKILN_SUCCESS;
  kiln_queue *queue = context->attachment->queue;
  size_t bytes = with_room(needed, arena->bytes);
  nnkiln_status status = kiln_replace_host_arena(context, queue, bytes, &arena->data);
  if (status && bytes > needed)
    status = kiln_replace_host_arena(context, queue, bytes = needed, &arena->data);
  arena->bytes = status ? 0 : bytes;
  return status;
}

static nnkiln_status reserve_device(nnkiln_context *context, size_t needed) {
  kiln_attachment *attachment = context->attachment;
  if (needed <= attachment->device_bytes) return NNKILN_SUCCESS;
  size_t bytes = with_room(needed, attachment->device_bytes);
  nnkiln_status status = kiln_replace_device_arena(context, attachment->queue, bytes);
  if (status && bytes > needed)
    status = kiln_replace_device_arena(context, attachment->queue, bytes = needed);
  attachment->device_bytes = status ? 0 : bytes;
  return status;
}

static nnkiln_status reserve(nnkiln_context *context, size_t host_bytes) {
  /* An empty tensor at the very end still needs an address inside the arena. */
  size_t device_bytes = kiln_size(context->values[context->block->device_arena_bytes]) +
                        (size_t)kiln_tables.offload->alignment;
  nnkiln_status status = reserve_device(context, device_bytes);
  return status ? status : reserve_host(context, host_bytes);
}

static nnkiln_status run(nnkiln_context *context, int32_t first, int32_t end, int64_t *times) {
  return kiln_run_queue(context, context->attachment->queue, first, end, times);
}

const kiln_launcher kiln_device_launcher = {attach, detach, admit, reserve, run};

/* The kernel that copies between the caller's memory and the arena that the device can reach. */
int32_t kiln_copy(void *const *buffers, const int64_t *extents, void *scratch, int64_t begin,
                  int64_t end) {
  (void)extents, (void)scratch;
  memcpy((char *)buffers[1] + begin, (const char *)buffers[0] + begin, (size_t)(end - begin));
  return 0;
}
