/* mma.sync.m16n8k16 in OpenCL C, with the fragment layout that the PTX manual gives. */
#define BOARD __local uint board[256 * 6]

static inline float kiln_pair(float low, float high) {
  return as_float(kiln_bits_of_float16(low) | (uint)kiln_bits_of_float16(high) << 16);
}

/* Each lane posts its four words of A and two of B. */
static float dot_of(__local uint *warp, int row, int column) {
  float sum = 0;
  for (int k = 0; k < 16; k++) {
    uint a = warp[(row % 8 * 4 + k % 8 / 2) * 6 + row / 8 + k / 8 * 2];
    uint b = warp[(column * 4 + k % 8 / 2) * 6 + 4 + k / 8];
    sum += kiln_float16(a >> k % 2 * 16) * kiln_float16(b >> k % 2 * 16);
  }
  return sum;
}

#define kiln_mma(c0, c1, c2, c3, a0, a1, a2, a3, b0, b1)                     \
  do {                                                                       \
    int thread = get_local_id(0), row = thread % 32 / 4, at = thread % 4 * 2; \
    __local uint *warp = board + thread / 32 * 32 * 6;                       \
    vstore4(as_uint4((float4)(a0, a1, a2, a3)), 0, board + thread * 6);      \
    vstore2(as_uint2((float2)(b0, b1)), 0, board + thread * 6 + 4);          \
    kiln_barrier();                                                          \
    c0 += dot_of(warp, row, at), c1 += dot_of(warp, row, at + 1);            \
    c2 += dot_of(warp, row + 8, at), c3 += dot_of(warp, row + 8, at + 1);    \
    kiln_barrier();                                                          \
  } while (0)
