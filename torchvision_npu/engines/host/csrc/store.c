/* Writes pictures into their destinations, through tables if there are any. */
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
    if (in->depth == GRAY) return store_pixels(in, KEEP_SPARE, out);
    for (int y = 0; y < in->height; y++, out += 3 * (size_t)in->width) {
        const uint8_t *restrict row = bytes_of(in, y);
        for (ptrdiff_t end = in->width, x = vectors_enabled ? drop_spare_bytes(row, end, out) : 0; x < end; x++)
            out[3 * x] = row[4 * x], out[3 * x + 1] = row[4 * x + 1], out[3 * x + 2] = row[4 * x + 2];
    }
}

INLINE void store_pixels_body(const Picture *in, int spare, uint8_t *out) {
    const ptrdiff_t end = in->width;
    for (int y = 0; y < in->height; y++, out += row_size(in)) {
        const uint8_t *row = bytes_of(in, y);
        if (in->depth == GRAY || spare == KEEP_SPARE) {
            if (row != out) memmove(out, row, row_size(in));
            continue;
        }
#pragma GCC ivdep
        for (ptrdiff_t x = 0; x < end; x++) put_pixel(out, x, with_alpha(pixel_at(row, x, RGBX), spare), RGBX);
    }
}
VECTORISED(store_pixels, (const Picture *in, int spare, uint8_t *out), (in, spare, out))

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

INLINE void copy_values_body(const uint8_t *restrict in, ptrdiff_t in_step, ptrdiff_t count, int item_size,
                             uint8_t *restrict out, ptrdiff_t out_step) {
    /* The constants let the compiler vectorise. */
    if (item_size == 1 && in_step == RGBX && out_step == 1) for (ptrdiff_t x = 0; x < count; x++) out[x] = in[x * RGBX];
    else if (item_size == 1) for (ptrdiff_t x = 0; x < count; x++) out[x * out_step] = in[x * in_step];
    else for (ptrdiff_t x = 0; x < count; x++) memcpy(out + x * out_step, in + x * in_step, item_size);
}
VECTORISED(copy_values, (const uint8_t *in, ptrdiff_t in_step, ptrdiff_t count, int item_size, uint8_t *out, ptrdiff_t out_step),
           (in, in_step, count, item_size, out, out_step))

enum { RUN = 512 }; /* pixels at a time, so that their values stay in the processor's cache */

/* Of one channel. */
static void store_run(const uint8_t *in, ptrdiff_t step, int count, const uint8_t *table, const Array *out, uint8_t *to) {
    if (!table) return copy_values(in, step, count, 1, to, out->pixel);
    uint8_t gathered[RUN];
    uint64_t results[RUN];
    if (step != 1) copy_values(in, step, count, 1, gathered, 1), in = gathered;
    look_up(in, count, table, out->item_size, is_planar(out) ? to : (uint8_t *)results);
    if (!is_planar(out)) copy_values((uint8_t *)results, out->item_size, count, out->item_size, to, out->pixel);
}

void store_values(const Array *in, const uint8_t *tables, const Array *out) {
    const bool is_rgbx = in->channels == RGBX && is_interleaved(in) && out->channels == 3;
    const int rows = has_dense_rows(in) && has_dense_rows(out) ? 1 : in->height;
    const ptrdiff_t length = (ptrdiff_t)in->width * (in->height / rows), table_size = 256 * out->item_size;
    uint8_t split[3][RUN];
    for (int y = 0; y < rows; y++) {
        for (ptrdiff_t x = 0; x < length; x += RUN) {
            const uint8_t *from = in->bytes + y * in->row + x * in->pixel;
            uint8_t *to = out->bytes + y * out->row + x * out->pixel;
            const int count = length - x < RUN ? (int)(length - x) : RUN;
            if (is_rgbx && !tables && is_planar(out)) {
                split_channels(from, count, to, to + out->plane, to + 2 * out->plane);
                continue;
            }
            if (is_rgbx) split_channels(from, count, split[0], split[1], split[2]);
            for (int c = 0; c < out->channels; c++)
                store_run(is_rgbx ? split[c] : from + c * in->plane, is_rgbx ? 1 : in->pixel, count,
                          tables ? tables + c * table_size : NULL, out, to + c * out->plane);
        }
    }
}
