/* The part of NVIDIA's driver API that cuda.c uses, so that no SDK is needed. All of it is in
 * CUDA 11.4 and later. The functions go by the names that the driver exports.
 */
#ifndef NNKILN_CUDA_DRIVER_H
#define NNKILN_CUDA_DRIVER_H

#include <stddef.h>

typedef unsigned int cu_result;
typedef unsigned long long cu_address;
typedef struct CUctx_st *cu_context;
typedef struct CUmod_st *cu_module;
typedef struct CUfunc_st *cu_function;
typedef struct CUstream_st *cu_stream;
typedef struct CUevent_st *cu_event;
typedef struct CUgraph_st *cu_graph;
typedef struct CUgraphNode_st *cu_node;
typedef struct CUgraphExec_st *cu_executable;

enum {
  CUDA_OUT_OF_MEMORY = 2,
  CUDA_NOT_INITIALIZED = 3,
  CUDA_NO_DEVICE = 100,
  CUDA_NO_BINARY = 209,
  CUDA_CAPABILITY_MAJOR = 75,
  CUDA_CAPABILITY_MINOR = 76,
  CUDA_NON_BLOCKING = 1,
  CUDA_CAPTURE_RELAXED = 2,
  CUDA_HOST_MEMORY = 1,
  CUDA_DEVICE_MEMORY = 2
};

/* CUDA_KERNEL_NODE_PARAMS_v1 */
typedef struct {
  cu_function function;
  unsigned int grid[3], block[3], shared_bytes;
  void **parameters, **extra;
} cu_launch;

/* CUDA_MEMCPY3D_v2 */
typedef struct {
  struct cu_place {
    size_t x, y, z, level;
    unsigned int memory;
    void *host;
    cu_address device;
    void *array, *reserved;
    size_t pitch, height;
  } source, destination;
  size_t bytes, height, depth;
} cu_copy;

#define CUDA_FUNCTIONS(F)                                                                          \
  F(cuGetErrorName, cu_result, const char **)                                                      \
  F(cuGetErrorString, cu_result, const char **)                                                    \
  F(cuInit, unsigned int)                                                                          \
  F(cuDriverGetVersion, int *)                                                                     \
  F(cuDeviceGetCount, int *)                                                                       \
  F(cuDeviceGet, int *, int)                                                                       \
  F(cuDeviceGetName, char *, int, int)                                                             \
  F(cuDeviceGetAttribute, int *, unsigned int, int)                                                \
  F(cuDevicePrimaryCtxRetain, cu_context *, int)                                                   \
  F(cuCtxPushCurrent_v2, cu_context)                                                               \
  F(cuCtxPopCurrent_v2, cu_context *)                                                              \
  F(cuThreadExchangeStreamCaptureMode, unsigned int *)                                             \
  F(cuModuleLoadData, cu_module *, const void *)                                                   \
  F(cuModuleGetFunction, cu_function *, cu_module, const char *)                                   \
  F(cuModuleUnload, cu_module)                                                                     \
  F(cuMemAlloc_v2, cu_address *, size_t)                                                           \
  F(cuMemFree_v2, cu_address)                                                                      \
  F(cuMemHostAlloc, void **, size_t, unsigned int)                                                 \
  F(cuMemFreeHost, void *)                                                                         \
  F(cuMemcpyHtoDAsync_v2, cu_address, const void *, size_t, cu_stream)                             \
  F(cuMemcpyDtoHAsync_v2, void *, cu_address, size_t, cu_stream)                                   \
  F(cuStreamCreate, cu_stream *, unsigned int)                                                     \
  F(cuStreamSynchronize, cu_stream)                                                                \
  F(cuStreamDestroy_v2, cu_stream)                                                                 \
  F(cuLaunchKernel, cu_function, unsigned int, unsigned int, unsigned int, unsigned int,           \
    unsigned int, unsigned int, unsigned int, cu_stream, void **, void **)                         \
  F(cuEventCreate, cu_event *, unsigned int)                                                       \
  F(cuEventRecord, cu_event, cu_stream)                                                            \
  F(cuEventElapsedTime, float *, cu_event, cu_event)                                               \
  F(cuEventDestroy_v2, cu_event)                                                                   \
  F(cuGraphCreate, cu_graph *, unsigned int)                                                       \
  F(cuGraphAddKernelNode, cu_node *, cu_graph, const cu_node *, size_t, const cu_launch *)         \
  F(cuGraphAddMemcpyNode, cu_node *, cu_graph, const cu_node *, size_t, const cu_copy *,           \
    cu_context)                                                                                    \
  F(cuGraphAddEventRecordNode, cu_node *, cu_graph, const cu_node *, size_t, cu_event)             \
  F(cuGraphInstantiateWithFlags, cu_executable *, cu_graph, unsigned long long)                    \
  F(cuGraphLaunch, cu_executable, cu_stream)                                                       \
  F(cuGraphExecDestroy, cu_executable)                                                             \
  F(cuGraphDestroy, cu_graph)

#endif
