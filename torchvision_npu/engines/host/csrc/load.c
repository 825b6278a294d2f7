/* Reads pictures from arrays' memory. */
#include <string.h>

#include "picture.h"

#if defined(__x86_64__)
#include <immintrin.h>

/* Returns how many pixels it read. Each load takes in 8 bytes of the pixels after its own. */
AVX2 static ptrdiff_t add_spare_bytes(const uint8_t *row, ptrdiff_t count, uint8_t *out) {
    const __m256i across_halves = _mm256_setr_epi32(0, 1, 2, 2, 3, 4, 5, 5), spare = _mm256_set1_epi32((int)rgb(0, 0, 0));
    const __m256i within_halves =
        _mm256_broadcastsi128_si256(_mm_setr_epi8(0, 1, 2, -1, 3, 4, 5, -1, 6, 7, 8, -1, 9, 10, 11, -1));
    ptrdiff_t x = 0;
    for (; x + 11 <= count; x += 8) {
        __m256i pixels = _mm256_permutevar8x32_epi32(_mm256_loadu_si256((const __m256i *)(row + 3 * x)), across_halves);
        _mm256_storeu_si256((__m256i *)(out + 4 * x), _mm256_or_si256(_mm256_shuffle_epi8(pixels, within_halves), spare));
    }
    return x;
}
#else
#define add_spare_bytes(...) 0 /* the compiler finds NEON's interleaving loads and stores by itself */
#endif

INLINE void gather_row(const uint8_t *restrict from, ptrdiff_t across, ptrdiff_t channel, ptrdiff_t x, ptrdiff_t end,
                       uint8_t *restrict to) {
    for (; x < end; x++) {
        to[4 * x] = from[x * across], to[4 * x + 1] = from[x * across + channel];
        to[4 * x + 2] = from[x * across + 2 * channel], to[4 * x + 3] = 255;
    }
}

INLINE void load_pixels_body(const uint8_t *in, Strides strides, const Picture *out) {
    const ptrdiff_t end = out->width;
    for (int y = 0; y < out->height; y++) {
        const uint8_t *restrict from = in + y * strides.down;
        uint8_t *restrict to = bytes_of(out, y);
        if (out->depth == GRAY && strides.across == 1) memcpy(to, from, end);
        else if (out->depth == GRAY) for (ptrdiff_t x = 0; x < end; x++) to[x] = from[x * strides.across];
        else if (strides.across == 1) gather_row(from, 1, strides.channel, 0, end, to);
        else if (strides.across != 3 || strides.channel != 1) gather_row(from, strides.across, strides.channel, 0, end, to);
        else gather_row(from, 3, 1, vectors_enabled ? add_spare_bytes(from, end, to) : 0, end, to);
    }
}
VECTORISED(load_pixels, (const uint8_t *in, Strides strides, const Picture *out), (in, strides, out))
