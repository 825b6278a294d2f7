/* Swaps rows and columns, a square of 16-byte vectors at a time. */
#include <string.h>

#include "picture.h"

#if defined(__x86_64__)
#include <emmintrin.h>
typedef __m128i Vector;
INLINE Vector zip_low(Vector a, Vector b, int depth) { return depth == GRAY ? _mm_unpacklo_epi8(a, b) : _mm_unpacklo_epi32(a, b); }
INLINE Vector zip_high(Vector a, Vector b, int depth) { return depth == GRAY ? _mm_unpackhi_epi8(a, b) : _mm_unpackhi_epi32(a, b); }
#define HAS_VECTORS
#elif defined(__aarch64__)
#include <arm_neon.h>
typedef uint32x4_t Vector;
INLINE Vector zip_low(Vector a, Vector b, int depth) {
    return depth == GRAY ? (Vector)vzip1q_u8((uint8x16_t)a, (uint8x16_t)b) : vzip1q_u32(a, b);
}
INLINE Vector zip_high(Vector a, Vector b, int depth) {
    return depth == GRAY ? (Vector)vzip2q_u8((uint8x16_t)a, (uint8x16_t)b) : vzip2q_u32(a, b);
}
#define HAS_VECTORS
#endif

#ifdef HAS_VECTORS
/* Interleaving the upper half of the rows with the lower, log2(side) times, transposes them. */
INLINE void transpose_square(const uint8_t *from, ptrdiff_t from_stride, uint8_t *to, ptrdiff_t to_stride, int depth) {
    const int side = 16 / depth, rounds = depth == GRAY ? 4 : 2;
    Vector rows[16], zipped[16];
    UNROLLED for (int i = 0; i < side; i++) memcpy(rows + i, from + i * from_stride, sizeof(Vector));
    UNROLLED for (int round = 0; round < rounds; round++) {
        UNROLLED for (int i = 0; i < side / 2; i++) {
            zipped[2 * i] = zip_low(rows[i], rows[i + side / 2], depth);
            zipped[2 * i + 1] = zip_high(rows[i], rows[i + side / 2], depth);
        }
        UNROLLED for (int i = 0; i < side; i++) rows[i] = zipped[i];
    }
    UNROLLED for (int i = 0; i < side; i++) memcpy(to + i * to_stride, rows + i, sizeof(Vector));
}
#endif

INLINE void transpose_pixels(const Picture in, const Picture out, int depth) {
#ifdef HAS_VECTORS
    const int side = 16 / depth, band = 64 / depth; /* a band of rows fills whole cache lines of the output */
    if (vectors_enabled && in.width >= side && in.height >= side) {
        for (int top = 0; top < in.height; top += band) {
            for (int left = 0; left < in.width; left += side) {
                int x = smaller(left, in.width - side); /* the last square overlaps the one before */
                for (int next = top; next < smaller(top + band, in.height); next += side) {
                    int y = smaller(next, in.height - side);
                    transpose_square(bytes_of(&in, y) + x * depth, in.stride, bytes_of(&out, x) + y * depth, out.stride, depth);
                }
            }
        }
        return;
    }
#endif
    for (int y = 0; y < out.height; y++)
        for (int x = 0; x < out.width; x++) memcpy(bytes_of(&out, y) + x * depth, bytes_of(&in, x) + y * depth, depth);
}

INLINE void transpose_body(const Picture *in, const Picture *out) {
    if (in->depth == GRAY) transpose_pixels(*in, *out, GRAY);
    else transpose_pixels(*in, *out, RGBX);
}
VECTORISED(transpose, (const Picture *in, const Picture *out), (in, out))
