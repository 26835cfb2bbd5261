/* Every function of the C API, used well and badly. It is run under the sanitizers.
 *
 * Its arguments are a directory for a cache, and the library of a model that takes a long time.
 */
#define _GNU_SOURCE
#include <pthread.h>
#include <semaphore.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <neural_network_runtime/neural_network_runtime.h>

#define EXPECT(holds)                                       \
  do {                                                      \
    if (!(holds)) {                                         \
      printf("line %d: %s\n", __LINE__, #holds);            \
      fflush(stdout);                                       \
      _exit(1);                                             \
    }                                                       \
  } while (0)
#define OK(call) EXPECT((call) == OH_NN_SUCCESS)
#define INVALID(call) EXPECT((call) == OH_NN_INVALID_PARAMETER)
#define FORBIDDEN(call) EXPECT((call) == OH_NN_OPERATION_FORBIDDEN)

enum { WIDTH = 3, MINUTE = 60000 };
static const float BIAS[WIDTH] = {10, 20, -30};

static NN_TensorDesc *describe(int32_t rows, int32_t columns) {
  NN_TensorDesc *desc = OH_NNTensorDesc_Create();
  OK(OH_NNTensorDesc_SetDataType(desc, OH_NN_FLOAT32));
  OK(OH_NNTensorDesc_SetShape(desc, (int32_t[]){rows, columns}, 2));
  return desc;
}

static void count_up(float *data, int32_t count) {
  for (int32_t i = 0; i < count; i++) data[i] = (float)i;
}

static NN_Tensor *counting(int32_t rows, int32_t columns) {
  NN_TensorDesc *desc = describe(rows, columns);
  NN_Tensor *tensor = OH_NNTensor_Create(0, desc);
  OK(OH_NNTensorDesc_Destroy(&desc));
  count_up(OH_NNTensor_GetDataBuffer(tensor), rows * columns);
  return tensor;
}

static void expect_result(const float *y, int32_t rows) {
  for (int32_t i = 0; i < rows * WIDTH; i++) {
    float sum = (float)i + BIAS[i % WIDTH];
    EXPECT(y[i] == (sum > 0 ? sum : 0));
  }
}

static void expect_tensor(const NN_Tensor *y, int32_t rows) {
  int32_t *shape = NULL;
  size_t rank;
  OK(OH_NNTensorDesc_GetShape(OH_NNTensor_GetTensorDesc(y), &shape, &rank));
  EXPECT(rank == 2 && shape[0] == rows && shape[1] == WIDTH);
  expect_result(OH_NNTensor_GetDataBuffer(y), rows);
}

static void devices(void) {
  const size_t *ids = NULL;
  const char *name = NULL;
  uint32_t count;
  OH_NN_DeviceType type;
  OK(OH_NNDevice_GetAllDevicesID(&ids, &count));
  INVALID(OH_NNDevice_GetAllDevicesID(&ids, &count));
  EXPECT(OH_NNDevice_GetName(99, &name) == OH_NN_FAILED);
  OK(OH_NNDevice_GetName(ids[0], &name));
  INVALID(OH_NNDevice_GetType(99, &type));
  OK(OH_NNDevice_GetType(ids[0], &type));
  EXPECT(count == 1 && type == OH_NN_CPU && !strcmp(name, "cpu"));
}

static void descriptions(void) {
  NN_TensorDesc *desc = OH_NNTensorDesc_Create();
  const char *name = NULL;
  size_t size;
  OH_NN_Format format;
  OH_NN_DataType dtype;
  INVALID(OH_NNTensorDesc_GetElementCount(desc, &size));
  INVALID(OH_NNTensorDesc_GetByteSize(desc, &size));
  INVALID(OH_NNTensorDesc_SetDataType(desc, (OH_NN_DataType)-1));
  INVALID(OH_NNTensorDesc_SetFormat(desc, (OH_NN_Format)4));
  INVALID(OH_NNTensorDesc_SetShape(desc, (int32_t[11]){1}, 11));
  OK(OH_NNTensorDesc_SetName(desc, "first"));
  OK(OH_NNTensorDesc_SetName(desc, "second"));
  OK(OH_NNTensorDesc_GetName(desc, &name));
  OK(OH_NNTensorDesc_SetFormat(desc, OH_NN_FORMAT_NHWC));
  OK(OH_NNTensorDesc_GetFormat(desc, &format));
  OK(OH_NNTensorDesc_SetDataType(desc, OH_NN_INT16));
  OK(OH_NNTensorDesc_GetDataType(desc, &dtype));
  OK(OH_NNTensorDesc_GetByteSize(desc, &size));
  EXPECT(!strcmp(name, "second") && format == OH_NN_FORMAT_NHWC && dtype == OH_NN_INT16);
  EXPECT(size == 2);

  OK(OH_NNTensorDesc_SetShape(desc, (int32_t[]){5, -1}, 2));
  EXPECT(OH_NNTensorDesc_GetElementCount(desc, &size) == OH_NN_DYNAMIC_SHAPE);
  EXPECT(!OH_NNTensorDesc_GetByteSize(desc, &size) && !size && !OH_NNTensor_Create(0, desc));
  OK(OH_NNTensorDesc_SetShape(desc, (int32_t[]){INT32_MAX, INT32_MAX, INT32_MAX}, 3));
  INVALID(OH_NNTensorDesc_GetByteSize(desc, &size));
  EXPECT(!OH_NNTensor_Create(0, desc));
  OK(OH_NNTensorDesc_Destroy(&desc));
  INVALID(OH_NNTensorDesc_Destroy(&desc));
}

static void shared_memory(void) {
  NN_Tensor *whole = counting(4, WIDTH);
  NN_TensorDesc *row = describe(1, WIDTH);
  int fd;
  size_t size, offset;
  OK(OH_NNTensor_GetFd(whole, &fd));
  OK(OH_NNTensor_GetSize(whole, &size));
  EXPECT(size == 48 && !OH_NNTensor_Create(99, row) && !OH_NNTensor_CreateWithSize(0, row, 11));
  EXPECT(!OH_NNTensor_CreateWithSize(0, row, (1 << 30) + 1));
  EXPECT(!OH_NNTensor_CreateWithFd(0, row, -1, size, 0));
  EXPECT(!OH_NNTensor_CreateWithFd(0, row, fd, size, 40));
  EXPECT(!OH_NNTensor_CreateWithFd(0, row, fd, size + 1, 0));
  NN_Tensor *last = OH_NNTensor_CreateWithFd(0, row, fd, size, 36);
  OK(OH_NNTensor_GetOffset(last, &offset));
  OK(OH_NNTensor_Destroy(&whole));
  EXPECT(offset == 36 && *(float *)OH_NNTensor_GetDataBuffer(last) == 9);
  OK(OH_NNTensor_Destroy(&last));
  OK(OH_NNTensorDesc_Destroy(&row));
}

static void quantisation(OH_NNModel *model) {
  NN_QuantParam *quant = OH_NNQuantParam_Create();
  INVALID(OH_NNModel_SetTensorQuantParams(model, 0, quant));
  OK(OH_NNQuantParam_SetScales(quant, (double[]){0.5}, 1));
  OK(OH_NNQuantParam_SetZeroPoints(quant, (int32_t[]){0, 0}, 2));
  OK(OH_NNQuantParam_SetNumBits(quant, (uint32_t[]){7}, 1));
  INVALID(OH_NNModel_SetTensorQuantParams(model, 0, quant));
  OK(OH_NNQuantParam_SetZeroPoints(quant, (int32_t[]){0}, 1));
  INVALID(OH_NNModel_SetTensorQuantParams(model, 0, quant));
  OK(OH_NNQuantParam_SetNumBits(quant, (uint32_t[]){8}, 1));
  OK(OH_NNModel_SetTensorQuantParams(model, 0, quant));
  OK(OH_NNModel_SetTensorQuantParams(model, 0, quant));
  OK(OH_NNQuantParam_Destroy(&quant));
}

/* y = relu(x + BIAS), for any number of rows. */
static void describe_model(OH_NNModel *model) {
  uint32_t order[] = {0, 1, 2, 3};
  OH_NN_UInt32Array x = {order, 1}, operands = {order, 2}, params = {order + 2, 1};
  OH_NN_UInt32Array y = {order + 3, 1}, empty = {order, 0}, missing = {NULL, 1};
  OH_NN_FuseType relu = OH_NN_FUSED_RELU;
  NN_TensorDesc *rows = describe(-1, WIDTH), *none = describe(0, WIDTH);
  OH_NN_Tensor bias = {OH_NN_FLOAT32, 1, (int32_t[]){WIDTH}, NULL, OH_NN_TENSOR};
  OH_NN_QuantParam unused = {1, (uint32_t[]){8}, (double[]){0}, (int32_t[]){0}};
  OH_NN_Tensor activation = {OH_NN_INT8, 0, NULL, &unused, (OH_NN_TensorType)9999};
  OK(OH_NNTensorDesc_SetName(rows, "x"));
  OK(OH_NNModel_AddTensorToModel(model, rows));
  INVALID(OH_NNModel_AddTensorToModel(model, none));
  OK(OH_NNModel_AddTensor(model, &bias));
  INVALID(OH_NNModel_AddTensor(model, &activation));
  activation.type = OH_NN_ADD_ACTIVATIONTYPE;
  OK(OH_NNModel_AddTensor(model, &activation));
  OK(OH_NNTensorDesc_SetName(rows, "y"));
  OK(OH_NNModel_AddTensorToModel(model, rows));
  quantisation(model);

  FORBIDDEN(OH_NNModel_SetTensorData(model, 0, BIAS, sizeof BIAS));
  INVALID(OH_NNModel_SetTensorData(model, 1, BIAS, sizeof BIAS - 1));
  OK(OH_NNModel_SetTensorData(model, 1, BIAS, sizeof BIAS));
  INVALID(OH_NNModel_SetTensorData(model, 1, BIAS, sizeof BIAS));
  INVALID(OH_NNModel_AddOperation(model, OH_NN_OPS_ADD, &params, &operands, &y));
  OK(OH_NNModel_SetTensorData(model, 2, &relu, sizeof relu));
  INVALID(OH_NNModel_AddOperation(model, OH_NN_OPS_ADD, &empty, &operands, &y));
  INVALID(OH_NNModel_AddOperation(model, OH_NN_OPS_ADD, &missing, &operands, &y));
  INVALID(OH_NNModel_AddOperation(model, (OH_NN_OperationType)0, &params, &operands, &y));
  FORBIDDEN(OH_NNModel_Finish(model));
  OK(OH_NNModel_AddOperation(model, OH_NN_OPS_ADD, &params, &operands, &y));
  INVALID(OH_NNModel_AddOperation(model, OH_NN_OPS_ADD, &params, &operands, &y));
  INVALID(OH_NNModel_SetTensorType(model, 2, OH_NN_TENSOR));
  FORBIDDEN(OH_NNModel_Finish(model));
  INVALID(OH_NNModel_SpecifyInputsAndOutputs(model, &x, &x));
  OK(OH_NNModel_SpecifyInputsAndOutputs(model, &x, &y));
  FORBIDDEN(OH_NNModel_SpecifyInputsAndOutputs(model, &x, &y));

  const bool *available = NULL;
  uint32_t count;
  FORBIDDEN(OH_NNModel_GetAvailableOperations(model, 0, &available, &count));
  OK(OH_NNModel_Finish(model));
  FORBIDDEN(OH_NNModel_Finish(model));
  FORBIDDEN(OH_NNModel_AddTensorToModel(model, rows));
  EXPECT(OH_NNModel_GetAvailableOperations(model, 99, &available, &count) == OH_NN_FAILED);
  OK(OH_NNModel_GetAvailableOperations(model, 0, &available, &count));
  EXPECT(count == 1 && available[0]);
  OK(OH_NNTensorDesc_Destroy(&rows));
  OK(OH_NNTensorDesc_Destroy(&none));
}

static OH_NNCompilation *compile(const char *cache) {
  OH_NNModel *model = OH_NNModel_Construct();
  OH_NNCompilation *c = OH_NNCompilation_Construct(model);
  INVALID(OH_NNCompilation_Build(c));
  EXPECT(!OH_NNExecutor_Construct(c));
  describe_model(model);
  OH_NNModel_Destroy(&model);

  OK(OH_NNCompilation_SetDevice(c, 99));
  EXPECT(OH_NNCompilation_Build(c) == OH_NN_FAILED);
  OK(OH_NNCompilation_SetDevice(c, 1));
  OK(OH_NNCompilation_SetPriority(c, (OH_NN_Priority)4));
  INVALID(OH_NNCompilation_Build(c));
  OK(OH_NNCompilation_SetPriority(c, OH_NN_PRIORITY_HIGH));
  OK(OH_NNCompilation_SetPerformanceMode(c, (OH_NN_PerformanceMode)-1));
  INVALID(OH_NNCompilation_Build(c));
  OK(OH_NNCompilation_SetPerformanceMode(c, OH_NN_PERFORMANCE_LOW));
  OK(OH_NNCompilation_AddExtensionConfig(c, "nnkiln.threads", "two", 3));
  INVALID(OH_NNCompilation_Build(c));
  OK(OH_NNCompilation_AddExtensionConfig(c, "nnkiln.threads", "2", 2));
  OK(OH_NNCompilation_AddExtensionConfig(c, "nnkiln.target", "host", 4));
  OK(OH_NNCompilation_AddExtensionConfig(c, "vendor.mode", "x", 1));
  INVALID(OH_NNCompilation_AddExtensionConfig(c, "nnkiln.thread", "2", 2));
  OK(OH_NNCompilation_SetCache(c, "/dev/null/cache", 1));
  INVALID(OH_NNCompilation_Build(c));
  OK(OH_NNCompilation_SetCache(c, cache, 1));
  OK(OH_NNCompilation_EnableFloat16(c, true));
  OK(OH_NNCompilation_Build(c));
  INVALID(OH_NNCompilation_Build(c));
  return c;
}

static void *run_sync(void *executor) {
  for (int32_t rows = 1; rows < 40; rows += 3) {
    NN_Tensor *x = counting(rows, WIDTH), *y = counting(50, WIDTH);
    OK(OH_NNExecutor_RunSync(executor, &x, 1, &y, 1));
    expect_tensor(y, rows);
    OK(OH_NNTensor_Destroy(&x));
    OK(OH_NNTensor_Destroy(&y));
  }
  return NULL;
}

static OH_NNExecutor *build_and_run(OH_NNCompilation *compilation) {
  OK(OH_NNCompilation_Build(compilation));
  OH_NNExecutor *executor = OH_NNExecutor_Construct(compilation);
  OH_NNCompilation_Destroy(&compilation);
  run_sync(executor);
  return executor;
}

static OH_NNExecutor *through_buffers(OH_NNCompilation *built) {
  enum { HEADER = 96 };
  char small = 0;
  size_t size = 0;
  INVALID(OH_NNCompilation_ExportCacheToBuffer(built, &small, 1, &size));
  char *cache = calloc(size, 1);
  OK(OH_NNCompilation_ExportCacheToBuffer(built, cache, size, &size));
  OH_NNCompilation *offline =
      OH_NNCompilation_ConstructWithOfflineModelBuffer(cache + HEADER, size - HEADER);
  OH_NNExecutor *executor = build_and_run(offline);
  OH_NNExecutor_Destroy(&executor);

  OH_NNCompilation *imported = OH_NNCompilation_ConstructForCache();
  INVALID(OH_NNCompilation_Build(imported));
  OK(OH_NNCompilation_ImportCacheFromBuffer(imported, cache, size - 1));
  EXPECT(OH_NNCompilation_Build(imported) == OH_NN_INVALID_FILE);
  OK(OH_NNCompilation_ImportCacheFromBuffer(imported, cache, size));
  executor = build_and_run(imported);
  free(cache);
  return executor;
}

static void ports(OH_NNExecutor *executor) {
  size_t inputs, outputs, rank, *least, *most;
  const char *name = NULL;
  OK(OH_NNExecutor_GetInputCount(executor, &inputs));
  OK(OH_NNExecutor_GetOutputCount(executor, &outputs));
  INVALID(OH_NNExecutor_GetInputDimRange(executor, 1, &least, &most, &rank));
  OK(OH_NNExecutor_GetInputDimRange(executor, 0, &least, &most, &rank));
  EXPECT(inputs == 1 && outputs == 1 && rank == 2);
  EXPECT(least[0] == 1 && most[0] == INT32_MAX && least[1] == WIDTH && most[1] == WIDTH);
  EXPECT(!OH_NNExecutor_CreateInputTensorDesc(executor, 1));
  NN_TensorDesc *desc = OH_NNExecutor_CreateOutputTensorDesc(executor, 0);
  OK(OH_NNTensorDesc_GetName(desc, &name));
  EXPECT(!strcmp(name, "y"));
  OK(OH_NNTensorDesc_Destroy(&desc));

  NN_Tensor *all[] = {counting(5, WIDTH), counting(4, WIDTH), counting(0, WIDTH), counting(4, 2)};
  int32_t *shape = NULL;
  uint32_t length;
  INVALID(OH_NNExecutor_RunSync(executor, all, 2, &all[1], 1));
  INVALID(OH_NNExecutor_RunSync(executor, all, 1, NULL, 1));
  INVALID(OH_NNExecutor_RunSync(executor, all, 1, all, 1));
  INVALID(OH_NNExecutor_RunSync(executor, &all[2], 1, all, 1));
  INVALID(OH_NNExecutor_RunSync(executor, &all[3], 1, all, 1));
  INVALID(OH_NNExecutor_RunSync(executor, all, 1, &all[1], 1));
  OK(OH_NNExecutor_GetOutputShape(executor, 0, &shape, &length));
  EXPECT(length == 2 && shape[0] == 5);
  OK(OH_NNTensorDesc_SetShape(OH_NNTensor_GetTensorDesc(all[1]), shape, 2));
  INVALID(OH_NNExecutor_RunSync(executor, &all[1], 1, all, 1));
  for (int i = 0; i < 4; i++) OK(OH_NNTensor_Destroy(&all[i]));
}

static void deprecated(OH_NNExecutor *executor) {
  float x[4 * WIDTH], y[4 * WIDTH];
  int32_t shape[] = {1, WIDTH};
  OH_NN_Tensor tensor = {OH_NN_FLOAT32, 2, shape, NULL, OH_NN_TENSOR};
  OK(OH_NNExecutor_SetOutput(executor, 0, y, sizeof y));
  INVALID(OH_NNExecutor_Run(executor));
  for (; shape[0] <= 4; shape[0]++) {
    count_up(x, 4 * WIDTH);
    OK(OH_NNExecutor_SetInput(executor, 0, &tensor, x, sizeof x));
    memset(x, 0, sizeof x);
    OK(OH_NNExecutor_Run(executor));
    expect_result(y, shape[0]);
  }
  INVALID(OH_NNExecutor_SetInput(executor, 0, &tensor, x, sizeof x));

  size_t bytes = 5 * WIDTH * sizeof(float);
  OH_NN_Memory *input = OH_NNExecutor_AllocateInputMemory(executor, 0, bytes);
  OH_NN_Memory *output = OH_NNExecutor_AllocateOutputMemory(executor, 0, bytes);
  EXPECT(OH_NNExecutor_AllocateOutputMemory(executor, 0, 1)); /* left for the executor to free */
  EXPECT(!OH_NNExecutor_AllocateInputMemory(executor, 1, 1));
  EXPECT(!OH_NNExecutor_AllocateInputMemory(executor, 0, (1 << 30) + 1));
  OK(OH_NNExecutor_SetInputWithMemory(executor, 0, &tensor, input));
  OK(OH_NNExecutor_SetOutputWithMemory(executor, 0, output));
  count_up(input->data, 5 * WIDTH);
  OK(OH_NNExecutor_Run(executor));
  expect_result(output->data, 5);
  OH_NNExecutor_DestroyOutputMemory(executor, 0, &input);
  EXPECT(input);
  OH_NNExecutor_DestroyInputMemory(executor, 0, &input);
  INVALID(OH_NNExecutor_Run(executor));
  OH_NNExecutor_DestroyOutputMemory(executor, 0, &output);
  EXPECT(!input && !output);
}

typedef struct request {
  NN_Tensor *y;
  OH_NNExecutor *to_destroy;
  OH_NN_ReturnCode code;
  int calls;
} request;

static sem_t answered;

static void on_done(void *data, OH_NN_ReturnCode code, void *outputs[], int32_t count) {
  request *asked = data;
  EXPECT(count == 1 && outputs[0] == asked->y);
  asked->code = code;
  asked->calls++;
  OH_NNExecutor_Destroy(&asked->to_destroy);
  sem_post(&answered);
}

static void on_died(void *data) { EXPECT(data && !"the service died"); }

/* The input is destroyed at once: the queue must keep it. */
static void submit(OH_NNExecutor *executor, NN_Tensor *x, request *asked, int32_t timeout) {
  OK(OH_NNExecutor_RunAsync(executor, &x, 1, &asked->y, 1, timeout, asked));
  OK(OH_NNTensor_Destroy(&x));
}

static void asynchronous(OH_NNExecutor *executor) {
  enum { LATE = 0, TOO_SMALL = 9, COUNT };
  request asked[COUNT];
  for (int i = 0; i < COUNT; i++) asked[i] = (request){.y = counting(TOO_SMALL, WIDTH)};
  FORBIDDEN(OH_NNExecutor_RunAsync(executor, &asked[0].y, 1, &asked[1].y, 1, MINUTE, NULL));
  OK(OH_NNExecutor_SetOnRunDone(executor, on_done));
  OK(OH_NNExecutor_SetOnServiceDied(executor, on_died));
  INVALID(OH_NNExecutor_RunAsync(executor, &asked[0].y, 1, &asked[1].y, 1, -1, NULL));
  pthread_t other;
  pthread_create(&other, NULL, run_sync, executor);
  for (int i = 0; i < COUNT; i++)
    submit(executor, counting(i + 1, WIDTH), &asked[i], i == LATE ? 0 : MINUTE);
  pthread_join(other, NULL);
  OH_NNExecutor_Destroy(&executor);
  for (int i = 0; i < COUNT; i++) {
    EXPECT(!sem_trywait(&answered) && asked[i].calls == 1);
    if (i == LATE) EXPECT(asked[i].code == OH_NN_TIMEOUT);
    else if (i == TOO_SMALL) INVALID(asked[i].code);
    else OK(asked[i].code);
    if (asked[i].code) EXPECT(*(float *)OH_NNTensor_GetDataBuffer(asked[i].y) == 0);
    else expect_tensor(asked[i].y, i + 1);
    OK(OH_NNTensor_Destroy(&asked[i].y));
  }
}

static void destroyed_by_its_callback(OH_NNCompilation *compilation) {
  OH_NNExecutor *executor = OH_NNExecutor_Construct(compilation);
  request asked = {.y = counting(2, WIDTH), .to_destroy = executor};
  OK(OH_NNExecutor_SetOnRunDone(executor, on_done));
  submit(executor, counting(2, WIDTH), &asked, MINUTE);
  sem_wait(&answered);
  OK(asked.code);
  expect_tensor(asked.y, 2);
  OK(OH_NNTensor_Destroy(&asked.y));
}

static void timeout_during_a_run(const char *path) {
  enum { SIDE = 1024 };
  OH_NNCompilation *compilation = OH_NNCompilation_ConstructWithOfflineModelFile(path);
  OK(OH_NNCompilation_Build(compilation));
  OH_NNExecutor *executor = OH_NNExecutor_Construct(compilation);
  request asked = {.y = counting(SIDE, SIDE)};
  OK(OH_NNExecutor_SetOnRunDone(executor, on_done));
  submit(executor, counting(SIDE, SIDE), &asked, 2);
  sem_wait(&answered);
  OH_NNExecutor_Destroy(&executor);
  EXPECT(asked.code == OH_NN_TIMEOUT && asked.calls == 1);
  EXPECT(((float *)OH_NNTensor_GetDataBuffer(asked.y))[5] == 5);
  OK(OH_NNTensor_Destroy(&asked.y));
  OH_NNCompilation_Destroy(&compilation);
}

int main(int argc, char **argv) {
  EXPECT(argc == 3 && !sem_init(&answered, 0, 0));
  devices();
  descriptions();
  shared_memory();
  OH_NNCompilation *compilation = compile(argv[1]);
  destroyed_by_its_callback(compilation);
  OH_NNExecutor *executor = through_buffers(compilation);
  OH_NNCompilation_Destroy(&compilation);
  ports(executor);
  deprecated(executor);
  asynchronous(executor);

  compilation = OH_NNCompilation_ConstructForCache();
  OK(OH_NNCompilation_SetCache(compilation, argv[1], 1));
  executor = build_and_run(compilation);
  OH_NNExecutor_Destroy(&executor);
  timeout_during_a_run(argv[2]);
  puts("passed");
  return 0;
}
