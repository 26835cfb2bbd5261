/* SHA-256, as FIPS 180-4 defines it. The library may depend on nothing but libc. */
#include "core.h"

enum { BLOCK_BYTES = 64, ROUNDS = 64 };

/* The fractions of the square roots of the first 8 primes, and of the cube roots of 64. */
static const uint32_t initial_state[8] = {
    0x6a09e667, 0xbb67ae85, 0x3c6ef372, 0xa54ff53a, 0x510e527f, 0x9b05688c, 0x1f83d9ab, 0x5be0cd19,
};
static const uint32_t round_constants[ROUNDS] = {
    0x428a2f98, 0x71374491, 0xb5c0fbcf, 0xe9b5dba5, 0x3956c25b, 0x59f111f1, 0x923f82a4, 0xab1c5ed5,
    0xd807aa98, 0x12835b01, 0x243185be, 0x550c7dc3, 0x72be5d74, 0x80deb1fe, 0x9bdc06a7, 0xc19bf174,
    0xe49b69c1, 0xefbe4786, 0x0fc19dc6, 0x240ca1cc, 0x2de92c6f, 0x4a7484aa, 0x5cb0a9dc, 0x76f988da,
    0x983e5152, 0xa831c66d, 0xb00327c8, 0xbf597fc7, 0xc6e00bf3, 0xd5a79147, 0x06ca6351, 0x14292967,
    0x27b70a85, 0x2e1b2138, 0x4d2c6dfc, 0x53380d13, 0x650a7354, 0x766a0abb, 0x81c2c92e, 0x92722c85,
    0xa2bfe8a1, 0xa81a664b, 0xc24b8b70, 0xc76c51a3, 0xd192e819, 0xd6990624, 0xf40e3585, 0x106aa070,
    0x19a4c116, 0x1e376c08, 0x2748774c, 0x34b0bcb5, 0x391c0cb3, 0x4ed8aa4a, 0x5b9cca4f, 0x682e6ff3,
    0x748f82ee, 0x78a5636f, 0x84c87814, 0x8cc70208, 0x90befffa, 0xa4506ceb, 0xbef9a3f7, 0xc67178f2,
};

typedef struct hasher {
  uint32_t state[8];
  uint8_t pending[BLOCK_BYTES];
  uint64_t length;
} hasher;

static uint32_t rotate(uint32_t x, int bits) { return x >> bits | x << (32 - bits); }

static void compress(uint32_t state[8], const uint8_t *block) {
  uint32_t w[ROUNDS];
  memcpy(w, block, BLOCK_BYTES);
  for (int i = 0; i < 16; i++) w[i] = __builtin_bswap32(w[i]);
  for (int i = 16; i < ROUNDS; i++) {
    uint32_t early = rotate(w[i - 15], 7) ^ rotate(w[i - 15], 18) ^ w[i - 15] >> 3;
    uint32_t late = rotate(w[i - 2], 17) ^ rotate(w[i - 2], 19) ^ w[i - 2] >> 10;
    w[i] = w[i - 16] + early + w[i - 7] + late;
  }
  uint32_t a = state[0], b = state[1], c = state[2], d = state[3];
  uint32_t e = state[4], f = state[5], g = state[6], h = state[7];
  for (int i = 0; i < ROUNDS; i++) {
    uint32_t choice = (e & f) ^ (~e & g), majority = (a & b) ^ (a & c) ^ (b & c);
    uint32_t first = h + (rotate(e, 6) ^ rotate(e, 11) ^ rotate(e, 25)) + choice;
    first += round_constants[i] + w[i];
    uint32_t second = (rotate(a, 2) ^ rotate(a, 13) ^ rotate(a, 22)) + majority;
    h = g, g = f, f = e, e = d + first;
    d = c, c = b, b = a, a = first + second;
  }
  const uint32_t sums[8] = {a, b, c, d, e, f, g, h};
  for (int i = 0; i < 8; i++) state[i] += sums[i];
}

static void absorb(hasher *hash, const uint8_t *data, size_t size) {
  while (size) {
    size_t used = hash->length % BLOCK_BYTES;
    size_t taken = size < BLOCK_BYTES - used ? size : BLOCK_BYTES - used;
    memcpy(hash->pending + used, data, taken);
    if (used + taken == BLOCK_BYTES) compress(hash->state, hash->pending);
    hash->length += taken;
    data += taken;
    size -= taken;
  }
}

void nn_sha256(const nn_bytes *parts, size_t count, uint8_t digest[NN_DIGEST_BYTES]) {
  static const uint8_t padding[BLOCK_BYTES] = {0x80};
  hasher hash = {.length = 0};
  memcpy(hash.state, initial_state, sizeof hash.state);
  for (size_t i = 0; i < count; i++) absorb(&hash, parts[i].data, parts[i].size);
  uint64_t bits = __builtin_bswap64(8 * hash.length);
  absorb(&hash, padding, BLOCK_BYTES - (hash.length + sizeof bits) % BLOCK_BYTES);
  absorb(&hash, (const uint8_t *)&bits, sizeof bits);
  for (int i = 0; i < 8; i++) hash.state[i] = __builtin_bswap32(hash.state[i]);
  memcpy(digest, hash.state, NN_DIGEST_BYTES);
}
