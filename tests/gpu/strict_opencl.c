/* Wraps the installed OpenCL driver, and takes liberties that the specification gives real ones.
 * Each is a variable of the environment, named below. What is not wrapped is the real driver's.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

#include "gpu/opencl_driver.h"

#define DECLARE(name, result, ...) result name(__VA_ARGS__);
OPENCL_FUNCTIONS(DECLARE)
#define REAL(name) ((__typeof__(name) *)dlsym(dlopen("libOpenCL.so.1", RTLD_NOW), #name))

static size_t liberty(const char *name) { return getenv(name) ? strtoul(getenv(name), 0, 10) : 0; }

int32_t clGetDeviceInfo(cl_device_id id, uint32_t name, size_t room, void *value, size_t *bytes) {
  int32_t result = REAL(clGetDeviceInfo)(id, name, room, value, bytes);
  uint64_t *number = value;
  char text[256];
  if (name == CL_DEVICE_MAX_MEM_ALLOC_SIZE && liberty("LARGEST_BUFFER"))
    *number = liberty("LARGEST_BUFFER");
  if (name == CL_DEVICE_SINGLE_FP_CONFIG && liberty("NO_FMA")) *number &= ~(uint64_t)CL_FP_FMA;
  if (name == CL_DEVICE_TYPE && liberty("ACCELERATOR_FIRST")) {
    clGetDeviceInfo(id, CL_DEVICE_NAME, sizeof text, text, NULL);
    *number = strstr(text, "pthread") ? CL_DEVICE_TYPE_GPU : 1 << 3;
  }
  return result;
}

int32_t clGetKernelWorkGroupInfo(cl_kernel kernel, cl_device_id id, uint32_t name, size_t room,
                                 void *value, size_t *bytes) {
  int32_t result = REAL(clGetKernelWorkGroupInfo)(kernel, id, name, room, value, bytes);
  if (liberty("LARGEST_GROUP")) *(size_t *)value = liberty("LARGEST_GROUP");
  return result;
}

int32_t clEnqueueWriteBuffer(cl_command_queue queue, cl_mem memory, uint32_t blocks, size_t offset,
                             size_t count, const void *data, uint32_t waits, const cl_event *list,
                             cl_event *event) {
  int32_t (*describe)(cl_mem, uint32_t, size_t, void *, size_t *) =
      dlsym(dlopen("libOpenCL.so.1", RTLD_NOW), "clGetMemObjectInfo");
  size_t size;
  describe(memory, 0x1102 /* CL_MEM_SIZE */, sizeof size, &size, NULL);
  if (liberty("BACKED_BYTES") && size > liberty("BACKED_BYTES"))
    return CL_MEM_OBJECT_ALLOCATION_FAILURE;
  return REAL(clEnqueueWriteBuffer)(queue, memory, blocks, offset, count, data, waits, list, event);
}

int32_t clBuildProgram(cl_program program, uint32_t count, const cl_device_id *ids,
                       const char *options, void *callback, void *data) {
  if (liberty("NO_FMA") && !strstr(options, "-DKILN_NO_FMA")) abort();
  return REAL(clBuildProgram)(program, count, ids, options, callback, data);
}

/* With INEXACT_DIVISION, each float's `a / b` becomes `a * 0.9999998f / b`, about 2 ulp less. */
cl_program clCreateProgramWithSource(cl_context context, uint32_t count, const char **texts,
                                     const size_t *lengths, int32_t *result) {
  char *changed = calloc(strlen(*texts), 4), *out = changed;
  const char *line = *texts;
  for (const char *in = *texts; *in; *out++ = *in++) {
    if (*in == '\n') line = in + 1 + strspn(in + 1, " ");
    if (liberty("INEXACT_DIVISION") && !strncmp(in, " / ", 3) && !strncmp(line, "float ", 6))
      out = stpcpy(out, " * 0.9999998f");
  }
  cl_program program =
      REAL(clCreateProgramWithSource)(context, count, (const char **)&changed, lengths, result);
  free(changed);
  return program;
}
