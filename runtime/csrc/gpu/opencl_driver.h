/* The part of OpenCL 1.2 that opencl.c uses, so that no SDK is needed. */
#ifndef NNKILN_OPENCL_DRIVER_H
#define NNKILN_OPENCL_DRIVER_H

#include <stddef.h>
#include <stdint.h>

typedef struct _cl_platform_id *cl_platform_id;
typedef struct _cl_device_id *cl_device_id;
typedef struct _cl_context *cl_context;
typedef struct _cl_command_queue *cl_command_queue;
typedef struct _cl_program *cl_program;
typedef struct _cl_kernel *cl_kernel;
typedef struct _cl_mem *cl_mem;
typedef struct _cl_event *cl_event;

typedef struct {
  size_t origin, size;
} cl_buffer_region;

enum {
  CL_MEM_OBJECT_ALLOCATION_FAILURE = -4,
  CL_OUT_OF_HOST_MEMORY = -6,
  CL_INVALID_WORK_GROUP_SIZE = -54,
  CL_INVALID_BUFFER_SIZE = -61,
  CL_DEVICE_TYPE_CPU = 1 << 1,
  CL_DEVICE_TYPE_GPU = 1 << 2,
  CL_MEM_READ_WRITE = 1 << 0,
  CL_MEM_READ_ONLY = 1 << 2,
  CL_MEM_COPY_HOST_PTR = 1 << 5,
  CL_QUEUE_PROFILING_ENABLE = 1 << 1,
  CL_FP_FMA = 1 << 5,
  CL_FP_CORRECTLY_ROUNDED_DIVIDE_SQRT = 1 << 7,
  CL_DEVICE_TYPE = 0x1000,
  CL_DEVICE_ADDRESS_BITS = 0x100D,
  CL_DEVICE_MAX_MEM_ALLOC_SIZE = 0x1010,
  CL_DEVICE_MEM_BASE_ADDR_ALIGN = 0x1019,
  CL_DEVICE_SINGLE_FP_CONFIG = 0x101B,
  CL_DEVICE_NAME = 0x102B,
  CL_CONTEXT_PLATFORM = 0x1084,
  CL_PROGRAM_BUILD_LOG = 0x1183,
  CL_KERNEL_WORK_GROUP_SIZE = 0x11B0,
  CL_BUFFER_CREATE_TYPE_REGION = 0x1220,
  CL_PROFILING_COMMAND_START = 0x1282,
  CL_PROFILING_COMMAND_END = 0x1283
};
#define CL_DEVICE_TYPE_ALL 0xFFFFFFFFu

/* Each function's name, result and parameters. */
#define OPENCL_FUNCTIONS(F)                                                                        \
  F(clGetPlatformIDs, int32_t, uint32_t, cl_platform_id *, uint32_t *)                             \
  F(clGetDeviceIDs, int32_t, cl_platform_id, uint64_t, uint32_t, cl_device_id *, uint32_t *)       \
  F(clGetDeviceInfo, int32_t, cl_device_id, uint32_t, size_t, void *, size_t *)                    \
  F(clCreateContext, cl_context, const intptr_t *, uint32_t, const cl_device_id *, void *, void *, \
    int32_t *)                                                                                     \
  F(clReleaseContext, int32_t, cl_context)                                                         \
  F(clCreateProgramWithSource, cl_program, cl_context, uint32_t, const char **, const size_t *,    \
    int32_t *)                                                                                     \
  F(clBuildProgram, int32_t, cl_program, uint32_t, const cl_device_id *, const char *, void *,     \
    void *)                                                                                        \
  F(clGetProgramBuildInfo, int32_t, cl_program, cl_device_id, uint32_t, size_t, void *, size_t *)  \
  F(clReleaseProgram, int32_t, cl_program)                                                         \
  F(clCreateKernel, cl_kernel, cl_program, const char *, int32_t *)                                \
  F(clGetKernelWorkGroupInfo, int32_t, cl_kernel, cl_device_id, uint32_t, size_t, void *,          \
    size_t *)                                                                                      \
  F(clSetKernelArg, int32_t, cl_kernel, uint32_t, size_t, const void *)                            \
  F(clReleaseKernel, int32_t, cl_kernel)                                                           \
  F(clCreateBuffer, cl_mem, cl_context, uint64_t, size_t, void *, int32_t *)                       \
  F(clCreateSubBuffer, cl_mem, cl_mem, uint64_t, uint32_t, const void *, int32_t *)                \
  F(clReleaseMemObject, int32_t, cl_mem)                                                           \
  F(clCreateCommandQueue, cl_command_queue, cl_context, cl_device_id, uint64_t, int32_t *)         \
  F(clReleaseCommandQueue, int32_t, cl_command_queue)                                              \
  F(clEnqueueWriteBuffer, int32_t, cl_command_queue, cl_mem, uint32_t, size_t, size_t,             \
    const void *, uint32_t, const cl_event *, cl_event *)                                          \
  F(clEnqueueReadBuffer, int32_t, cl_command_queue, cl_mem, uint32_t, size_t, size_t, void *,      \
    uint32_t, const cl_event *, cl_event *)                                                        \
  F(clEnqueueNDRangeKernel, int32_t, cl_command_queue, cl_kernel, uint32_t, const size_t *,        \
    const size_t *, const size_t *, uint32_t, const cl_event *, cl_event *)                        \
  F(clFinish, int32_t, cl_command_queue)                                                           \
  F(clWaitForEvents, int32_t, uint32_t, const cl_event *)                                          \
  F(clGetEventProfilingInfo, int32_t, cl_event, uint32_t, size_t, void *, size_t *)                \
  F(clReleaseEvent, int32_t, cl_event)

#endif
