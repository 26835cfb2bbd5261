/* The stored form of a compilation, which docs/nnrt.md specifies and nnrt/cache.py also reads. */
#include "core.h"

enum { PLAIN_FORMAT = 1, FORMAT_WITH_DIGEST = 2 };

typedef struct cache_header {
  char magic[8];
  uint32_t format;
  uint32_t version;
  uint64_t device;
  uint64_t library_bytes;
  uint8_t checksum[NN_DIGEST_BYTES];
  uint8_t digest[NN_DIGEST_BYTES]; /* not in the plain format */
} cache_header;

_Static_assert(sizeof(cache_header) == NN_MAX_CACHE_HEADER, "the header has no padding");

static const char cache_magic[8] = {'N', 'N', 'K', 'C', 'A', 'C', 'H', 'E'};

static size_t header_bytes(const cache_header *header) {
  return header->format == PLAIN_FORMAT ? offsetof(cache_header, digest) : sizeof *header;
}

static void compute_checksum(const cache_header *header, nn_bytes library, uint8_t *checksum) {
  const nn_bytes parts[] = {
      {(const uint8_t *)header, offsetof(cache_header, checksum)},
      {header->digest, header_bytes(header) - offsetof(cache_header, digest)},
      library,
  };
  nn_sha256(parts, sizeof parts / sizeof *parts, checksum);
}

nn_status nn_decode_cache(nn_bytes cache, nn_cache_label *label, nn_bytes *library, nn_why *why) {
  cache_header header;
  if (cache.size < sizeof header || memcmp(cache.data, cache_magic, sizeof cache_magic))
    return nn_explain(why, OH_NN_INVALID_FILE, "it is not an nnkiln compilation cache");
  memcpy(&header, cache.data, sizeof header);
  if (header.format != PLAIN_FORMAT && header.format != FORMAT_WITH_DIGEST)
    return nn_explain(why, OH_NN_INVALID_FILE,
                      "it has format %" PRIu32 ", but this library reads formats 1 and 2",
                      header.format);
  *library = (nn_bytes){cache.data + header_bytes(&header), cache.size - header_bytes(&header)};
  if (library->size != header.library_bytes)
    return nn_explain(why, OH_NN_INVALID_FILE, "its library is %zu bytes, but should be %" PRIu64,
                      library->size, header.library_bytes);
  uint8_t checksum[NN_DIGEST_BYTES];
  compute_checksum(&header, *library, checksum);
  if (memcmp(checksum, header.checksum, sizeof checksum))
    return nn_explain(why, OH_NN_INVALID_FILE, "its checksum is wrong");
  if (header.device != NN_CPU_ID)
    return nn_explain(why, OH_NN_INVALID_FILE, "it is for device %" PRIu64 ", not the CPU",
                      header.device);
  label->version = header.version;
  label->has_digest = header.format == FORMAT_WITH_DIGEST;
  memcpy(label->digest, header.digest, sizeof header.digest);
  return OH_NN_SUCCESS;
}

nn_bytes nn_encode_cache(const nn_cache_label *label, nn_bytes library,
                         uint8_t encoded[NN_MAX_CACHE_HEADER]) {
  cache_header header = {
      .format = label->has_digest ? FORMAT_WITH_DIGEST : PLAIN_FORMAT,
      .version = label->version,
      .device = NN_CPU_ID,
      .library_bytes = library.size,
  };
  memcpy(header.magic, cache_magic, sizeof cache_magic);
  memcpy(header.digest, label->digest, sizeof header.digest);
  compute_checksum(&header, library, header.checksum);
  memcpy(encoded, &header, sizeof header);
  return (nn_bytes){encoded, header_bytes(&header)};
}
