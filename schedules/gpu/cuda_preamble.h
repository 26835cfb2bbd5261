/* The types and single instructions that generated CUDA kernels name. It needs no header. */
#define int64_t long long
#define uint64_t unsigned long long
#define uint unsigned int
#define ushort unsigned short
#define uchar unsigned char

#define kiln_barrier __syncthreads
#define kiln_global_barrier __syncthreads
#define kiln_select(condition, a, b) ((condition) ? (a) : (b))
#define kiln_float32 __uint_as_float
#define kiln_float64 __longlong_as_double
#define kiln_bits_of_float32 __float_as_uint
#define kiln_bits_of_float64 __double_as_longlong
#define kiln_to_half(x) kiln_float16(kiln_bits_of_float16(x))
#define KILN_INLINE static __device__ __forceinline__

KILN_INLINE float kiln_float16(ushort bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}

KILN_INLINE ushort kiln_bits_of_float16(float x) {
  ushort bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
}

KILN_INLINE ushort kiln_bits_of_float16(double x) {
  ushort bits;
  asm("cvt.rn.f16.f64 %0, %1;" : "=h"(bits) : "d"(x));
  return bits;
}

/* Tensor cores take float16 in pairs, each of which travels as the bits of one float. */
KILN_INLINE float kiln_pair(float low, float high) {
  uint bits;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  return __uint_as_float(bits);
}

KILN_INLINE void kiln_mma(float &c0, float &c1, float &c2, float &c3, float a0, float a1, float a2,
                          float a3, float b0, float b1) {
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
               "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
               : "+f"(c0), "+f"(c1), "+f"(c2), "+f"(c3)
               : "r"(__float_as_uint(a0)), "r"(__float_as_uint(a1)), "r"(__float_as_uint(a2)),
                 "r"(__float_as_uint(a3)), "r"(__float_as_uint(b0)), "r"(__float_as_uint(b1)));
}
