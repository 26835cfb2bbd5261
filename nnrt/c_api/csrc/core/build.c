/* OH_NNCompilation_Build: the choice among an offline model, a cache and the compiler. */
#include "core.h"

#include <errno.h>
#include <limits.h>
#include <sys/stat.h>
#include <unistd.h>

#define CACHE_FILE "model.nnkiln-cache"
/* This machine's own cache, while the usual file is made for another target. */
#define HOST_CACHE_FILE "host.nnkiln-cache"

static nn_status check_settings(OH_NNCompilation *compilation, nn_why *why) {
  const nn_status invalid = OH_NN_INVALID_PARAMETER;
  if (compilation->image) return nn_explain(why, invalid, "it is already built; that is done once");
  if (compilation->record && !compilation->record->data)
    return nn_explain(why, invalid, "the model is not finished; call OH_NNModel_Finish first");
  if ((uint32_t)compilation->performance_mode > OH_NN_PERFORMANCE_EXTREME)
    return nn_explain(why, invalid, "the performance mode is %d; give an OH_NN_PerformanceMode",
                      (int)compilation->performance_mode);
  if ((uint32_t)compilation->priority > OH_NN_PRIORITY_HIGH)
    return nn_explain(why, invalid, "the priority is %d; give an OH_NN_Priority",
                      (int)compilation->priority);
  if (compilation->imported.data && compilation->cache_folder)
    return nn_explain(why, invalid, "there is both a cache's directory and a buffer; give one");
  if (compilation->threads) {
    char *end;
    long long count = strtoll(compilation->threads, &end, 10);
    if (end == compilation->threads || *end || count < 0 || count > INT32_MAX)
      return nn_explain(why, invalid, "nnkiln.threads is \"%s\"; give a count as text, like \"2\"",
                        compilation->threads);
    compilation->thread_count = (int32_t)count;
  }
  return OH_NN_SUCCESS;
}

/* NNRt answers FAILED to a file that is not the device's. */
static nn_status load_offline_model(OH_NNCompilation *compilation, nn_why *why) {
  const char *path = compilation->offline_path;
  nn_status status = path ? nn_load_file(path, &compilation->image, why)
                          : nn_load_bytes(compilation->offline_buffer, &compilation->image, why);
  if (status == OH_NN_INVALID_FILE) status = OH_NN_FAILED;
  return nn_blame(why, status, path ? path : "the offline model");
}

/* A cache without a digest was made in Python, and is trusted as NNRt trusts every cache. */
static nn_status load_cached(OH_NNCompilation *compilation, const nn_cache_label *found,
                             nn_bytes library, nn_why *why) {
  const nn_cache_label *wanted = &compilation->label;
  bool can_compare = compilation->record && found->has_digest;
  if (can_compare && memcmp(found->digest, wanted->digest, sizeof found->digest))
    return nn_explain(why, OH_NN_INVALID_FILE, "it was made from another model");
  NN_TRY(nn_load_bytes(library, &compilation->image, why));
  compilation->label = *found;
  return OH_NN_SUCCESS;
}

static nn_status load_imported(OH_NNCompilation *compilation, nn_why *why) {
  nn_cache_label found;
  nn_bytes library;
  nn_status status = nn_decode_cache(compilation->imported, &found, &library, why);
  if (!status) status = load_cached(compilation, &found, library, why);
  return nn_blame(why, status, "the imported cache");
}

/* Reads a cache of the version that was asked for. The caller unmaps `file` whatever the status. */
static nn_status read_cache(const char *path, uint32_t version, nn_bytes *file,
                            nn_cache_label *found, nn_bytes *library, nn_why *why) {
  int fd = nn_open(path);
  int error = fd >= 0 && nn_map(fd, file) ? 0 : errno;
  if (fd >= 0) close(fd);
  if (error)
    return nn_explain(why, error == ENOENT ? OH_NN_INVALID_PARAMETER : OH_NN_INVALID_FILE, "%s",
                      strerror(error));
  NN_TRY(nn_decode_cache(*file, found, library, why));
  if (found->version == version) return OH_NN_SUCCESS;
  bool is_newer = found->version > version;
  return nn_explain(why, is_newer ? OH_NN_OPERATION_FORBIDDEN : OH_NN_INVALID_PARAMETER,
                    "it has version %" PRIu32 ", which is %s than the %" PRIu32 " asked for",
                    found->version, is_newer ? "newer" : "older", version);
}

/* Saves the library if there is a path, and loads it if there is a place for it. */
static nn_status compile_model(const OH_NNCompilation *compilation, const char *target,
                               const char *path, nn_image **image, nn_why *why) {
  nn_bytes reply, library;
  nn_image *loaded = NULL;
  nn_status status = nn_run_compiler(compilation->record, target, &reply, &library, why);
  if (!status && image)
    status = nn_blame(why, nn_load_bytes(library, &loaded, why), "the compiler's library");
  if (!status && path) {
    uint8_t room[NN_MAX_CACHE_HEADER];
    if (!nn_publish(path, nn_encode_cache(&compilation->label, library, room), library))
      status = nn_explain(why, OH_NN_SAVE_CACHE_EXCEPTION,
                          "cannot write %s: %s; give a directory that can be written", path,
                          strerror(errno));
  }
  nn_unmap(reply);
  if (status) nn_release_image(loaded);
  else if (image) *image = loaded;
  return status;
}

/* Sees that `name` in the cache's directory is up to date, and loads it if it is to run here. */
static nn_status use_cache(OH_NNCompilation *compilation, const char *name, const char *target,
                           bool runs_here, nn_why *why) {
  char path[PATH_MAX];
  if (snprintf(path, sizeof path, "%s/%s", compilation->cache_folder, name) >= PATH_MAX)
    return nn_explain(why, OH_NN_INVALID_PATH, "the cache's path is too long");
  nn_bytes file = {0}, library = {0};
  nn_cache_label found = {0};
  nn_status status = read_cache(path, compilation->label.version, &file, &found, &library, why);
  if (!status && runs_here) status = load_cached(compilation, &found, library, why);
  nn_unmap(file);
  nn_blame(why, status, path);

  /* Only loading shows which target a cache is for, so another target's is always made anew. */
  bool is_stale = status ? status == OH_NN_INVALID_FILE || status == OH_NN_INVALID_PARAMETER
                         : !runs_here;
  if (!is_stale || !compilation->record) return status;
  nn_why stale = *why;
  nn_status compiled =
      compile_model(compilation, target, path, runs_here ? &compilation->image : NULL, why);
  if (status && compiled == OH_NN_UNSUPPORTED)
    return nn_explain(why, compiled, "%s; and %s", stale.text, why->text);
  return compiled;
}

/* A target's name may be followed by a processor and features: "aarch64 cortex-a76". */
static bool is_own_target(const char *target) {
  size_t length = strcspn(target, " ");
  return length == strlen(nn_own_target) && !strncmp(target, nn_own_target, length);
}

static nn_status build_model(OH_NNCompilation *compilation, nn_why *why) {
  const char *folder = compilation->cache_folder;
  const char *target = compilation->target ? compilation->target : getenv("NNKILN_TARGET");
  if (!target || !*target) target = nn_own_target;
  if (!folder && !compilation->record)
    return nn_explain(why, OH_NN_INVALID_PARAMETER, "there is no model and no cache; give one");
  if (!folder)
    return compile_model(compilation, is_own_target(target) ? target : nn_own_target, NULL,
                         &compilation->image, why);

  struct stat facts;
  if (stat(folder, &facts) || !S_ISDIR(facts.st_mode) || access(folder, X_OK))
    return nn_explain(why, OH_NN_INVALID_PARAMETER,
                      "the cache's path is \"%s\"; give a directory that exists and can be entered",
                      folder);
  if (is_own_target(target)) return use_cache(compilation, CACHE_FILE, target, true, why);
  if (compilation->record) NN_TRY(use_cache(compilation, CACHE_FILE, target, false, why));
  return use_cache(compilation, HOST_CACHE_FILE, nn_own_target, true, why);
}

static nn_status build(OH_NNCompilation *compilation, nn_why *why) {
  NN_TRY(check_settings(compilation, why));
  if (compilation->offline_path || compilation->offline_buffer.data)
    return load_offline_model(compilation, why);
  if (compilation->record) {
    nn_bytes record = {compilation->record->data, compilation->record->bytes};
    nn_sha256(&record, 1, compilation->label.digest);
    compilation->label.has_digest = true;
  }
  return compilation->imported.data ? load_imported(compilation, why)
                                    : build_model(compilation, why);
}

OH_NN_ReturnCode OH_NNCompilation_Build(OH_NNCompilation *compilation) {
  NN_NEED(compilation);
  NN_TRY(nn_check_device(compilation->device, OH_NN_FAILED));
  nn_why why = {""};
  nn_status status = build(compilation, &why);
  if (status) return nn_fail(status, "%s: %s", __func__, why.text);
  nn_release_record(compilation->record); /* which has a copy of the weights */
  compilation->record = NULL;
  return OH_NN_SUCCESS;
}
