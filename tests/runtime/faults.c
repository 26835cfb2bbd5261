/* Makes a chosen allocation of a library fail. It is linked with --wrap for each function here. */
#include <errno.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/mman.h>

static _Atomic int countdown, exhausted;

/* Fails the request with this number, counted from 1. Returns how far off the last one still was. */
int fail_request(int number) { return atomic_exchange(&countdown, number); }

/* While this is set, every request fails but those that `fail_request` is counting. */
void exhaust(int is_exhausted) { exhausted = is_exhausted; }

static int fails(void) { return countdown > 0 ? atomic_fetch_sub(&countdown, 1) == 1 : exhausted; }

void *__wrap_calloc(size_t count, size_t size) { return fails() ? NULL : calloc(count, size); }

int __wrap_posix_memalign(void **data, size_t alignment, size_t size) {
  return fails() ? ENOMEM : posix_memalign(data, alignment, size);
}

void *__wrap_mmap(void *at, size_t size, int protection, int flags, int file, off_t offset) {
  return fails() ? MAP_FAILED : mmap(at, size, protection, flags, file, offset);
}

int __wrap_pthread_create(pthread_t *thread, const pthread_attr_t *attributes,
                          void *start(void *), void *argument) {
  return fails() ? EAGAIN : pthread_create(thread, attributes, start, argument);
}
