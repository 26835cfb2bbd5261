/* Kernels of the uniform signature, which stand in for the compiler's. */
#include <math.h>
#include <stdatomic.h>
#include <stdint.h>

#define KERNEL(name)                                                                       \
  int32_t name(void *const *buffers, const int64_t *extents, void *scratch, int64_t begin, \
               int64_t end)

enum { WIDTH = 4 };

/* A task is a row: y = x * w, by way of scratch memory. */
KERNEL(scale_rows) {
  const float *x = buffers[0], *w = buffers[1];
  float *y = buffers[2];
  volatile float *row = scratch;
  if ((uintptr_t)scratch % 64 || (uintptr_t)w % 64) return 1;
  for (int64_t i = begin; i < end; i++) {
    for (int j = 0; j < WIDTH; j++) row[j] = x[i * WIDTH + j] * w[j];
    for (int j = 0; j < WIDTH; j++) y[i * WIDTH + j] = row[j];
  }
  return 0;
}

KERNEL(add) {
  const float *a = buffers[0], *b = buffers[1];
  for (int64_t i = begin; i < end; i++) ((float *)buffers[2])[i] = a[i] + b[i];
  return 0;
}

KERNEL(hyperbolic_tangent) {
  for (int64_t i = begin; i < end; i++) ((float *)buffers[1])[i] = tanhf(((float *)buffers[0])[i]);
  return 0;
}

KERNEL(copy_bytes) {
  for (int64_t i = begin; i < end; i++) ((char *)buffers[1])[i] = ((char *)buffers[0])[i];
  return 0;
}

/* Adds one to each task's counter, and records the length of the range that it came in. */
KERNEL(count_calls) {
  for (int64_t i = begin; i < end; i++) {
    atomic_fetch_add((_Atomic int64_t *)buffers[0] + i, 1);
    ((int64_t *)buffers[1])[i] = end - begin;
  }
  return 0;
}

/* Each of two tasks waits for the other to start, so this returns only if two threads run it. */
KERNEL(meet) {
  _Atomic int64_t *arrived = buffers[0];
  atomic_fetch_add(arrived, 1);
  while (atomic_load(arrived) < 2) continue;
  return 0;
}

KERNEL(flag_if_first_is_set) {
  *(uint8_t *)buffers[1] = *(uint8_t *)buffers[0] != 0;
  return 0;
}

KERNEL(refuse) { return 7; }

KERNEL(nothing) { return 0; }
