/* Hashing, and reading and writing entries, for the cache of decoded pixels. docs/cache-format.md gives the format. */
#pragma once

#include "picture.h"

enum {
    BLOCK_SIZE = 1024,
    DIGEST_PASSES = 4,
    CHECKSUM_PASSES = 2,
    HASH_KEY_SIZE = DIGEST_PASSES * BLOCK_SIZE,
    BAND_ROWS = 8,
    HEADER_SIZE = 64,
};

INLINE size_t rounded_up_quotient(size_t size, size_t unit) { return (size + unit - 1) / unit; }

/* Writes DIGEST_PASSES 64-bit words for each block. */
void digest_blocks(const uint8_t *data, size_t size, const uint8_t *key, uint8_t *out);

/* A file of a header, a sum for each band, and dense rows of 1, 3 or 4 bytes for each pixel. */
typedef struct {
    const char *path;
    const uint8_t *header, *key;
    uint64_t salt;
    int width, height, pixel_size;
} Entry;

/* The band's number and the salt tie a sum to its place and its entry. */
uint64_t sum_band(const Entry *entry, int band, const uint8_t *data, size_t size);
/* Fills `out` from (left, top) on. False unless the header and the bands read are sound. */
bool read_entry(const Entry *entry, int left, int top, const Picture *out);
/* In place, so two writers of one entry write the same bytes. The file must exist. Returns 0 or an errno. */
int write_entry(const Entry *entry, const Picture *in, long long modified);
