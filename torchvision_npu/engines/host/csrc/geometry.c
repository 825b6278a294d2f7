/* Mirroring, padding and warping with Pillow's results. */
#include <math.h>
#include <string.h>

#include "picture.h"

INLINE void mirror_rows_body(const Picture *in, const Picture *out) {
    for (int y = 0; y < in->height; y++) {
        const uint32_t *restrict last = row_of(in, y) + in->width - 1;
        uint32_t *restrict to = row_of(out, y);
        for (ptrdiff_t x = 0, end = in->width; x < end; x++) to[x] = last[-x];
    }
}
VECTORISED(mirror_rows, (const Picture *in, const Picture *out), (in, out))

INLINE int padded_index(int index, int size, int mode) {
    if (mode != PAD_EDGE) {
        int repeats_edge = mode == PAD_SYMMETRIC;
        index = index < 0 ? -index - repeats_edge : index >= size ? 2 * (size - 1) - index + repeats_edge : index;
    }
    return clamp(index, 0, size - 1);
}

void pad(const Picture *in, int left, int top, int mode, uint32_t fill, const Picture *out) {
    for (int y = 0; y < out->height; y++) {
        const uint32_t *from = row_of(in, padded_index(y - top, in->height, mode));
        uint32_t *to = row_of(out, y);
        bool all_fill = mode == PAD_CONSTANT && (y < top || y >= top + in->height);
        for (int x = 0; x < out->width; x++) {
            if (x == left && !all_fill) {
                memcpy(to + x, from, in->width * sizeof(uint32_t));
                x += in->width - 1;
            } else {
                to[x] = mode == PAD_CONSTANT ? fill : from[padded_index(x - left, in->width, mode)];
            }
        }
    }
}

/* NaN fails every comparison, and so lies outside. */
INLINE bool is_inside(const Picture *in, double x, double y) { return x >= 0 && x < in->width && y >= 0 && y < in->height; }

/* Pillow has three ways to find the nearest pixel of an affine map, and they round differently.
   This one, by repeated addition, serves maps that do not turn and maps too large for the next. */
static void warp_by_addition(const Picture *in, const double *m, uint32_t fill, const Picture *out) {
    double row_x = m[2] + m[1] * 0.5 + m[0] * 0.5, row_y = m[5] + m[4] * 0.5 + m[3] * 0.5;
    for (int y = 0; y < out->height; y++, row_x += m[1], row_y += m[4]) {
        uint32_t *to = row_of(out, y);
        double u = row_x, v = row_y;
        for (int x = 0; x < out->width; x++, u += m[0], v += m[3])
            to[x] = is_inside(in, u, v) ? row_of(in, (int)v)[(int)u] : fill;
    }
}

static bool fits_fixed_point(const double *m, const Picture *out) {
    for (int corner = 0; corner < 4; corner++) {
        int x = corner & 1 ? out->width : 0, y = corner & 2 ? out->height : 0;
        if (!(fabs(x * m[0] + y * m[1] + m[2]) < 32768 && fabs(x * m[3] + y * m[4] + m[5]) < 32768)) return false;
    }
    return true;
}

INLINE int64_t fixed(double value) { return (int64_t)floor(value * 65536 + 0.5); }

static void warp_in_fixed_point(const Picture *shared, const double *m, uint32_t fill, const Picture *out) {
    const Picture in = *shared;
    int64_t row_x = fixed(m[2] + m[0] * 0.5 + m[1] * 0.5), row_y = fixed(m[5] + m[3] * 0.5 + m[4] * 0.5);
    const int64_t du = fixed(m[0]), dv = fixed(m[3]);
    for (int y = 0; y < out->height; y++, row_x += fixed(m[1]), row_y += fixed(m[4])) {
        uint32_t *to = row_of(out, y);
        int64_t u = row_x, v = row_y;
        for (int x = 0, end = out->width; x < end; x++, u += du, v += dv) {
            bool inside = (uint64_t)(u >> 16) < (uint64_t)in.width && (uint64_t)(v >> 16) < (uint64_t)in.height;
            to[x] = inside ? row_of(&in, (int)(v >> 16))[u >> 16] : fill;
        }
    }
}

/* A pixel's channels side by side. Vectors go by pointer or macro, since their calling convention varies. */
typedef double Channels __attribute__((vector_size(32)));
typedef int32_t Levels __attribute__((vector_size(16)));

#if defined(__x86_64__)
#include <emmintrin.h>
INLINE Levels unpack(uint32_t pixel) {
    const __m128i zero = _mm_setzero_si128();
    return (Levels)_mm_unpacklo_epi16(_mm_unpacklo_epi8(_mm_cvtsi32_si128((int)pixel), zero), zero);
}
INLINE uint32_t pack(Levels levels) {
    __m128i words = _mm_packs_epi32((__m128i)levels, (__m128i)levels);
    return (uint32_t)_mm_cvtsi128_si32(_mm_packus_epi16(words, words));
}
#else
INLINE Levels unpack(uint32_t pixel) { return (Levels){red(pixel), green(pixel), blue(pixel), 255}; }
INLINE uint32_t pack(Levels levels) {
    return rgb(clamp(levels[0], 0, 255), clamp(levels[1], 0, 255), clamp(levels[2], 0, 255));
}
#endif

/* Replaces `v[0]` by the curve through 2 or 4 samples, at `t` past the one left of the middle. */
INLINE void interpolate(Channels *v, int taps, double t) {
    if (taps == 2) v[0] = v[0] + (v[1] - v[0]) * t;
    else v[0] = v[1] + t * ((v[2] - v[0]) + t * ((2 * (v[0] - v[1]) + v[2] - v[3]) + t * (v[1] - v[0] - v[2] + v[3])));
}

INLINE uint32_t sample(const Picture *in, double u, double v, int taps) {
    u -= 0.5, v -= 0.5;
    int left = u < 0 ? -1 : (int)u, top = v < 0 ? -1 : (int)v, before = taps / 2 - 1;
    Channels column[4];
    for (int j = 0; j < taps; j++) {
        const uint32_t *row = row_of(in, clamp(top - before + j, 0, in->height - 1));
        Channels line[4];
        for (int i = 0; i < taps; i++) {
            Levels levels = unpack(row[clamp(left - before + i, 0, in->width - 1)]);
            line[i] = (Channels){levels[0], levels[1], levels[2], levels[3]};
        }
        interpolate(line, taps, u - left);
        column[j] = line[0];
    }
    interpolate(column, taps, v - top);
    return pack((Levels){(int)column[0][0], (int)column[0][1], (int)column[0][2], (int)column[0][3]});
}

INLINE void warp_each_pixel_body(const Picture *shared, const double *m, bool perspective, int filter, uint32_t fill,
                                 const Picture *out) {
    const Picture in = *shared;
    for (int y = 0; y < out->height; y++) {
        uint32_t *to = row_of(out, y);
        for (int x = 0, end = out->width; x < end; x++) {
            double cx = x + 0.5, cy = y + 0.5, u = m[0] * cx + m[1] * cy + m[2], v = m[3] * cx + m[4] * cy + m[5];
            if (perspective) {
                double depth = m[6] * cx + m[7] * cy + 1;
                u /= depth, v /= depth;
            }
            to[x] = !is_inside(&in, u, v) ? fill
                    : filter == BILINEAR  ? sample(&in, u, v, 2)
                    : filter == BICUBIC   ? sample(&in, u, v, 4)
                                          : row_of(&in, (int)v)[(int)u];
        }
    }
}
VECTORISED(warp_each_pixel,
           (const Picture *in, const double *m, bool perspective, int filter, uint32_t fill, const Picture *out),
           (in, m, perspective, filter, fill, out))

void warp(const Picture *in, const double *matrix, bool perspective, int filter, uint32_t fill, const Picture *out) {
    if (perspective || filter != NEAREST) warp_each_pixel(in, matrix, perspective, filter, fill, out);
    else if ((matrix[1] != 0 || matrix[3] != 0) && fits_fixed_point(matrix, out)) warp_in_fixed_point(in, matrix, fill, out);
    else warp_by_addition(in, matrix, fill, out);
}
