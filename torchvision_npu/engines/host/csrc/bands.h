/* Hashing, and reading bands of rows, for the cache of decoded pixels. docs/cache-format.md gives the format. */
#pragma once

#include "picture.h"

enum {
    BLOCK_SIZE = 1024,
    DIGEST_PASSES = 4,
    CHECKSUM_PASSES = 2,
    HASH_KEY_SIZE = DIGEST_PASSES * BLOCK_SIZE,
    BAND_ROWS = 8,
};

INLINE size_t rounded_up_quotient(size_t size, size_t unit) { return (size + unit - 1) / unit; }

/* Writes DIGEST_PASSES 64-bit words for each block. */
void digest_blocks(const uint8_t *data, size_t size, const uint8_t *key, uint8_t *out);

/* An entry's pixels: dense rows of 1, 3 or 4 bytes for each. */
typedef struct {
    int width, height, pixel_size;
    const uint8_t *key;
    uint64_t salt;
} Bands;

/* Writes a 64-bit word for each band. */
void sum_bands(const Bands *bands, const uint8_t *pixels, uint8_t *sums);

/* Fills `out` from (left, top) on, where the rows start at `offset` in the file.
   False if a band is missing, unreadable or not as its sum says, or if memory ran out. */
bool read_bands(const Bands *bands, int file, int64_t offset, const uint8_t *sums, int left, int top, const Picture *out);
