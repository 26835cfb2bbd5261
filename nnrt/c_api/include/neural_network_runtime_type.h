/* The types of OpenHarmony's Neural Network Runtime (NNRt), as nnkiln implements it. */
#ifndef NEURAL_NETWORK_RUNTIME_TYPE_H
#define NEURAL_NETWORK_RUNTIME_TYPE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct OH_NNModel OH_NNModel;
typedef struct OH_NNCompilation OH_NNCompilation;
typedef struct OH_NNExecutor OH_NNExecutor;
typedef struct NN_QuantParam NN_QuantParam;
typedef struct NN_TensorDesc NN_TensorDesc;
typedef struct NN_Tensor NN_Tensor;

/* `nnkiln ndk` puts the enumerations here. */

/* Gets the `userData` and the output tensors that were given to OH_NNExecutor_RunAsync. */
typedef void (*NN_OnRunDone)(void *userData, OH_NN_ReturnCode errCode, void *outputTensor[],
                             int32_t outputCount);
typedef void (*NN_OnServiceDied)(void *userData);

/* Indices of a model's tensors. `size` counts them, and is 0 exactly when `data` is null. */
typedef struct OH_NN_UInt32Array {
  uint32_t *data;
  uint32_t size;
} OH_NN_UInt32Array;

/* Deprecated, for NN_QuantParam. Each array has `quantCount` entries. */
typedef struct OH_NN_QuantParam {
  uint32_t quantCount;
  const uint32_t *numBits;
  const double *scale;
  const int32_t *zeroPoint;
} OH_NN_QuantParam;

/* Deprecated, for NN_TensorDesc. */
typedef struct OH_NN_Tensor {
  OH_NN_DataType dataType;
  uint32_t dimensionCount;
  const int32_t *dimensions;
  const OH_NN_QuantParam *quantParam; /* may be null */
  OH_NN_TensorType type;
} OH_NN_Tensor;

/* Deprecated, for NN_Tensor. */
typedef struct OH_NN_Memory {
  void *const data;
  const size_t length;
} OH_NN_Memory;

#ifdef __cplusplus
}
#endif

#endif
