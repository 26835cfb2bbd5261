#include <stddef.h>
#include <stdint.h>

typedef uint64_t half_line __attribute__((vector_size(32), aligned(1)));

/* Reads `streams` equal parts of the memory side by side, a cache line of each in turn. */
uint64_t read_memory(const char *memory, size_t bytes, size_t streams) {
    size_t part = bytes / streams;
    half_line low = {0}, high = {0};
    for (size_t offset = 0; offset + 64 <= part; offset += 64) {
        for (size_t stream = 0; stream < streams; stream++) {
            const half_line *line = (const half_line *)(memory + stream * part + offset);
            low ^= line[0];
            high ^= line[1];
        }
    }
    low ^= high;
    return low[0] ^ low[1] ^ low[2] ^ low[3];
}
