/* Affine and perspective maps with Pillow's results. */
#include <math.h>
#include <string.h>

#include "picture.h"

/* NaN fails every comparison, and so lies outside. */
INLINE bool is_inside(const Picture *in, double x, double y) { return x >= 0 && x < in->width && y >= 0 && y < in->height; }

/* Pillow has three ways to find the nearest pixel of an affine map, and they round differently.
   This one, by repeated addition, serves maps that do not turn and maps too large for the next. */
INLINE void warp_by_addition(const Picture *in, const double *m, uint32_t fill, const Picture *out, int depth) {
    double row_x = m[2] + m[1] * 0.5 + m[0] * 0.5, row_y = m[5] + m[4] * 0.5 + m[3] * 0.5;
    for (int y = 0; y < out->height; y++, row_x += m[1], row_y += m[4]) {
        uint8_t *to = bytes_of(out, y);
        double u = row_x, v = row_y;
        for (int x = 0; x < out->width; x++, u += m[0], v += m[3])
            put_pixel(to, x, is_inside(in, u, v) ? pixel_at(bytes_of(in, (int)v), (int)u, depth) : fill, depth);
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

INLINE void warp_in_fixed_point(const Picture *shared, const double *m, uint32_t fill, const Picture *out, int depth) {
    const Picture in = *shared;
    int64_t row_x = fixed(m[2] + m[0] * 0.5 + m[1] * 0.5), row_y = fixed(m[5] + m[3] * 0.5 + m[4] * 0.5);
    const int64_t du = fixed(m[0]), dv = fixed(m[3]);
    for (int y = 0; y < out->height; y++, row_x += fixed(m[1]), row_y += fixed(m[4])) {
        uint8_t *to = bytes_of(out, y);
        int64_t u = row_x, v = row_y;
        for (int x = 0, end = out->width; x < end; x++, u += du, v += dv) {
            bool inside = (uint64_t)(u >> 16) < (uint64_t)in.width && (uint64_t)(v >> 16) < (uint64_t)in.height;
            put_pixel(to, x, inside ? pixel_at(bytes_of(&in, (int)(v >> 16)), u >> 16, depth) : fill, depth);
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
#elif defined(__aarch64__)
#include <arm_neon.h>
INLINE Levels unpack(uint32_t pixel) { return (Levels)vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(pixel)))); }
INLINE uint32_t pack(Levels levels) {
    int16x4_t words = vqmovn_s32((int32x4_t)levels);
    return vget_lane_u32(vreinterpret_u32_u8(vqmovun_s16(vcombine_s16(words, words))), 0);
}
#else
INLINE Levels unpack(uint32_t pixel) { return (Levels){red(pixel), green(pixel), blue(pixel), 255}; }
INLINE uint32_t pack(Levels levels) {
    return rgb(clamp(levels[0], 0, 255), clamp(levels[1], 0, 255), clamp(levels[2], 0, 255));
}
#endif

#if defined(__clang__) || __GNUC__ >= 9
#define CONVERT(vector, type) __builtin_convertvector(vector, type)
#else
#define CONVERT(vector, type) ((type){(vector)[0], (vector)[1], (vector)[2], (vector)[3]})
#endif

/* Replaces `v[0]` by the curve through 1, 2 or 4 samples, at `t` past the one left of the middle. */
INLINE void interpolate(Channels *v, int taps, double t) {
    if (taps == 1) return;
    if (taps == 2) v[0] = v[0] + (v[1] - v[0]) * t;
    else v[0] = v[1] + t * ((v[2] - v[0]) + t * ((2 * (v[0] - v[1]) + v[2] - v[3]) + t * (v[1] - v[0] - v[2] + v[3])));
}

typedef struct {
    int x, y;
} Taps;

INLINE uint32_t sample(const Picture *in, int left, int top, double dx, double dy, Taps taps, bool near_edge) {
    Channels column[4];
    UNROLLED for (int j = 0; j < taps.y; j++) {
        const uint32_t *row = row_of(in, near_edge ? clamp(top + j, 0, in->height - 1) : top + j);
        Channels line[4];
        UNROLLED for (int i = 0; i < taps.x; i++) {
            Levels levels = unpack(row[near_edge ? clamp(left + i, 0, in->width - 1) : left + i]);
            line[i] = CONVERT(levels, Channels);
        }
        interpolate(line, taps.x, dx);
        column[j] = line[0];
    }
    interpolate(column, taps.y, dy);
    return pack(CONVERT(column[0], Levels));
}

enum { RUN = 64 };

/* Where a run of output pixels falls in the input: the pixel up and to the left, and the distance from it. */
typedef struct {
    int inside[RUN], left[RUN], top[RUN];
    double dx[RUN], dy[RUN];
} Positions;

/* In a loop of its own, which the compiler can vectorise. */
INLINE void locate(const Picture *in, const double *m, bool perspective, double shift, int first, int y, Positions *at) {
    const double width = in->width, height = in->height, cy = y + 0.5;
    for (int i = 0; i < RUN; i++) {
        double cx = first + i + 0.5, u = m[0] * cx + m[1] * cy + m[2], v = m[3] * cx + m[4] * cy + m[5];
        if (perspective) {
            double depth = m[6] * cx + m[7] * cy + 1;
            u /= depth, v /= depth;
        }
        double inside = (u >= 0) & (u < width) & (v >= 0) & (v < height) ? 1 : 0;
        u = inside != 0 ? u - shift : 0, v = inside != 0 ? v - shift : 0;
        double left = floor(u), top = floor(v);
        at->inside[i] = (int)inside, at->left[i] = (int)left, at->top[i] = (int)top;
        at->dx[i] = u - left, at->dy[i] = v - top;
    }
}

INLINE void sample_run(const Picture *in, const Positions *at, int count, Taps taps, uint32_t fill, uint32_t *to) {
    for (int i = 0; i < count; i++) {
        int left = at->left[i] - (taps.x - 1) / 2, top = at->top[i] - (taps.y - 1) / 2;
        bool near_edge = left < 0 || top < 0 || left + taps.x > in->width || top + taps.y > in->height;
        to[i] = !at->inside[i]         ? fill
                : taps.x * taps.y == 1 ? row_of(in, top)[left]
                : near_edge            ? sample(in, left, top, at->dx[i], at->dy[i], taps, true)
                                       : sample(in, left, top, at->dx[i], at->dy[i], taps, false);
    }
}

/* Whether an affine map moves that axis by whole pixels, as a shear does one. It then needs no interpolating. */
INLINE bool keeps_columns(const double *m) { return m[0] == 1 && m[1] == 0 && m[2] == floor(m[2]); }
INLINE bool keeps_rows(const double *m) { return m[3] == 0 && m[4] == 1 && m[5] == floor(m[5]); }

INLINE void warp_each_pixel_body(const Picture *shared, const double *matrix, bool perspective, int filter,
                                 uint32_t fill, const Picture *out) {
    const Picture in = *shared;
    const double shift = filter == NEAREST ? 0 : 0.5;
    double m[8];
    memcpy(m, matrix, sizeof m);
    const bool along_rows = !perspective && keeps_rows(m), along_columns = !perspective && keeps_columns(m);
    Positions at;
    for (int y = 0; y < out->height; y++) {
        for (int x = 0; x < out->width; x += RUN) {
            int count = clamp(out->width - x, 1, RUN);
            if (perspective) locate(&in, m, true, shift, x, y, &at);
            else locate(&in, m, false, shift, x, y, &at);
            uint32_t *to = row_of(out, y) + x;
            if (filter == BILINEAR && along_rows) sample_run(&in, &at, count, (Taps){2, 1}, fill, to);
            else if (filter == BILINEAR && along_columns) sample_run(&in, &at, count, (Taps){1, 2}, fill, to);
            else if (filter == BILINEAR) sample_run(&in, &at, count, (Taps){2, 2}, fill, to);
            else if (filter == BICUBIC && along_rows) sample_run(&in, &at, count, (Taps){4, 1}, fill, to);
            else if (filter == BICUBIC && along_columns) sample_run(&in, &at, count, (Taps){1, 4}, fill, to);
            else if (filter == BICUBIC) sample_run(&in, &at, count, (Taps){4, 4}, fill, to);
            else sample_run(&in, &at, count, (Taps){1, 1}, fill, to);
        }
    }
}
VECTORISED(warp_each_pixel,
           (const Picture *in, const double *m, bool perspective, int filter, uint32_t fill, const Picture *out),
           (in, m, perspective, filter, fill, out))

INLINE void warp_nearest(const Picture *in, const double *m, uint32_t fill, const Picture *out, int depth) {
    if ((m[1] != 0 || m[3] != 0) && fits_fixed_point(m, out)) warp_in_fixed_point(in, m, fill, out, depth);
    else warp_by_addition(in, m, fill, out, depth);
}

/* Channels side by side cost no more than one alone. */
static bool warp_gray_as_colour(const Picture *in, const double *m, bool perspective, int filter, uint8_t fill,
                                const Picture *out) {
    const Picture before = allocate_picture(in->width, in->height, RGBX), after = allocate_picture(out->width, out->height, RGBX);
    const bool allocated = before.bytes && after.bytes;
    if (allocated) {
        change_depth(in, &before);
        warp_each_pixel(&before, m, perspective, filter, rgb(fill, fill, fill), &after);
        change_depth(&after, out);
    }
    free(before.bytes), free(after.bytes);
    return allocated;
}

bool warp(const Picture *in, const double *matrix, bool perspective, int filter, uint32_t fill, const Picture *out) {
    const bool is_nearest = !perspective && (filter == NEAREST || (keeps_columns(matrix) && keeps_rows(matrix)));
    if (is_nearest && in->depth == GRAY) warp_nearest(in, matrix, fill, out, GRAY);
    else if (is_nearest) warp_nearest(in, matrix, fill, out, RGBX);
    else if (in->depth == GRAY) return warp_gray_as_colour(in, matrix, perspective, filter, (uint8_t)fill, out);
    else warp_each_pixel(in, matrix, perspective, filter, fill, out);
    return true;
}
