/* NNRt's devices, compilations, tensors and executors, which are in libneural_network_core.so.
 *
 * A call that fails says why on standard error. One that makes an object then returns null.
 * A null argument is OH_NN_INVALID_PARAMETER. A pointer through which a list or a string is
 * returned must hold null, and what it gets belongs to the object that was asked.
 * Each Destroy sets the caller's pointer to null.
 */
#ifndef NEURAL_NETWORK_CORE_H
#define NEURAL_NETWORK_CORE_H

#include "neural_network_runtime_type.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Devices. Wherever an id is asked for, 0 means the first. */

OH_NN_ReturnCode OH_NNDevice_GetAllDevicesID(const size_t **allDevicesID, uint32_t *deviceCount);
OH_NN_ReturnCode OH_NNDevice_GetName(size_t deviceID, const char **name);
OH_NN_ReturnCode OH_NNDevice_GetType(size_t deviceID, OH_NN_DeviceType *deviceType);

/* Compilations. The setters only record: Build checks their values. */

/* The model must be finished before Build, and may be destroyed at any time. */
OH_NNCompilation *OH_NNCompilation_Construct(const OH_NNModel *model);
/* An offline model is a library from `nnkiln compile`. A buffer must last until Build. */
OH_NNCompilation *OH_NNCompilation_ConstructWithOfflineModelFile(const char *modelPath);
OH_NNCompilation *OH_NNCompilation_ConstructWithOfflineModelBuffer(const void *modelBuffer,
                                                                   size_t modelSize);
/* To be followed by SetCache or ImportCacheFromBuffer. */
OH_NNCompilation *OH_NNCompilation_ConstructForCache(void);

/* Writes a built compilation's cache to `buffer`, whatever its type says. `modelSize` gets the
 * size even if `length` is too small, which is OH_NN_INVALID_PARAMETER.
 */
OH_NN_ReturnCode OH_NNCompilation_ExportCacheToBuffer(OH_NNCompilation *compilation,
                                                      const void *buffer, size_t length,
                                                      size_t *modelSize);
/* The buffer must last until Build. */
OH_NN_ReturnCode OH_NNCompilation_ImportCacheFromBuffer(OH_NNCompilation *compilation,
                                                        const void *buffer, size_t modelSize);
/* "nnkiln.target" and "nnkiln.threads" take text. Other vendors' names are ignored. */
OH_NN_ReturnCode OH_NNCompilation_AddExtensionConfig(OH_NNCompilation *compilation,
                                                     const char *configName,
                                                     const void *configValue,
                                                     const size_t configValueSize);
OH_NN_ReturnCode OH_NNCompilation_SetDevice(OH_NNCompilation *compilation, size_t deviceID);
/* `cachePath` is a directory that exists, for this model alone. */
OH_NN_ReturnCode OH_NNCompilation_SetCache(OH_NNCompilation *compilation, const char *cachePath,
                                           uint32_t version);
/* These three are hints, which change nothing on the CPU. */
OH_NN_ReturnCode OH_NNCompilation_SetPerformanceMode(OH_NNCompilation *compilation,
                                                     OH_NN_PerformanceMode performanceMode);
OH_NN_ReturnCode OH_NNCompilation_SetPriority(OH_NNCompilation *compilation,
                                              OH_NN_Priority priority);
OH_NN_ReturnCode OH_NNCompilation_EnableFloat16(OH_NNCompilation *compilation, bool enableFloat16);
/* Loads a cache that fits, or else runs the compiler. With neither it is OH_NN_UNSUPPORTED. */
OH_NN_ReturnCode OH_NNCompilation_Build(OH_NNCompilation *compilation);
void OH_NNCompilation_Destroy(OH_NNCompilation **compilation);

/* Descriptions. One that has a data type and no shape is a scalar. */

NN_TensorDesc *OH_NNTensorDesc_Create(void);
OH_NN_ReturnCode OH_NNTensorDesc_Destroy(NN_TensorDesc **tensorDesc);
OH_NN_ReturnCode OH_NNTensorDesc_SetName(NN_TensorDesc *tensorDesc, const char *name);
OH_NN_ReturnCode OH_NNTensorDesc_GetName(const NN_TensorDesc *tensorDesc, const char **name);
OH_NN_ReturnCode OH_NNTensorDesc_SetDataType(NN_TensorDesc *tensorDesc, OH_NN_DataType dataType);
OH_NN_ReturnCode OH_NNTensorDesc_GetDataType(const NN_TensorDesc *tensorDesc,
                                             OH_NN_DataType *dataType);
/* From 1 to 10 extents. -1 is dynamic. */
OH_NN_ReturnCode OH_NNTensorDesc_SetShape(NN_TensorDesc *tensorDesc, const int32_t *shape,
                                          size_t shapeLength);
OH_NN_ReturnCode OH_NNTensorDesc_GetShape(const NN_TensorDesc *tensorDesc, int32_t **shape,
                                          size_t *shapeLength);
OH_NN_ReturnCode OH_NNTensorDesc_SetFormat(NN_TensorDesc *tensorDesc, OH_NN_Format format);
OH_NN_ReturnCode OH_NNTensorDesc_GetFormat(const NN_TensorDesc *tensorDesc, OH_NN_Format *format);
/* For a dynamic shape both give 0, the first with OH_NN_DYNAMIC_SHAPE. */
OH_NN_ReturnCode OH_NNTensorDesc_GetElementCount(const NN_TensorDesc *tensorDesc,
                                                 size_t *elementCount);
OH_NN_ReturnCode OH_NNTensorDesc_GetByteSize(const NN_TensorDesc *tensorDesc, size_t *byteSize);

/* Tensors: a copy of a description, and at most 1 GiB of shared memory. */

NN_Tensor *OH_NNTensor_Create(size_t deviceID, NN_TensorDesc *tensorDesc);
/* For a dynamic shape, or for more room than the shape needs. */
NN_Tensor *OH_NNTensor_CreateWithSize(size_t deviceID, NN_TensorDesc *tensorDesc, size_t size);
/* The data is the file's bytes from `offset` up to `size`. The descriptor stays the caller's. */
NN_Tensor *OH_NNTensor_CreateWithFd(size_t deviceID, NN_TensorDesc *tensorDesc, int fd, size_t size,
                                    size_t offset);
OH_NN_ReturnCode OH_NNTensor_Destroy(NN_Tensor **tensor);
/* The tensor's own description: change its shape as you need, but do not destroy it. */
NN_TensorDesc *OH_NNTensor_GetTensorDesc(const NN_Tensor *tensor);
void *OH_NNTensor_GetDataBuffer(const NN_Tensor *tensor);
OH_NN_ReturnCode OH_NNTensor_GetFd(const NN_Tensor *tensor, int *fd);
OH_NN_ReturnCode OH_NNTensor_GetSize(const NN_Tensor *tensor, size_t *size);
OH_NN_ReturnCode OH_NNTensor_GetOffset(const NN_Tensor *tensor, size_t *offset);

/* Executors. Runs on one executor take turns. */

/* The compilation must be built, and may be destroyed before the executor. */
OH_NNExecutor *OH_NNExecutor_Construct(OH_NNCompilation *compilation);
/* Waits for the asynchronous runs and their callbacks, unless one of those calls it. */
void OH_NNExecutor_Destroy(OH_NNExecutor **executor);
/* The shape in the latest run, or before any run the declared one. */
OH_NN_ReturnCode OH_NNExecutor_GetOutputShape(OH_NNExecutor *executor, uint32_t outputIndex,
                                              int32_t **shape, uint32_t *shapeLength);
OH_NN_ReturnCode OH_NNExecutor_GetInputCount(const OH_NNExecutor *executor, size_t *inputCount);
OH_NN_ReturnCode OH_NNExecutor_GetOutputCount(const OH_NNExecutor *executor, size_t *outputCount);
/* The caller destroys these descriptions. */
NN_TensorDesc *OH_NNExecutor_CreateInputTensorDesc(const OH_NNExecutor *executor, size_t index);
NN_TensorDesc *OH_NNExecutor_CreateOutputTensorDesc(const OH_NNExecutor *executor, size_t index);
/* Inclusive bounds. The two pointers need not hold null. */
OH_NN_ReturnCode OH_NNExecutor_GetInputDimRange(const OH_NNExecutor *executor, size_t index,
                                                size_t **minInputDims, size_t **maxInputDims,
                                                size_t *shapeLength);
OH_NN_ReturnCode OH_NNExecutor_SetOnRunDone(OH_NNExecutor *executor, NN_OnRunDone onRunDone);
/* No service stands behind the CPU, so this callback is never called. */
OH_NN_ReturnCode OH_NNExecutor_SetOnServiceDied(OH_NNExecutor *executor,
                                                NN_OnServiceDied onServiceDied);
/* Also writes the results' shapes into the output tensors' descriptions. */
OH_NN_ReturnCode OH_NNExecutor_RunSync(OH_NNExecutor *executor, NN_Tensor *inputTensor[],
                                       size_t inputCount, NN_Tensor *outputTensor[],
                                       size_t outputCount);
/* Queues a run, which needs SetOnRunDone first. `timeout` is in milliseconds from this call. */
OH_NN_ReturnCode OH_NNExecutor_RunAsync(OH_NNExecutor *executor, NN_Tensor *inputTensor[],
                                        size_t inputCount, NN_Tensor *outputTensor[],
                                        size_t outputCount, int32_t timeout, void *userData);

#ifdef __cplusplus
}
#endif

#endif
