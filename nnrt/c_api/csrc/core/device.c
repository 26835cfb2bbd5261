/* OH_NNDevice. There is one, the CPU, under the id that it has in Python and in caches. */
#include "core.h"

OH_NN_ReturnCode OH_NNDevice_GetAllDevicesID(const size_t **allDevicesID, uint32_t *deviceCount) {
  static const size_t ids[] = {NN_CPU_ID};
  NN_NEED_EMPTY(allDevicesID);
  NN_NEED(deviceCount);
  *allDevicesID = ids;
  *deviceCount = sizeof ids / sizeof *ids;
  return OH_NN_SUCCESS;
}

OH_NN_ReturnCode OH_NNDevice_GetName(size_t deviceID, const char **name) {
  NN_NEED_EMPTY(name);
  NN_TRY(nn_check_device(deviceID, OH_NN_FAILED));
  /* Many programs look for one vendor's device by its name. */
  const char *chosen = getenv("NNKILN_DEVICE_NAME");
  *name = chosen && *chosen ? chosen : "cpu";
  return OH_NN_SUCCESS;
}

OH_NN_ReturnCode OH_NNDevice_GetType(size_t deviceID, OH_NN_DeviceType *deviceType) {
  NN_NEED(deviceType);
  NN_TRY(nn_check_device(deviceID, OH_NN_INVALID_PARAMETER)); /* as NNRt, unlike GetName */
  *deviceType = OH_NN_CPU;
  return OH_NN_SUCCESS;
}
