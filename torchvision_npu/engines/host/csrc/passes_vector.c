/* The two resampling passes in AVX2 and in NEON. Both equal the plain passes of passes.c. */
#include <string.h>

#include "resample.h"

/* What a pass is compiled for, as far as these are constants. */
typedef struct {
    int pairs, bits;
    bool wide;
} Form;

#if defined(__x86_64__)
#include <immintrin.h>

typedef struct {
    __m256i high, low;
} Sums;

AVX2 INLINE Sums no_sums(Form form) { return (Sums){_mm256_setzero_si256(), _mm256_set1_epi32(1 << (form.bits - 1))}; }

AVX2 INLINE __m256i spread(const int16_t *two) {
    int32_t both;
    memcpy(&both, two, sizeof both);
    return _mm256_set1_epi32(both);
}

/* `samples` alternates between the pair's two inputs. */
AVX2 INLINE void accumulate(Sums *sums, __m256i samples, const WeightPair *pair, Form form) {
    if (form.wide) sums->high = _mm256_add_epi32(sums->high, _mm256_madd_epi16(samples, spread(pair->high)));
    sums->low = _mm256_add_epi32(sums->low, _mm256_madd_epi16(samples, spread(pair->low)));
}

AVX2 INLINE __m256i rounded(Sums sums, Form form) {
    if (!form.wide) return _mm256_srav_epi32(sums.low, _mm256_set1_epi32(form.bits));
    return _mm256_srai_epi32(_mm256_add_epi32(_mm256_slli_epi32(sums.high, 8), sums.low), form.bits);
}

AVX2 INLINE __m256i to_bytes(Sums a, Sums b, Sums c, Sums d, Form form) {
    return _mm256_packus_epi16(_mm256_packs_epi32(rounded(a, form), rounded(b, form)),
                               _mm256_packs_epi32(rounded(c, form), rounded(d, form)));
}

/* One output pixel of two rows, a row in each half of the vector. */
AVX2 INLINE Sums across(const uint32_t *upper, const uint32_t *lower, const Taps *taps, int x, Form form) {
    const int pairs = form.pairs;
    const __m256i first_two = _mm256_broadcastsi128_si256(
        _mm_setr_epi8(0, -1, 4, -1, 1, -1, 5, -1, 2, -1, 6, -1, 3, -1, 7, -1));
    const __m256i last_two = _mm256_broadcastsi128_si256(
        _mm_setr_epi8(8, -1, 12, -1, 9, -1, 13, -1, 10, -1, 14, -1, 11, -1, 15, -1));
    const WeightPair *weights = taps->weights + (size_t)x * pairs;
    upper += taps->start[x], lower += taps->start[x];
    Sums sums = no_sums(form);
    int pair = 0;
    for (; pair + 2 <= pairs; pair += 2) {
        __m256i four = _mm256_castsi128_si256(_mm_loadu_si128((const __m128i *)(upper + 2 * pair)));
        four = _mm256_inserti128_si256(four, _mm_loadu_si128((const __m128i *)(lower + 2 * pair)), 1);
        accumulate(&sums, _mm256_shuffle_epi8(four, first_two), weights + pair, form);
        accumulate(&sums, _mm256_shuffle_epi8(four, last_two), weights + pair + 1, form);
    }
    if (pair < pairs) {
        __m256i two = _mm256_blend_epi32(_mm256_castsi128_si256(_mm_loadl_epi64((const __m128i *)(upper + 2 * pair))),
                                         _mm256_broadcastq_epi64(_mm_loadl_epi64((const __m128i *)(lower + 2 * pair))),
                                         0xF0);
        accumulate(&sums, _mm256_shuffle_epi8(two, first_two), weights + pair, form);
    }
    return sums;
}

AVX2 INLINE int horizontal(const Picture *in, const Taps *taps, const Picture *out, Form form) {
    int columns = out->width & ~3;
    for (int y = 0; y < out->height; y += 2) {
        int next = y + 1 < out->height ? y + 1 : y;
        const uint32_t *upper = row_of(in, y), *lower = row_of(in, next);
        uint32_t *upper_out = row_of(out, y), *lower_out = row_of(out, next);
        for (int x = 0; x < columns; x += 4) {
            __m256i both = to_bytes(across(upper, lower, taps, x, form), across(upper, lower, taps, x + 1, form),
                                    across(upper, lower, taps, x + 2, form), across(upper, lower, taps, x + 3, form), form);
            _mm_storeu_si128((__m128i *)(upper_out + x), _mm256_castsi256_si128(both));
            _mm_storeu_si128((__m128i *)(lower_out + x), _mm256_extracti128_si256(both, 1));
        }
    }
    return columns;
}

AVX2 INLINE int vertical(const Picture *in, const Taps *taps, const Picture *out, Form form) {
    const __m256i zero = _mm256_setzero_si256();
    const ptrdiff_t stride = in->stride;
    const int pairs = form.pairs, width = (int)row_size(out);
    if (width < 32) return 0;
    for (int y = 0; y < out->height; y++) {
        const WeightPair *weights = taps->weights + (size_t)y * pairs;
        const uint8_t *top = bytes_of(in, taps->start[y]);
        uint8_t *row = bytes_of(out, y);
        for (int next = 0; next < width; next += 32) {
            int x = smaller(next, width - 32);
            Sums a = no_sums(form), b = a, c = a, d = a;
            for (int pair = 0; pair < pairs; pair++) {
                __m256i upper = _mm256_loadu_si256((const __m256i *)(top + 2 * pair * stride + x));
                __m256i lower = _mm256_loadu_si256((const __m256i *)(top + (2 * pair + 1) * stride + x));
                __m256i left = _mm256_unpacklo_epi8(upper, lower), right = _mm256_unpackhi_epi8(upper, lower);
                accumulate(&a, _mm256_unpacklo_epi8(left, zero), weights + pair, form);
                accumulate(&b, _mm256_unpackhi_epi8(left, zero), weights + pair, form);
                accumulate(&c, _mm256_unpacklo_epi8(right, zero), weights + pair, form);
                accumulate(&d, _mm256_unpackhi_epi8(right, zero), weights + pair, form);
            }
            _mm256_storeu_si256((__m256i *)(row + x), to_bytes(a, b, c, d, form));
        }
    }
    return width;
}

#define TARGET AVX2

#elif defined(__aarch64__)
#include <arm_neon.h>

typedef struct {
    int32x4_t high, low;
} Sums;

INLINE Sums no_sums(Form form) { return (Sums){vdupq_n_s32(0), vdupq_n_s32(1 << (form.bits - 1))}; }
INLINE int16x8_t widen(uint8x8_t bytes) { return vreinterpretq_s16_u16(vmovl_u8(bytes)); }

INLINE void accumulate(Sums *sums, int16x4_t first, int16x4_t second, const WeightPair *pair, Form form) {
    int16x4_t weights = vld1_s16((const int16_t *)pair);
    if (form.wide) sums->high = vmlal_lane_s16(vmlal_lane_s16(sums->high, first, weights, 0), second, weights, 1);
    sums->low = vmlal_lane_s16(vmlal_lane_s16(sums->low, first, weights, 2), second, weights, 3);
}

INLINE int16x4_t rounded(Sums sums, Form form) {
    int32x4_t total = form.wide ? vaddq_s32(vshlq_n_s32(sums.high, 8), sums.low) : sums.low;
    return vqmovn_s32(vshlq_s32(total, vdupq_n_s32(-form.bits)));
}

INLINE uint8x16_t to_bytes(Sums a, Sums b, Sums c, Sums d, Form form) {
    return vcombine_u8(vqmovun_s16(vcombine_s16(rounded(a, form), rounded(b, form))),
                       vqmovun_s16(vcombine_s16(rounded(c, form), rounded(d, form))));
}

INLINE Sums across(const uint32_t *row, const Taps *taps, int x, Form form) {
    const int pairs = form.pairs;
    Sums sums = no_sums(form);
    for (int pair = 0; pair < pairs; pair++) {
        int16x8_t two = widen(vld1_u8((const uint8_t *)(row + taps->start[x] + 2 * pair)));
        accumulate(&sums, vget_low_s16(two), vget_high_s16(two), taps->weights + (size_t)x * pairs + pair, form);
    }
    return sums;
}

INLINE int horizontal(const Picture *in, const Taps *taps, const Picture *out, Form form) {
    int columns = out->width & ~3;
    for (int y = 0; y < out->height; y++) {
        const uint32_t *row = row_of(in, y);
        uint32_t *result = row_of(out, y);
        for (int x = 0; x < columns; x += 4)
            vst1q_u8((uint8_t *)(result + x),
                     to_bytes(across(row, taps, x, form), across(row, taps, x + 1, form),
                              across(row, taps, x + 2, form), across(row, taps, x + 3, form), form));
    }
    return columns;
}

INLINE int vertical(const Picture *in, const Taps *taps, const Picture *out, Form form) {
    const ptrdiff_t stride = in->stride;
    const int pairs = form.pairs, width = (int)row_size(out);
    if (width < 16) return 0;
    for (int y = 0; y < out->height; y++) {
        const WeightPair *weights = taps->weights + (size_t)y * pairs;
        const uint8_t *top = bytes_of(in, taps->start[y]);
        uint8_t *row = bytes_of(out, y);
        for (int next = 0; next < width; next += 16) {
            int x = smaller(next, width - 16);
            Sums a = no_sums(form), b = a, c = a, d = a;
            for (int pair = 0; pair < pairs; pair++) {
                uint8x16_t upper = vld1q_u8(top + 2 * pair * stride + x);
                uint8x16_t lower = vld1q_u8(top + (2 * pair + 1) * stride + x);
                int16x8_t upper_left = widen(vget_low_u8(upper)), upper_right = widen(vget_high_u8(upper));
                int16x8_t lower_left = widen(vget_low_u8(lower)), lower_right = widen(vget_high_u8(lower));
                accumulate(&a, vget_low_s16(upper_left), vget_low_s16(lower_left), weights + pair, form);
                accumulate(&b, vget_high_s16(upper_left), vget_high_s16(lower_left), weights + pair, form);
                accumulate(&c, vget_low_s16(upper_right), vget_low_s16(lower_right), weights + pair, form);
                accumulate(&d, vget_high_s16(upper_right), vget_high_s16(lower_right), weights + pair, form);
            }
            vst1q_u8(row + x, to_bytes(a, b, c, d, form));
        }
    }
    return width;
}

#define TARGET

#else
#define horizontal(...) 0
#define vertical(...) 0
#define TARGET
#endif

/* A constant number of pairs lets the compiler unroll the innermost loop. */
#define RETURN_UNROLLED(pass, bits, wide)                                 \
    switch (taps.pairs) {                                                 \
    case 1: return pass(&in, &taps, &out, (Form){1, bits, wide});         \
    case 2: return pass(&in, &taps, &out, (Form){2, bits, wide});         \
    case 3: return pass(&in, &taps, &out, (Form){3, bits, wide});         \
    case 4: return pass(&in, &taps, &out, (Form){4, bits, wide});         \
    default: return pass(&in, &taps, &out, (Form){taps.pairs, bits, wide}); \
    }

/* Private copies stay in registers across the stores. */
TARGET int horizontal_vector_pass(const Picture *shared_in, const Taps *shared_taps, const Picture *shared_out) {
    const Picture in = *shared_in, out = *shared_out;
    const Taps taps = *shared_taps;
    RETURN_UNROLLED(horizontal, WIDE_BITS, true)
}

TARGET int vertical_vector_pass(const Picture *shared_in, const Taps *shared_taps, const Picture *shared_out) {
    const Picture in = *shared_in, out = *shared_out;
    const Taps taps = *shared_taps;
    if (taps.wide) RETURN_UNROLLED(vertical, WIDE_BITS, true)
    RETURN_UNROLLED(vertical, taps.bits, false)
}
