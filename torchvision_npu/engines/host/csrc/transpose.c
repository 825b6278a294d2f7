/* Swaps rows and columns, a square of 16-byte vectors at a time. */
#include <string.h>

#include "picture.h"

/* A vector holds a row from each of SQUARES squares, which lie one below the other. */
#if defined(__x86_64__)
#include <immintrin.h>
#define TARGET AVX2
#define SQUARES 2
typedef __m256i Vector;
AVX2 INLINE Vector load(const uint8_t *row, ptrdiff_t to_next_square) {
    return _mm256_inserti128_si256(_mm256_castsi128_si256(_mm_loadu_si128((const __m128i *)row)),
                                   _mm_loadu_si128((const __m128i *)(row + to_next_square)), 1);
}
AVX2 INLINE void store(uint8_t *row, Vector values) { _mm256_storeu_si256((__m256i *)row, values); }
#define ZIP_LOW(a, b) (depth == GRAY ? _mm256_unpacklo_epi8(a, b) : _mm256_unpacklo_epi32(a, b))
#define ZIP_HIGH(a, b) (depth == GRAY ? _mm256_unpackhi_epi8(a, b) : _mm256_unpackhi_epi32(a, b))
#elif defined(__aarch64__)
#include <arm_neon.h>
#define TARGET
#define SQUARES 1
typedef uint8x16_t Vector;
#define load(row, to_next_square) vld1q_u8(row)
#define store vst1q_u8
#define ZIP_LOW(a, b) (depth == GRAY ? vzip1q_u8(a, b) : (Vector)vzip1q_u32((uint32x4_t)(a), (uint32x4_t)(b)))
#define ZIP_HIGH(a, b) (depth == GRAY ? vzip2q_u8(a, b) : (Vector)vzip2q_u32((uint32x4_t)(a), (uint32x4_t)(b)))
#endif

#ifdef SQUARES
/* Interleaving the upper half of the rows with the lower, log2(side) times, transposes them. */
TARGET INLINE void transpose_squares(const uint8_t *from, ptrdiff_t from_stride, uint8_t *to, ptrdiff_t to_stride, int depth) {
    const int side = 16 / depth, rounds = depth == GRAY ? 4 : 2;
    Vector rows[16], zipped[16];
    UNROLLED for (int i = 0; i < side; i++) rows[i] = load(from + i * from_stride, side * from_stride);
    UNROLLED for (int round = 0; round < rounds; round++) {
        UNROLLED for (int i = 0; i < side / 2; i++) {
            zipped[2 * i] = ZIP_LOW(rows[i], rows[i + side / 2]);
            zipped[2 * i + 1] = ZIP_HIGH(rows[i], rows[i + side / 2]);
        }
        UNROLLED for (int i = 0; i < side; i++) rows[i] = zipped[i];
    }
    UNROLLED for (int i = 0; i < side; i++) store(to + i * to_stride, rows[i]);
}

/* The last squares of a row or column overlap those before them. */
TARGET INLINE bool transpose_all(const Picture in, const Picture out, int depth) {
    const int width = 16 / depth, height = SQUARES * width;
    if (in.width < width || in.height < height) return false;
    for (int top = 0; top < in.height; top += height) {
        const ptrdiff_t y = smaller(top, in.height - height);
        for (int left = 0; left < in.width; left += width) {
            const ptrdiff_t x = smaller(left, in.width - width);
            transpose_squares(in.bytes + y * in.stride + x * depth, in.stride, out.bytes + x * out.stride + y * depth,
                              out.stride, depth);
        }
    }
    return true;
}

TARGET static bool transpose_with_vectors(const Picture *in, const Picture *out) {
    return in->depth == GRAY ? transpose_all(*in, *out, GRAY) : transpose_all(*in, *out, RGBX);
}
#else
#define transpose_with_vectors(...) false
#endif

INLINE void transpose_plainly(const Picture in, const Picture out, int depth) {
    for (int y = 0; y < out.height; y++)
        for (int x = 0; x < out.width; x++) memcpy(bytes_of(&out, y) + x * depth, bytes_of(&in, x) + y * depth, depth);
}

void transpose(const Picture *in, const Picture *out) {
    if (vectors_enabled && transpose_with_vectors(in, out)) return;
    if (in->depth == GRAY) transpose_plainly(*in, *out, GRAY);
    else transpose_plainly(*in, *out, RGBX);
}
