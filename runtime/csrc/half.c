/* Conversions of float16 for RISC-V without Zfh, where LLVM's code calls these by name.
 *
 * TVM puts weak ones in every kernel, but those pass the half in an integer register, and the
 * calls pass it in a floating-point one.
 */
#include "runtime.h"

#if defined(__riscv) && defined(__FLT16_MAX__)
typedef union {
  _Float16 number;
  uint16_t bits;
} Half;

typedef union {
  float number;
  uint32_t bits;
} Single;

#pragma GCC visibility push(hidden)

float __extendhfsf2(_Float16 number) {
  uint32_t bits = (Half){.number = number}.bits;
  Single result = {.bits = (bits & 0x7fff) << 13};
  if ((bits & 0x7c00) == 0x7c00) result.bits |= 0x7f800000; /* an infinity or NaN */
  else result.number *= 0x1p112f; /* the difference of the biases; it also normalises */
  result.bits |= (bits & 0x8000) << 16;
  return result.number;
}

_Float16 __truncsfhf2(float number) {
  uint32_t bits = (Single){.number = number}.bits, half;
  Single size = {.bits = bits & 0x7fffffff};
  if (size.bits > 0x7f800000) half = 0x7e00 | (size.bits >> 13 & 0x1ff);
  else if (size.number >= 0x1p16f) half = 0x7c00;
  /* Floats from 0.5 are as far apart as subnormal halves, so this sum rounds as they must. */
  else if (size.number < 0x1p-14f) half = (Single){.number = size.number + 0.5f}.bits & 0x7ff;
  else half = (size.bits - (112u << 23) + 0xfff + (size.bits >> 13 & 1)) >> 13; /* ties to even */
  return (Half){.bits = (uint16_t)(half | (bits >> 16 & 0x8000))}.number;
}

#pragma GCC visibility pop
#endif
