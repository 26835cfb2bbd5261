/* NNRt's models and its deprecated calls, which are in libneural_network_runtime.so.
 *
 * The conventions of neural_network_core.h hold here too.
 */
#ifndef NEURAL_NETWORK_RUNTIME_H
#define NEURAL_NETWORK_RUNTIME_H

#include "neural_network_core.h"
#include "neural_network_runtime_type.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Quantisation: three lists of one length, which is 1 or the number of channels. */

NN_QuantParam *OH_NNQuantParam_Create(void);
OH_NN_ReturnCode OH_NNQuantParam_SetScales(NN_QuantParam *quantParams, const double *scales,
                                           size_t quantCount);
OH_NN_ReturnCode OH_NNQuantParam_SetZeroPoints(NN_QuantParam *quantParams,
                                               const int32_t *zeroPoints, size_t quantCount);
/* Each must be 8. */
OH_NN_ReturnCode OH_NNQuantParam_SetNumBits(NN_QuantParam *quantParams, const uint32_t *numBits,
                                            size_t quantCount);
OH_NN_ReturnCode OH_NNQuantParam_Destroy(NN_QuantParam **quantParams);

/* Models. Each call copies what it is given, and one that fails leaves the model as it was. */

OH_NNModel *OH_NNModel_Construct(void);
/* Tensors are numbered from 0, in the order in which they are added. */
OH_NN_ReturnCode OH_NNModel_AddTensorToModel(OH_NNModel *model, const NN_TensorDesc *tensorDesc);
/* Once for each constant or parameter. `length` is exactly its size in bytes. */
OH_NN_ReturnCode OH_NNModel_SetTensorData(OH_NNModel *model, uint32_t index, const void *dataBuffer,
                                          size_t length);
OH_NN_ReturnCode OH_NNModel_SetTensorQuantParams(OH_NNModel *model, uint32_t index,
                                                 NN_QuantParam *quantParam);
/* Says which parameter a tensor stands for. */
OH_NN_ReturnCode OH_NNModel_SetTensorType(OH_NNModel *model, uint32_t index,
                                          OH_NN_TensorType tensorType);
/* Checks counts and parameters. Dtypes and shapes are checked by OH_NNCompilation_Build. */
OH_NN_ReturnCode OH_NNModel_AddOperation(OH_NNModel *model, OH_NN_OperationType op,
                                         const OH_NN_UInt32Array *paramIndices,
                                         const OH_NN_UInt32Array *inputIndices,
                                         const OH_NN_UInt32Array *outputIndices);
OH_NN_ReturnCode OH_NNModel_SpecifyInputsAndOutputs(OH_NNModel *model,
                                                    const OH_NN_UInt32Array *inputIndices,
                                                    const OH_NN_UInt32Array *outputIndices);
/* From here on, a change to the model is OH_NN_OPERATION_FORBIDDEN. */
OH_NN_ReturnCode OH_NNModel_Finish(OH_NNModel *model);
void OH_NNModel_Destroy(OH_NNModel **model);
/* One flag for each operation of a finished model. The CPU has every operator. */
OH_NN_ReturnCode OH_NNModel_GetAvailableOperations(OH_NNModel *model, size_t deviceID,
                                                   const bool **isSupported, uint32_t *opCount);

/* The deprecated calls, which take OH_NN_Tensor and OH_NN_Memory. */

OH_NN_ReturnCode OH_NNModel_AddTensor(OH_NNModel *model, const OH_NN_Tensor *tensor);
/* Copies the data. */
OH_NN_ReturnCode OH_NNExecutor_SetInput(OH_NNExecutor *executor, uint32_t inputIndex,
                                        const OH_NN_Tensor *tensor, const void *dataBuffer,
                                        size_t length);
/* Each later run writes to `dataBuffer`, which is aligned to the size of an element. */
OH_NN_ReturnCode OH_NNExecutor_SetOutput(OH_NNExecutor *executor, uint32_t outputIndex,
                                         void *dataBuffer, size_t length);
OH_NN_ReturnCode OH_NNExecutor_Run(OH_NNExecutor *executor);
/* At most 1 GiB. What is not destroyed goes with the executor. */
OH_NN_Memory *OH_NNExecutor_AllocateInputMemory(OH_NNExecutor *executor, uint32_t inputIndex,
                                                size_t length);
OH_NN_Memory *OH_NNExecutor_AllocateOutputMemory(OH_NNExecutor *executor, uint32_t outputIndex,
                                                 size_t length);
void OH_NNExecutor_DestroyInputMemory(OH_NNExecutor *executor, uint32_t inputIndex,
                                      OH_NN_Memory **memory);
void OH_NNExecutor_DestroyOutputMemory(OH_NNExecutor *executor, uint32_t outputIndex,
                                       OH_NN_Memory **memory);
/* These two copy nothing: each later run uses the memory itself. */
OH_NN_ReturnCode OH_NNExecutor_SetInputWithMemory(OH_NNExecutor *executor, uint32_t inputIndex,
                                                  const OH_NN_Tensor *tensor,
                                                  const OH_NN_Memory *memory);
OH_NN_ReturnCode OH_NNExecutor_SetOutputWithMemory(OH_NNExecutor *executor, uint32_t outputIndex,
                                                   const OH_NN_Memory *memory);

#ifdef __cplusplus
}
#endif

#endif
