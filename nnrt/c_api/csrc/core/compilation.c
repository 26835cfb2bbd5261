/* OH_NNCompilation, but for Build: its sources and its settings, which are only recorded. */
#include "core.h"

#include <errno.h>

static nn_status replace_text(char **place, const char *text, size_t limit) {
  char *copy = strndup(text, limit);
  if (!copy) return nn_out_of_memory();
  free(*place);
  *place = copy;
  return OH_NN_SUCCESS;
}

OH_NNCompilation *OH_NNCompilation_ConstructForCache(void) {
  return nn_allocate(1, sizeof(OH_NNCompilation));
}

OH_NNCompilation *OH_NNCompilation_Construct(const OH_NNModel *model) {
  NN_NEED_OR(NULL, model);
  OH_NNCompilation *compilation = nn_allocate(1, sizeof *compilation);
  if (!compilation) return NULL;
  compilation->record = ((const nn_model_head *)model)->record;
  atomic_fetch_add(&compilation->record->references, 1);
  return compilation;
}

OH_NNCompilation *OH_NNCompilation_ConstructWithOfflineModelFile(const char *modelPath) {
  NN_NEED_OR(NULL, modelPath);
  OH_NNCompilation *compilation = nn_allocate(1, sizeof *compilation);
  if (compilation && replace_text(&compilation->offline_path, modelPath, strlen(modelPath)))
    OH_NNCompilation_Destroy(&compilation);
  return compilation;
}

OH_NNCompilation *OH_NNCompilation_ConstructWithOfflineModelBuffer(const void *modelBuffer,
                                                                   size_t modelSize) {
  NN_NEED_OR(NULL, modelBuffer);
  NN_CHECK_OR(NULL, modelSize, "modelSize", "must not be 0");
  OH_NNCompilation *compilation = nn_allocate(1, sizeof *compilation);
  if (compilation) compilation->offline_buffer = (nn_bytes){modelBuffer, modelSize};
  return compilation;
}

OH_NN_ReturnCode OH_NNCompilation_ExportCacheToBuffer(OH_NNCompilation *compilation,
                                                      const void *buffer, size_t length,
                                                      size_t *modelSize) {
  NN_NEED(compilation);
  NN_NEED(buffer);
  NN_NEED_SOME(length);
  NN_NEED(modelSize);
  NN_CHECK_OR(OH_NN_INVALID_PARAMETER, compilation->image, "compilation", "must be built first");
  nn_bytes library;
  if (!nn_map(compilation->image->fd, &library))
    return nn_fail(OH_NN_MEMORY_ERROR, "cannot map the library: %s", strerror(errno));
  uint8_t room[NN_MAX_CACHE_HEADER];
  nn_bytes header = nn_encode_cache(&compilation->label, library, room);
  size_t needed = header.size + library.size;
  if (needed <= length) {
    memcpy((uint8_t *)buffer, header.data, header.size);
    memcpy((uint8_t *)buffer + header.size, library.data, library.size);
  }
  nn_unmap(library);
  *modelSize = needed;
  if (needed <= length) return OH_NN_SUCCESS;
  return nn_fail(OH_NN_INVALID_PARAMETER, "the buffer has %zu bytes, but the cache takes %zu",
                 length, needed);
}

OH_NN_ReturnCode OH_NNCompilation_ImportCacheFromBuffer(OH_NNCompilation *compilation,
                                                        const void *buffer, size_t modelSize) {
  NN_NEED(compilation);
  NN_NEED(buffer);
  NN_NEED_SOME(modelSize);
  compilation->imported = (nn_bytes){buffer, modelSize};
  return OH_NN_SUCCESS;
}

OH_NN_ReturnCode OH_NNCompilation_AddExtensionConfig(OH_NNCompilation *compilation,
                                                     const char *configName,
                                                     const void *configValue,
                                                     const size_t configValueSize) {
  NN_NEED(compilation);
  NN_NEED(configName);
  NN_NEED(configValue);
  NN_NEED_SOME(configValueSize);
  NN_CHECK_OR(OH_NN_INVALID_PARAMETER, *configName, "configName", "must not be empty");
  if (!strcmp(configName, "nnkiln.target"))
    return replace_text(&compilation->target, configValue, configValueSize);
  if (!strcmp(configName, "nnkiln.threads"))
    return replace_text(&compilation->threads, configValue, configValueSize);
  if (strncmp(configName, "nnkiln.", strlen("nnkiln."))) return OH_NN_SUCCESS;
  return nn_fail(OH_NN_INVALID_PARAMETER,
                 "there is no config \"%s\"; give nnkiln.target or nnkiln.threads", configName);
}

OH_NN_ReturnCode OH_NNCompilation_SetDevice(OH_NNCompilation *compilation, size_t deviceID) {
  NN_NEED(compilation);
  compilation->device = deviceID;
  return OH_NN_SUCCESS;
}

OH_NN_ReturnCode OH_NNCompilation_SetCache(OH_NNCompilation *compilation, const char *cachePath,
                                           uint32_t version) {
  NN_NEED(compilation);
  NN_NEED(cachePath);
  NN_TRY(replace_text(&compilation->cache_folder, cachePath, strlen(cachePath)));
  compilation->label.version = version;
  return OH_NN_SUCCESS;
}

OH_NN_ReturnCode OH_NNCompilation_SetPerformanceMode(OH_NNCompilation *compilation,
                                                     OH_NN_PerformanceMode performanceMode) {
  NN_NEED(compilation);
  compilation->performance_mode = performanceMode;
  return OH_NN_SUCCESS;
}

OH_NN_ReturnCode OH_NNCompilation_SetPriority(OH_NNCompilation *compilation,
                                              OH_NN_Priority priority) {
  NN_NEED(compilation);
  compilation->priority = priority;
  return OH_NN_SUCCESS;
}

OH_NN_ReturnCode OH_NNCompilation_EnableFloat16(OH_NNCompilation *compilation, bool enableFloat16) {
  NN_NEED(compilation);
  (void)enableFloat16; /* it is a permission, and on a CPU float32 stays float32 */
  return OH_NN_SUCCESS;
}

void OH_NNCompilation_Destroy(OH_NNCompilation **place) {
  if (!place || !*place) return;
  OH_NNCompilation *compilation = *place;
  nn_release_record(compilation->record);
  nn_release_image(compilation->image);
  free(compilation->offline_path);
  free(compilation->cache_folder);
  free(compilation->target);
  free(compilation->threads);
  free(compilation);
  *place = NULL;
}
