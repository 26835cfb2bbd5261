/* The types and single instructions that generated OpenCL kernels name. */
#pragma OPENCL FP_CONTRACT OFF

#define kiln_barrier() barrier(CLK_LOCAL_MEM_FENCE)
#define kiln_global_barrier() barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)
#define kiln_select(condition, a, b) ((condition) ? (a) : (b))
#define kiln_float32 as_float
#define kiln_bits_of_float32 as_uint
#define kiln_to_half(x) kiln_float16(kiln_bits_of_float16(x))

/* TVM prints a vector of scalars as a call. */
#define float4(a, b, c, d) (float4)(a, b, c, d)
#define int4(a, b, c, d) (int4)(a, b, c, d)

/* A device with no float16 arithmetic can still load and store it. */
static inline float kiln_float16(ushort bits) { return vload_half(0, (const half *)&bits); }

static inline ushort kiln_bits_of_float16(float x) {
  ushort bits;
  vstore_half_rte(x, 0, (half *)&bits);
  return bits;
}

/* A driver's a / b may be 2.5 ulp off, which a floor would magnify. An exact one stays. */
static inline float kiln_correct_quotient(float quotient, float a, float b) {
  float rest = fma(-quotient, b, a), nearer = quotient + rest / b;
  return fabs(fma(-nearer, b, a)) < fabs(rest) ? nearer : quotient;
}

#ifdef KILN_NO_FMA /* as on Adreno, where fma is a routine */
#define fmaf(a, b, c) ((a) * (b) + (c))
#else
#define fmaf fma
#endif
#define rintf rint
#define fabsf fabs
#define floorf floor
#define ceilf ceil
#define truncf trunc
#define sqrtf sqrt
#define copysignf copysign
#define exp2f exp2
#define exp10f exp10
#define log2f log2
#define log10f log10
#define log1pf log1p
#define powf pow
#define fmodf fmod
#define hypotf hypot
#define sinf sin
#define cosf cos
#define tanf tan
#define asinf asin
#define acosf acos
#define atanf atan
#define atan2f atan2
#define nextafterf nextafter
#define sinhf sinh
#define coshf cosh
#define asinhf asinh
#define acoshf acosh
#define atanhf atanh
