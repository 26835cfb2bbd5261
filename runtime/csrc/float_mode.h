/* A thread's floating-point control register, which belongs to the program that loaded us. */
#ifndef NNKILN_FLOAT_MODE_H
#define NNKILN_FLOAT_MODE_H

#include <stdbool.h>
#include <stdint.h>

/* In the kernels' mode all rounding is to nearest, as their polynomials assume, and no exception
 * traps, as idle lanes may hold anything. Whether tiny numbers are flushed is the caller's choice.
 */
#if defined(__x86_64__)
enum {
  KILN_FLOAT_FLAGS = 0x003f,
  KILN_FLOAT_DEFAULT = 0x1f80,
  KILN_FLOAT_FLUSHING = 0x8040
};
static inline uint64_t kiln_float_state(void) { return __builtin_ia32_stmxcsr(); }
static inline void kiln_set_float_state(uint64_t state) { __builtin_ia32_ldmxcsr((unsigned)state); }
#elif defined(__aarch64__)
enum { KILN_FLOAT_FLAGS = 0, KILN_FLOAT_DEFAULT = 0, KILN_FLOAT_FLUSHING = 1 << 24 | 1 << 19 };
static inline uint64_t kiln_float_state(void) {
  uint64_t state;
  __asm__ volatile("mrs %0, fpcr" : "=r"(state));
  return state;
}
static inline void kiln_set_float_state(uint64_t state) {
  __asm__ volatile("msr fpcr, %0" : : "r"(state) : "memory");
}
#elif defined(__arm__)
enum {
  KILN_FLOAT_FLAGS = -(1 << 27) | 0x9f, /* the conditions, saturation and the exceptions */
  KILN_FLOAT_DEFAULT = 0,
  KILN_FLOAT_FLUSHING = 1 << 24
};
static inline uint64_t kiln_float_state(void) {
  uint32_t state;
  __asm__ volatile("vmrs %0, fpscr" : "=r"(state));
  return state;
}
static inline void kiln_set_float_state(uint64_t state) {
  __asm__ volatile("vmsr fpscr, %0" : : "r"((uint32_t)state) : "memory");
}
#elif defined(__riscv)
enum { KILN_FLOAT_FLAGS = 0, KILN_FLOAT_DEFAULT = 0, KILN_FLOAT_FLUSHING = 0 };
static inline uint64_t kiln_float_state(void) {
  uint64_t state;
  __asm__ volatile("frrm %0" : "=r"(state));
  return state;
}
static inline void kiln_set_float_state(uint64_t state) {
  __asm__ volatile("fsrm %0" : : "r"(state) : "memory");
}
#endif

static inline uint64_t kiln_kernel_float_mode(void) {
  return (kiln_float_state() & KILN_FLOAT_FLUSHING) | KILN_FLOAT_DEFAULT;
}

/* Reading the register is cheap and writing it is not, so a thread already in `mode` does not. */
static inline bool kiln_is_in_float_mode(uint64_t state, uint64_t mode) {
  return (state & ~(uint64_t)KILN_FLOAT_FLAGS) == mode;
}

#endif
