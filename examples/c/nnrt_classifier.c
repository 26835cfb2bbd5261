/* A small classifier through NNRt's C API: it is built, compiled, run, and restored from its cache.
 *
 *   nnkiln ndk ndk
 *   cc nnrt_classifier.c -I ndk/include -L ndk/lib -Wl,-rpath,ndk/lib \
 *      -lneural_network_runtime -lneural_network_core -o classifier
 *   mkdir cache && ./classifier cache
 *
 * docs/ndk.md shows how to run the same source on a device, which has no compiler.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "neural_network_runtime/neural_network_runtime.h"

enum { FEATURES = 4, CLASSES = 3, BATCH = 2, CACHE_VERSION = 1 };

static const float WEIGHTS[CLASSES][FEATURES] = {
    {0.5f, -1.0f, 0.25f, 0.0f},
    {-0.5f, 0.75f, 0.0f, 0.25f},
    {0.25f, 0.25f, -0.5f, 1.0f},
};
static const float BIAS[CLASSES] = {0.5f, 0.0f, -0.25f};
static const float SAMPLES[BATCH][FEATURES] = {{1, 2, 3, 4}, {2, -1, 0.5f, 0}};

#define CHECK(call)                                                        \
  do {                                                                     \
    OH_NN_ReturnCode code = (call);                                        \
    if (code != OH_NN_SUCCESS) {                                           \
      fprintf(stderr, "%s failed with code %d\n", #call, (int)code);       \
      exit((int)code);                                                     \
    }                                                                      \
  } while (0)

static void AddTensor(OH_NNModel *model, const char *name, OH_NN_DataType dataType,
                      const int32_t *shape, size_t rank) {
  NN_TensorDesc *desc = OH_NNTensorDesc_Create();
  CHECK(OH_NNTensorDesc_SetName(desc, name));
  CHECK(OH_NNTensorDesc_SetDataType(desc, dataType));
  CHECK(OH_NNTensorDesc_SetShape(desc, shape, rank));
  CHECK(OH_NNModel_AddTensorToModel(model, desc));
  CHECK(OH_NNTensorDesc_Destroy(&desc));
}

/* probabilities = softmax(relu(features * weights' + bias)), for a batch of any size. */
static OH_NNModel *BuildModel(void) {
  enum { X, W, B, ACTIVATION, SCORES, AXIS, Y }; /* the tensors, in the order they are added */
  const int32_t one[] = {1}, biases[] = {CLASSES}, weights[] = {CLASSES, FEATURES};
  const int32_t features[] = {-1, FEATURES}, scores[] = {-1, CLASSES};
  OH_NNModel *model = OH_NNModel_Construct();
  AddTensor(model, "features", OH_NN_FLOAT32, features, 2);
  AddTensor(model, "weights", OH_NN_FLOAT32, weights, 2);
  AddTensor(model, "bias", OH_NN_FLOAT32, biases, 1);
  AddTensor(model, "activation", OH_NN_INT8, one, 1);
  AddTensor(model, "scores", OH_NN_FLOAT32, scores, 2);
  AddTensor(model, "axis", OH_NN_INT64, one, 1);
  AddTensor(model, "probabilities", OH_NN_FLOAT32, scores, 2);

  const OH_NN_FuseType relu = OH_NN_FUSED_RELU;
  const int64_t axis = 1;
  CHECK(OH_NNModel_SetTensorData(model, W, WEIGHTS, sizeof WEIGHTS));
  CHECK(OH_NNModel_SetTensorData(model, B, BIAS, sizeof BIAS));
  CHECK(OH_NNModel_SetTensorData(model, ACTIVATION, &relu, sizeof relu));
  CHECK(OH_NNModel_SetTensorType(model, ACTIVATION, OH_NN_FULL_CONNECTION_ACTIVATIONTYPE));
  CHECK(OH_NNModel_SetTensorData(model, AXIS, &axis, sizeof axis));
  CHECK(OH_NNModel_SetTensorType(model, AXIS, OH_NN_SOFTMAX_AXIS));

  uint32_t indices[] = {X, W, B, ACTIVATION, SCORES, AXIS, Y};
  OH_NN_UInt32Array input = {&indices[X], 1}, output = {&indices[Y], 1};
  OH_NN_UInt32Array layerInputs = {&indices[X], 3}, between = {&indices[SCORES], 1};
  OH_NN_UInt32Array layerParams = {&indices[ACTIVATION], 1}, softmaxParams = {&indices[AXIS], 1};
  CHECK(OH_NNModel_AddOperation(model, OH_NN_OPS_FULL_CONNECTION, &layerParams, &layerInputs,
                                &between));
  CHECK(OH_NNModel_AddOperation(model, OH_NN_OPS_SOFTMAX, &softmaxParams, &between, &output));
  CHECK(OH_NNModel_SpecifyInputsAndOutputs(model, &input, &output));
  CHECK(OH_NNModel_Finish(model));
  return model;
}

static void Compile(OH_NNCompilation *compilation, size_t device, const char *cachePath) {
  CHECK(OH_NNCompilation_SetDevice(compilation, device));
  CHECK(OH_NNCompilation_SetCache(compilation, cachePath, CACHE_VERSION));
  CHECK(OH_NNCompilation_SetPerformanceMode(compilation, OH_NN_PERFORMANCE_HIGH));
  CHECK(OH_NNCompilation_Build(compilation));
}

static void Classify(OH_NNCompilation *compilation, size_t device, const char *title) {
  OH_NNExecutor *executor = OH_NNExecutor_Construct(compilation);
  NN_TensorDesc *inputDesc = OH_NNExecutor_CreateInputTensorDesc(executor, 0);
  NN_TensorDesc *outputDesc = OH_NNExecutor_CreateOutputTensorDesc(executor, 0);
  const int32_t inputShape[] = {BATCH, FEATURES};
  CHECK(OH_NNTensorDesc_SetShape(inputDesc, inputShape, 2));
  NN_Tensor *input = OH_NNTensor_Create(device, inputDesc);
  NN_Tensor *output = OH_NNTensor_CreateWithSize(device, outputDesc, sizeof(float[BATCH][CLASSES]));
  CHECK(input && output ? OH_NN_SUCCESS : OH_NN_MEMORY_ERROR);

  memcpy(OH_NNTensor_GetDataBuffer(input), SAMPLES, sizeof SAMPLES);
  CHECK(OH_NNExecutor_RunSync(executor, &input, 1, &output, 1));

  int32_t *shape = NULL;
  uint32_t rank = 0;
  CHECK(OH_NNExecutor_GetOutputShape(executor, 0, &shape, &rank));
  const float *probabilities = (const float *)OH_NNTensor_GetDataBuffer(output);
  printf("%s:", title);
  for (int32_t i = 0; i < shape[0] * shape[1]; i++) printf(" %.6f", probabilities[i]);
  printf("\n");

  CHECK(OH_NNTensor_Destroy(&input));
  CHECK(OH_NNTensor_Destroy(&output));
  CHECK(OH_NNTensorDesc_Destroy(&inputDesc));
  CHECK(OH_NNTensorDesc_Destroy(&outputDesc));
  OH_NNExecutor_Destroy(&executor);
}

int main(int argc, char **argv) {
  if (argc != 2) {
    fprintf(stderr, "usage: %s CACHE_DIRECTORY\n", argv[0]);
    return 2;
  }
  const size_t *devices = NULL;
  uint32_t deviceCount = 0;
  CHECK(OH_NNDevice_GetAllDevicesID(&devices, &deviceCount));

  OH_NNModel *model = BuildModel();
  OH_NNCompilation *compilation = OH_NNCompilation_Construct(model);
  Compile(compilation, devices[0], argv[1]);
  OH_NNModel_Destroy(&model);
  Classify(compilation, devices[0], "from the model");
  OH_NNCompilation_Destroy(&compilation);

  compilation = OH_NNCompilation_ConstructForCache();
  Compile(compilation, devices[0], argv[1]);
  Classify(compilation, devices[0], "from the cache");
  OH_NNCompilation_Destroy(&compilation);
  return 0;
}
