/* Runs a kernel on copies of its buffers that lie against pages which cannot be touched.
 * fences.py appends a call of `run_fenced` for each step of a model. */
#define _GNU_SOURCE
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#pragma GCC visibility push(hidden)

typedef int32_t kernel(void *const *, const int64_t *, void *, int64_t, int64_t);

enum use { READ, CREATE, UPDATE };
enum { FENCE = 1 << 20, MAX_ARRAYS = 256 };

typedef struct {
  int64_t bytes;
  enum use use;
  int first; /* the first position at which the step names this buffer */
} operand;

typedef struct {
  char *map, *data;
  size_t room, bytes;
} pen;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static sigjmp_buf escape;
static char *fault;
static bool at_end;
static pen scratch_arrays[MAX_ARRAYS];

static int64_t extent_min(int64_t a, int64_t b) { return a < b ? a : b; }
static int64_t extent_max(int64_t a, int64_t b) { return a > b ? a : b; }
static int64_t extent_div(int64_t a, int64_t b) { return b ? a / b - (a % b && (a ^ b) < 0) : 0; }
static int64_t extent_mod(int64_t a, int64_t b) { return b ? a - extent_div(a, b) * b : 0; }

/* As floats, the one kind of junk is NaN and the other is huge. */
static pen make_pen(size_t bytes) {
  size_t page = getpagesize(), room = (bytes + page - 1) / page * page;
  char *map = mmap(NULL, room + 2 * FENCE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (map == MAP_FAILED || mprotect(map + FENCE, room, PROT_READ | PROT_WRITE)) abort();
  memset(map + FENCE, at_end ? 0xFF : 0x7B, room);
  return (pen){map, map + FENCE + (at_end ? room - bytes : 0), room, bytes};
}

static void release(pen *pens, int count) {
  for (pen *p = pens; p < pens + count; p++) {
    if (p->map) munmap(p->map, p->room + 2 * FENCE);
    p->map = NULL;
  }
}

static void blame(const char *kind, const pen *pens, int count) {
  for (const pen *p = pens; p < pens + count; p++)
    if (p->map && fault >= p->map && fault < p->map + p->room + 2 * FENCE)
      fprintf(stderr, "byte %td of %s %td, which has %zu\n", fault - p->data, kind, p - pens,
              p->bytes);
}

int64_t fenced_scratch(int64_t number, int64_t bytes) {
  if (number >= MAX_ARRAYS) abort();
  if (!scratch_arrays[number].map) scratch_arrays[number] = make_pen(bytes);
  return (int64_t)scratch_arrays[number].data;
}

static void on_signal(int number, siginfo_t *details, void *unused) {
  fault = details->si_addr;
  siglongjmp(escape, number);
}

/* The later half of the tasks goes first, and each half gets new scratch. */
static int32_t run_halves(kernel *run, void *const *buffers, const int64_t *extents, void *trail,
                          int64_t tasks) {
  int32_t signal = sigsetjmp(escape, true);
  if (signal) return signal;
  int32_t status = run(buffers, extents, trail, tasks / 2, tasks);
  release(scratch_arrays, MAX_ARRAYS);
  return status || tasks < 2 ? status : run(buffers, extents, trail, 0, tasks / 2);
}

static int32_t run_on_copies(kernel *run, void *const *buffers, const int64_t *extents, void *trail,
                             int64_t tasks, const operand *operands, int count, bool keeps) {
  pen pens[count];
  void *copies[count];
  for (int i = 0; i < count; i++) {
    pens[i] = operands[i].first == i ? make_pen(operands[i].bytes) : (pen){0};
    copies[i] = pens[operands[i].first].data;
    if (pens[i].bytes && operands[i].use != CREATE) memcpy(copies[i], buffers[i], pens[i].bytes);
    if (pens[i].bytes && operands[i].use == READ)
      mprotect(pens[i].map + FENCE, pens[i].room, PROT_READ);
  }
  int32_t status = run_halves(run, copies, extents, trail, tasks);
  if (status) blame("buffer", pens, count), blame("scratch array", scratch_arrays, MAX_ARRAYS);
  for (int i = 0; i < count && keeps; i++)
    if (pens[i].bytes && operands[i].use != READ) memcpy(buffers[i], copies[i], pens[i].bytes);
  release(pens, count);
  release(scratch_arrays, MAX_ARRAYS);
  return status;
}

/* Runs with the fence before each buffer and then after it, or on every other `turn` the other way
 * round, and keeps the second result. Returns the number of the signal, if there was one. */
static int32_t run_fenced(kernel *run, void *const *buffers, const int64_t *extents, void *trail,
                          int64_t tasks, const operand *operands, int count, int turn) {
  static const int signals[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL};
  struct sigaction ours = {.sa_sigaction = on_signal, .sa_flags = SA_SIGINFO}, theirs[4];
  int32_t status = 0;
  pthread_mutex_lock(&lock);
  for (int i = 0; i < 4; i++) sigaction(signals[i], &ours, &theirs[i]);
  for (int side = 0; side < 2 && !status; side++) {
    at_end = (side + turn) % 2;
    status = run_on_copies(run, buffers, extents, trail, tasks, operands, count, side);
  }
  for (int i = 0; i < 4; i++) sigaction(signals[i], &theirs[i], NULL);
  pthread_mutex_unlock(&lock);
  return status;
}
