/* What the baseline and the progressive decoder share: JPEG's bits and its Huffman codes. */
#pragma once

#include "picture.h"

/* A run that overshoots the block lands on its last coefficient, as in libjpeg. */
static const uint8_t ZIGZAG[64 + 16] = {
    0,  1,  8,  16, 9,  2,  3,  10, 17, 24, 32, 25, 18, 11, 4,  5,  12, 19, 26, 33, 40, 48, 41, 34, 27, 20, 13,
    6,  7,  14, 21, 28, 35, 42, 49, 56, 57, 50, 43, 36, 29, 22, 15, 23, 30, 37, 44, 51, 58, 59, 52, 45, 38, 31,
    39, 46, 53, 60, 61, 54, 47, 55, 62, 63, 63, 63, 63, 63, 63, 63, 63, 63, 63, 63, 63, 63, 63, 63, 63, 63};

typedef struct {
    const uint8_t *next;
    uint64_t buffer; /* unread bits, from the top */
    uint64_t count;
} Bits;

/* Copies the data up to the next marker without its stuffing, so that refilling needs no branch. Leaves `*file` after
   the marker. Returns the end of the copy, or NULL if there is no marker. */
static inline uint8_t *unstuff(const uint8_t **file, const uint8_t *file_end, uint8_t *to) {
    for (;;) {
        const uint8_t *mark = memchr(*file, 0xFF, file_end - *file);
        if (!mark || mark + 1 == file_end) return NULL;
        size_t length = mark - *file + (mark[1] == 0);
        memcpy(to, *file, length);
        to += length, *file = mark + 2;
        if (mark[1]) return to;
    }
}

/* Fills all 64 bits, and counts at least 56. */
INLINE void refill(Bits *bits) {
    uint64_t word;
    memcpy(&word, bits->next, sizeof word);
    bits->buffer |= __builtin_bswap64(word) >> bits->count;
    bits->next += (63 - bits->count) >> 3;
    bits->count |= 56;
}

INLINE void consume(Bits *bits, size_t count) { bits->buffer <<= count, bits->count -= count; }
INLINE size_t bits_before(const Bits *bits, size_t end, size_t mask) { return bits->buffer >> (-end & 63) & mask; }
/* A byte that is partly read counts as read. */
INLINE const uint8_t *first_unread(const Bits *bits) { return bits->next - bits->count / 8; }
INLINE int signed_value(unsigned raw, unsigned mask) { return (int)raw - (int)(mask & -(unsigned)(2 * raw <= mask)); }
INLINE bool ends_block(int symbol) { return !(symbol & 15) && symbol != 0xF0; }

/* A table as the file has it. Its codes must fit their lengths. */
typedef struct {
    const uint8_t *counts; /* of the codes of 1 to 16 bits */
    const uint8_t *symbols;
} Huffman;

typedef struct {
    uint8_t length, symbol; /* no length means that none was found */
} Code;

static inline void list_short_codes(Huffman table, int lookup_bits, Code *codes) {
    int filled = 0;
    for (int length = 1; length <= lookup_bits; length++)
        for (int i = 0; i < table.counts[length - 1]; i++, table.symbols++)
            for (int end = filled + (1 << (lookup_bits - length)); filled < end; filled++)
                codes[filled] = (Code){(uint8_t)length, *table.symbols};
    memset(codes + filled, 0, ((1 << lookup_bits) - filled) * sizeof(Code));
}

static inline Code find_code(Huffman table, uint64_t buffer) {
    unsigned first_code = 0;
    for (int length = 1; length <= 16; length++) {
        const unsigned rank = (unsigned)(buffer >> (64 - length)) - first_code, count = table.counts[length - 1];
        if (rank < count) return (Code){(uint8_t)length, table.symbols[rank]};
        first_code = (first_code + count) * 2, table.symbols += count;
    }
    return (Code){0};
}
