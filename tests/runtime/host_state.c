/* Runs a model in a host with unusual settings: cgroups, and floating-point modes. */
#define _GNU_SOURCE
#undef NDEBUG
#include <assert.h>
#include <dlfcn.h>
#include <fenv.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "nnkiln.h"

/* The library's files come from a mock of the root folder, if there is one. */
FILE *fopen(const char *path, const char *mode) {
  FILE *(*real)(const char *, const char *) = dlsym(RTLD_NEXT, "fopen");
  char moved[8192];
  snprintf(moved, sizeof moved, "%s%s", getenv("MOCK_ROOT") ? getenv("MOCK_ROOT") : "", path);
  return real(moved, mode);
}

enum { ROWS = 5000, COUNT = 4 * ROWS };
static const nnkiln_model *model;
static float x[COUNT];

static void run(nnkiln_context *context, float *y) {
  assert(!model->set_input_shape(context, 0, (int64_t[]){ROWS, 4}, 2));
  assert(!model->run(context, &(nnkiln_input){x, sizeof x}, &(nnkiln_output){y, sizeof x}));
}

/* Rounding and traps are the host's again after a run, and change no result in it. */
static void check_float_modes(void) {
  static float usual[COUNT], found[COUNT];
  for (int i = 0; i < COUNT; i++) x[i] = i % 7 ? 0.1f * (float)i : 3e38f;
  nnkiln_context *alone, *team;
  assert(!model->create(1, &alone) && !model->create(3, &team));
  run(alone, usual);
  fesetround(FE_UPWARD);
  feenableexcept(FE_OVERFLOW | FE_INVALID);
  int traps = fegetexcept();
  run(team, found);
  volatile float one = 1, tiny = 1e-20f;
  assert(!memcmp(found, usual, sizeof x) && one + tiny > 1 && fegetexcept() == traps);
  fesetenv(FE_DFL_ENV);
#ifdef __x86_64__
  /* The workers have started, and must follow the caller in flushing tiny numbers. */
  for (int i = 0; i < COUNT; i++) x[i] = 1e-40f;
  for (int flushes = 1; flushes >= 0; flushes--) {
    __builtin_ia32_ldmxcsr(flushes ? 0x9fc0 : 0x1f80);
    for (int iteration = 0; iteration < 20; iteration++) {
      run(team, found);
      for (int i = 0; i < COUNT; i++) assert((found[i] == 0) == flushes);
    }
  }
#endif
  model->destroy(alone);
  model->destroy(team);
}

/* Prints the default thread count, and the status of holding a result of 128 MiB. */
static void show_limits(void) {
  nnkiln_executor pool;
  nnkiln_context *context;
  int64_t shape[] = {8 << 20, 4};
  nnkiln_input input = {calloc(128, 1 << 20), 128 << 20};
  assert(!model->create_pool(0, &pool) && !model->create(1, &context));
  assert(!model->set_input_shape(context, 0, shape, 2));
  printf("%d %d\n", pool.threads, model->run(context, &input, NULL));
  run(context, (float *)input.data);
}

int main(void) {
  model = nnkiln_get_model();
  if (getenv("MOCK_ROOT")) show_limits();
  else check_float_modes();
  return 0;
}
