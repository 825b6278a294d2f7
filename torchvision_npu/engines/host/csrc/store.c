/* Writes pictures into tensors' memory, and the per-value arithmetic that goes with it. */
#include <string.h>

#include "picture.h"

#if defined(__x86_64__)
#include <immintrin.h>

/* Returns how many pixels it stored. Each store spills 8 bytes, which the next one covers. */
AVX2 static ptrdiff_t drop_spare_bytes(const uint8_t *row, ptrdiff_t count, uint8_t *out) {
    const __m256i within_halves =
        _mm256_broadcastsi128_si256(_mm_setr_epi8(0, 1, 2, 4, 5, 6, 8, 9, 10, 12, 13, 14, -1, -1, -1, -1));
    const __m256i across_halves = _mm256_setr_epi32(0, 1, 2, 4, 5, 6, 7, 7);
    ptrdiff_t x = 0;
    for (; x + 11 <= count; x += 8) {
        __m256i pixels = _mm256_shuffle_epi8(_mm256_loadu_si256((const __m256i *)(row + 4 * x)), within_halves);
        _mm256_storeu_si256((__m256i *)(out + 3 * x), _mm256_permutevar8x32_epi32(pixels, across_halves));
    }
    return x;
}
#else
#define drop_spare_bytes(...) 0 /* the compiler vectorises the plain loop for NEON */
#endif

void store_interleaved(const Picture *in, uint8_t *restrict out) {
    if (in->depth == GRAY) return store_pixels(in, out);
    for (int y = 0; y < in->height; y++, out += 3 * (size_t)in->width) {
        const uint8_t *restrict row = bytes_of(in, y);
        for (ptrdiff_t end = in->width, x = vectors_enabled ? drop_spare_bytes(row, end, out) : 0; x < end; x++)
            out[3 * x] = row[4 * x], out[3 * x + 1] = row[4 * x + 1], out[3 * x + 2] = row[4 * x + 2];
    }
}

INLINE void store_pixels_body(const Picture *in, uint8_t *out) {
    for (int y = 0; y < in->height; y++, out += row_size(in)) {
        const uint8_t *row = bytes_of(in, y);
        if (in->depth == GRAY) memmove(out, row, in->width);
        else if (row == out) for (ptrdiff_t x = 0, end = in->width; x < end; x++) put_pixel(out, x, pixel_at(out, x, RGBX) | rgb(0, 0, 0), RGBX);
        else for (ptrdiff_t x = 0, end = in->width; x < end; x++) put_pixel(out, x, pixel_at(row, x, RGBX) | rgb(0, 0, 0), RGBX);
    }
}
VECTORISED(store_pixels, (const Picture *in, uint8_t *out), (in, out))

INLINE void split_channels_body(const uint8_t *restrict row, ptrdiff_t count, uint8_t *restrict r, uint8_t *restrict g,
                                uint8_t *restrict b) {
    for (ptrdiff_t x = 0; x < count; x++) {
        uint32_t pixel;
        memcpy(&pixel, row + 4 * x, sizeof pixel);
        r[x] = (uint8_t)pixel, g[x] = (uint8_t)(pixel >> 8), b[x] = (uint8_t)(pixel >> 16);
    }
}
VECTORISED(split_channels, (const uint8_t *row, ptrdiff_t count, uint8_t *r, uint8_t *g, uint8_t *b),
           (row, count, r, g, b))

/* A batch is far larger than the cache, and a store that has to fetch its line stalls those after it. */
enum { LINE = 64, AHEAD = 28 * LINE };
#define LOOK_UP(type)                                                                                \
    do {                                                                                             \
        const type *restrict values = table;                                                         \
        type *restrict to = out;                                                                     \
        size_t i = 0;                                                                                \
        for (; i + LINE / sizeof(type) <= count; i += LINE / sizeof(type)) {                         \
            __builtin_prefetch((void *)((uintptr_t)(to + i) + AHEAD), 1);                            \
            UNROLLED for (size_t j = 0; j < LINE / sizeof(type); j++) to[i + j] = values[in[i + j]]; \
        }                                                                                            \
        for (; i < count; i++) to[i] = values[in[i]];                                                \
    } while (0)

__attribute__((optimize("no-tree-vectorize"))) /* gathers are no faster, and on some processors far slower */
void look_up(const uint8_t *restrict in, size_t count, const void *restrict table, int item_size, void *restrict out) {
    switch (item_size) {
    case 1: LOOK_UP(uint8_t); break;
    case 2: LOOK_UP(uint16_t); break;
    case 4: LOOK_UP(uint32_t); break;
    default: LOOK_UP(uint64_t);
    }
}

void store_planes(const Picture *in, const void *tables, int item_size, void *out) {
    enum { RUN = 512 };
    uint8_t run[3][RUN], *planes = out;
    const size_t plane = (size_t)in->width * in->height * item_size;
    if (in->depth == GRAY && !tables) return store_pixels(in, out);
    for (int y = 0; y < in->height; y++) {
        if (in->depth == GRAY) {
            look_up(bytes_of(in, y), in->width, tables, item_size, planes + (size_t)y * in->width * item_size);
            continue;
        }
        for (int x = 0; x < in->width; x += RUN) {
            const uint8_t *from = (const uint8_t *)(row_of(in, y) + x);
            uint8_t *to = planes + ((size_t)y * in->width + x) * item_size;
            int count = clamp(in->width - x, 1, RUN);
            if (!tables) {
                split_channels(from, count, to, to + plane, to + 2 * plane);
                continue;
            }
            split_channels(from, count, run[0], run[1], run[2]);
            for (int c = 0; c < 3; c++)
                look_up(run[c], count, (const uint8_t *)tables + c * 256 * item_size, item_size, to + c * plane);
        }
    }
}

INLINE void scale_bytes_body(const uint8_t *restrict in, size_t count, float factor, bool divides, float *restrict out) {
    if (divides) for (size_t i = 0; i < count; i++) out[i] = in[i] / factor;
    else for (size_t i = 0; i < count; i++) out[i] = in[i] * factor;
}
VECTORISED(scale_bytes, (const uint8_t *in, size_t count, float factor, bool divides, float *out),
           (in, count, factor, divides, out))

/* `out` may be `in`. A true division, as in torchvision: a reciprocal would differ in the last bit. */
INLINE void normalize_body(const float *in, size_t count, float mean, float std, float *out) {
#pragma GCC ivdep
    for (size_t i = 0; i < count; i++) out[i] = (in[i] - mean) / std;
}
VECTORISED(normalize, (const float *in, size_t count, float mean, float std, float *out), (in, count, mean, std, out))

INLINE void normalize_interleaved_body(const float *in, size_t count, const float *pairs, int channels, float *out) {
    enum { RUN = 96 }; /* whole vectors, and whole pixels of 1 to MOST_INTERLEAVED channels */
    float means[RUN], stds[RUN];
    for (int i = 0; i < RUN; i++) means[i] = pairs[i % channels * 2], stds[i] = pairs[i % channels * 2 + 1];
    for (size_t at = 0; at < count; at += RUN) {
        size_t length = count - at < RUN ? count - at : RUN;
#pragma GCC ivdep
        for (size_t i = 0; i < length; i++) out[at + i] = (in[at + i] - means[i]) / stds[i];
    }
}
VECTORISED(normalize_interleaved, (const float *in, size_t count, const float *pairs, int channels, float *out),
           (in, count, pairs, channels, out))
