/* Undoes PNG's row filters, and widens the pixels to Pillow's layout on the way.

   A pixel is predicted from its left, upper and upper-left neighbours, so one row cannot be vectorised. A diagonal
   can: a vector holds one pixel from each of four rows, each row one pixel behind the row above it. */
#include "formats.h"

enum { NONE, SUB, UP, AVERAGE, PAETH };

typedef struct {
    const uint8_t *in, *above;
    uint8_t *out;
    int filter;
} Row;

INLINE int depth_of(int channels) { return channels == 1 ? GRAY : RGBX; }

INLINE int predict(int filter, int left, int above, int corner) {
    if (filter != PAETH) return filter == SUB ? left : filter == UP ? above : filter == AVERAGE ? (left + above) / 2 : 0;
    const int to_left = abs(above - corner), to_above = abs(left - corner), to_corner = abs(left + above - 2 * corner);
    return to_left <= to_above && to_left <= to_corner ? left : to_above <= to_corner ? above : corner;
}

INLINE void unfilter_pixels(Row row, int channels, ptrdiff_t start, ptrdiff_t stop) {
    const int depth = depth_of(channels);
    for (ptrdiff_t x = start; x < stop; x++) {
        for (int c = 0; c < depth; c++) {
            const ptrdiff_t at = x * depth + c;
            const int guess = predict(row.filter, x ? row.out[at - depth] : 0, row.above[at], x ? row.above[at - depth] : 0);
            row.out[at] = c == channels && c == 3 ? 255 : (uint8_t)(row.in[x * channels + (channels == 2 ? c / 3 : c)] + guess);
        }
    }
}

#if defined(__x86_64__) || defined(__aarch64__)
typedef uint8_t Bytes __attribute__((vector_size(16)));
typedef uint32_t Pixels __attribute__((vector_size(16)));

#if defined(__x86_64__)
#include <immintrin.h>
#define VECTOR AVX2
#define BOTH(intrinsic, a, b) (Bytes) intrinsic((__m128i)(a), (__m128i)(b))
#define lower(a, b) BOTH(_mm_min_epu8, a, b)
#define higher(a, b) BOTH(_mm_max_epu8, a, b)
#define excess(a, b) BOTH(_mm_subs_epu8, a, b)
#define mean(a, b) (BOTH(_mm_avg_epu8, a, b) - (((a) ^ (b)) & 1))
#define shuffle(a, order) BOTH(_mm_shuffle_epi8, a, order)
#define zip_low(a, b) BOTH(_mm_unpacklo_epi32, a, b)
#define zip_high(a, b) BOTH(_mm_unpackhi_epi32, a, b)
#define shift_in(last_of, a) (Bytes) _mm_alignr_epi8((__m128i)(a), (__m128i)(last_of), 12)
#else
#include <arm_neon.h>
#define VECTOR
#define BOTH(intrinsic, type, a, b) (Bytes) intrinsic((type)(a), (type)(b))
#define lower(a, b) BOTH(vminq_u8, uint8x16_t, a, b)
#define higher(a, b) BOTH(vmaxq_u8, uint8x16_t, a, b)
#define excess(a, b) BOTH(vqsubq_u8, uint8x16_t, a, b)
#define mean(a, b) BOTH(vhaddq_u8, uint8x16_t, a, b)
#define shuffle(a, order) BOTH(vqtbl1q_u8, uint8x16_t, a, order)
#define zip_low(a, b) BOTH(vzip1q_u32, uint32x4_t, a, b)
#define zip_high(a, b) BOTH(vzip2q_u32, uint32x4_t, a, b)
#define shift_in(last_of, a) (Bytes) vextq_u8((uint8x16_t)(last_of), (uint8x16_t)(a), 12)
#endif

VECTOR INLINE Bytes all(uint32_t pixel) { return (Bytes)(Pixels){pixel, pixel, pixel, pixel}; }

VECTOR INLINE Bytes load_four(const uint8_t *from, int channels) {
    static const Bytes WIDEN[] = {{0, 0, 0, 0, 1, 1, 1, 1, 2, 2, 2, 2, 3, 3, 3, 3},
                                  {0, 0, 0, 1, 2, 2, 2, 3, 4, 4, 4, 5, 6, 6, 6, 7},
                                  {0, 1, 2, 2, 3, 4, 5, 5, 6, 7, 8, 8, 9, 10, 11, 11}};
    Bytes bytes;
    memcpy(&bytes, from, sizeof bytes);
    return channels == 4 ? bytes : shuffle(bytes, WIDEN[channels - 1]);
}

VECTOR INLINE void store_four(uint8_t *to, Bytes pixels, int channels) {
    if (channels == 1) pixels = shuffle(pixels, all(0x0C080400));
    if (channels == 3) pixels |= all(rgb(0, 0, 0));
    memcpy(to, &pixels, 4 * depth_of(channels));
}

VECTOR INLINE void transpose_four(Bytes v[4]) {
    const Bytes a = zip_low(v[0], v[2]), b = zip_low(v[1], v[3]), c = zip_high(v[0], v[2]), d = zip_high(v[1], v[3]);
    v[0] = zip_low(a, b), v[1] = zip_high(a, b), v[2] = zip_low(c, d), v[3] = zip_high(c, d);
}

/* A row whose filter does not look left. */
VECTOR INLINE void unfilter_alone(Row row, int channels, ptrdiff_t width) {
    const int depth = depth_of(channels), step = 16 / depth;
    const Bytes is_up = all(-(row.filter == UP));
    ptrdiff_t x = 0;
    for (; x + step <= width; x += step) {
        const int as = channels == 1 ? 4 : channels;
        store_four(row.out + x * depth, load_four(row.in + x * channels, as) + (load_four(row.above + x * depth, 4) & is_up), as);
    }
    unfilter_pixels(row, channels, x, width);
}

/* Row `r` is at pixel `x - r`. */
VECTOR INLINE void unfilter_diagonals(const Row rows[UNFILTER_ROWS], int channels, ptrdiff_t width) {
    const int depth = depth_of(channels);
    Pixels filters, lefts, corners;
    ptrdiff_t x = UNFILTER_ROWS;
    for (int r = 0; r < UNFILTER_ROWS; r++) {
        unfilter_pixels(rows[r], channels, 0, x - r);
        filters[r] = (uint32_t)rows[r].filter;
        lefts[r] = pixel_at(rows[r].out, x - r - 1, depth), corners[r] = pixel_at(rows[r].above, x - r - 1, depth);
    }
    const Bytes is_sub = (Bytes)(filters == SUB), is_up = (Bytes)(filters == UP);
    const Bytes is_average = (Bytes)(filters == AVERAGE), is_paeth = (Bytes)(filters == PAETH);
    Bytes left = (Bytes)lefts, corner = (Bytes)corners;
    for (; x + 4 <= width; x += 4) {
        Bytes v[4];
        UNROLLED for (int r = 0; r < 4; r++) v[r] = load_four(rows[r].in + (x - r) * channels, channels);
        transpose_four(v);
        UNROLLED for (int i = 0; i < 4; i++) {
            const Bytes above = shift_in(all(pixel_at(rows[0].above, x + i, depth)), left);
            /* Paeth's choice is the higher neighbour if it is at least twice as far from the corner as the lower one,
               the lower in the opposite case, and else the corner. So it fits in 8 bits. */
            const Bytes rise = excess(higher(left, above), corner), fall = excess(corner, lower(left, above));
            const Bytes move = (rise & (Bytes)(fall <= excess(rise, fall))) - (fall & (Bytes)(rise <= excess(fall, rise)));
            const Bytes guess = (left & is_sub) | (above & is_up) | (mean(left, above) & is_average) | (corner & is_paeth);
            left = v[i] = v[i] + guess + (move & is_paeth);
            corner = above;
        }
        transpose_four(v);
        UNROLLED for (int r = 0; r < 4; r++) store_four(rows[r].out + (x - r) * depth, v[r], channels);
    }
    for (int r = 0; r < UNFILTER_ROWS; r++) unfilter_pixels(rows[r], channels, x - r, width);
}

/* Returns how many of the `count` rows it did. */
VECTOR INLINE int unfilter_vectors_of(const Row *given, int count, int channels, int width) {
    if (given[0].filter == NONE || given[0].filter == UP) return unfilter_alone(given[0], channels, width), 1;
    if (count < UNFILTER_ROWS || width < UNFILTER_ROWS) return 0;
    const Row rows[] = {given[0], given[1], given[2], given[3]}; /* no store can change a copy */
    return unfilter_diagonals(rows, channels, width), UNFILTER_ROWS;
}

VECTOR static int unfilter_vectors(const Row *rows, int count, int channels, int width) {
    switch (channels) {
    case 1: return unfilter_vectors_of(rows, count, 1, width);
    case 2: return unfilter_vectors_of(rows, count, 2, width);
    case 3: return unfilter_vectors_of(rows, count, 3, width);
    default: return unfilter_vectors_of(rows, count, 4, width);
    }
}
#else
#define unfilter_vectors(...) 0
#endif

bool unfilter(const uint8_t *in, size_t stride, int channels, const Picture *out) {
    for (int y = 0; y < out->height; y++)
        if (in[y * stride] > PAETH) return false;
    uint8_t *zeros = calloc(out->width, out->depth);
    if (!zeros) return false;
    for (int y = 0, done; y < out->height; y += done) {
        const int count = smaller(UNFILTER_ROWS, out->height - y);
        Row rows[UNFILTER_ROWS];
        for (int r = 0; r < count; r++) {
            const uint8_t *line = in + (y + r) * stride;
            rows[r] = (Row){line + 1, y + r ? bytes_of(out, y + r - 1) : zeros, bytes_of(out, y + r), line[0]};
        }
        done = vectors_enabled ? unfilter_vectors(rows, count, channels, out->width) : 0;
        if (!done) unfilter_pixels(rows[0], channels, 0, out->width), done = 1;
    }
    free(zeros);
    return true;
}
