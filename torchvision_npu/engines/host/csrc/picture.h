/* The kernels' pixel formats, and their declarations. Nothing here knows about Python. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "pixels are read as little-endian words"
#endif

/* A pixel's size in bytes: one value, or red, green, blue and a spare byte, which may hold alpha. */
enum { GRAY = 1, RGBX = 4 };

/* A crop or a vertical flip is only a view. */
typedef struct {
    uint8_t *bytes;
    int width, height, depth;
    ptrdiff_t stride; /* in bytes; negative when flipped */
} Picture;

/* One image of a tensor, or a destination. Strides are in bytes, and may be negative. */
typedef struct {
    uint8_t *bytes;
    int item_size, channels, height, width;
    ptrdiff_t plane, row, pixel;
} Array;

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

INLINE Picture dense(void *bytes, int width, int height, int depth) {
    return (Picture){bytes, width, height, depth, (ptrdiff_t)width * depth};
}
/* The caller checks and frees `bytes`. */
INLINE Picture allocate_picture(int width, int height, int depth) {
    return dense(malloc((size_t)width * height * depth), width, height, depth);
}
INLINE ptrdiff_t row_size(const Picture *picture) { return (ptrdiff_t)picture->width * picture->depth; }
INLINE uint8_t *bytes_of(const Picture *picture, int y) { return picture->bytes + y * picture->stride; }
INLINE uint32_t *row_of(const Picture *picture, int y) { return (uint32_t *)bytes_of(picture, y); }
INLINE Picture part_of(const Picture *picture, int left, int top, int width, int height) {
    return (Picture){bytes_of(picture, top) + (ptrdiff_t)left * picture->depth, width, height, picture->depth, picture->stride};
}
INLINE Picture upside_down(const Picture *picture) {
    return (Picture){bytes_of(picture, picture->height - 1), picture->width, picture->height, picture->depth, -picture->stride};
}
INLINE bool is_planar(const Array *array) { return array->pixel == array->item_size; }
INLINE bool is_interleaved(const Array *array) {
    return array->pixel == array->channels * array->item_size && (array->channels == 1 || array->plane == array->item_size);
}
INLINE bool has_dense_rows(const Array *array) { return array->row == array->width * array->pixel; }
INLINE uint32_t pixel_at(const uint8_t *row, ptrdiff_t x, int depth) {
    uint32_t pixel = 0;
    memcpy(&pixel, row + x * depth, depth);
    return pixel;
}
INLINE void put_pixel(uint8_t *row, ptrdiff_t x, uint32_t pixel, int depth) { memcpy(row + x * depth, &pixel, depth); }
INLINE int smaller(int a, int b) { return a < b ? a : b; }
INLINE int larger(int a, int b) { return a > b ? a : b; }
INLINE int red(uint32_t pixel) { return pixel & 255; }
INLINE int green(uint32_t pixel) { return (pixel >> 8) & 255; }
INLINE int blue(uint32_t pixel) { return (pixel >> 16) & 255; }
INLINE int alpha(uint32_t pixel) { return pixel >> 24; } /* or the spare byte */
INLINE uint32_t with_alpha(uint32_t color, uint32_t alpha) { return (color & 0x00FFFFFFu) | alpha << 24; }
INLINE uint32_t rgb(int r, int g, int b) { return (uint32_t)(r | g << 8 | b << 16) | 0xFF000000u; }
INLINE int luma(uint32_t pixel) { return (red(pixel) * 19595 + green(pixel) * 38470 + blue(pixel) * 7471 + 32768) >> 16; }
INLINE int clamp(int value, int low, int high) { return value < low ? low : value > high ? high : value; }

/* A mask, not `?:`, which the compiler turns into branches that it then cannot vectorise. */
INLINE int pick(int condition, int yes, int no) { return no ^ ((yes ^ no) & -condition); }

/* Fills `out` from `in`, both RGBX. */
#define FOR_EACH_PIXEL(expression)                     \
    for (int y = 0; y < in->height; y++) {             \
        const uint32_t *restrict from = row_of(in, y); \
        uint32_t *restrict to = row_of(out, y);        \
        for (int x = 0, end = in->width; x < end; x++) { \
            uint32_t pixel = from[x];                  \
            to[x] = (expression);                      \
        }                                              \
    }

/* Pillow's blend: single precision, truncated. */
INLINE int blend(int base, int value, float factor) {
    float mixed = (float)base + factor * (float)(value - base);
    mixed = mixed > 0.0f ? mixed : 0.0f;
    return (int)(mixed < 255.0f ? mixed : 255.0f);
}

/* vectors.c: true when the AVX2 or NEON paths run. Turning them off leaves the plain C reference. */
extern bool vectors_enabled;
const char *use_vectors(bool wanted);

/* Defines `name` from the inline `name##_body`, compiled once for each instruction set.
   On aarch64 NEON is part of the baseline, so the compiler vectorises the only copy. */
#if defined(__x86_64__)
#define AVX2 __attribute__((target("avx2,bmi,bmi2")))
#define VECTORISED(name, parameters, arguments)                         \
    AVX2 static void name##_avx2 parameters { name##_body arguments; } \
    void name parameters {                                              \
        if (vectors_enabled) name##_avx2 arguments;                     \
        else name##_body arguments;                                     \
    }
#else
#define VECTORISED(name, parameters, arguments) \
    void name parameters { name##_body arguments; }
#endif

/* Functions that return bool give false when memory ran out. `out` is dense, and never overlaps `in`. */

/* resample.c. Filters carry Pillow's numbers. */
enum { NEAREST, LANCZOS, BILINEAR, BICUBIC, BOX, HAMMING, FILTER_COUNT };

/* One direction of a resize that maps [origin, origin + extent) of `in_size` pixels to `out_size`,
   of which only `count` from `first` on are wanted. */
typedef struct {
    int in_size;
    double origin, extent;
    int out_size, first, count;
} Axis;

void needed_span(const Axis *axis, int filter, int *start, int *stop);
/* `in` holds exactly the needed spans of both axes. With `premultiplies`, it is RGBX and the filter not NEAREST. */
bool resample(const Picture *in, const Axis *x, const Axis *y, int filter, bool vertical_first, bool mirror,
              bool premultiplies, const Picture *out);

/* reduce.c. `premultiplies` needs RGBX. */
#define LARGEST_BLOCK 256 /* in pixels, whose sum then fits 16 bits */
bool reduce(const Picture *in, int across, int down, bool premultiplies, const Picture *out);
/* For RGBX. Pillow averages the spare byte only in the smaller blocks at the edges. */
void clear_spare_of_whole_blocks(const Picture *in, int across, int down, const Picture *out);

/* alpha.c, of RGBX. */
enum { PREMULTIPLY, UNPREMULTIPLY, UNPREMULTIPLY_GRAY, MAKE_OPAQUE, SPREAD_GRAY, MAKE_GRAY, CONVERSION_COUNT };
void convert_alpha(const Picture *in, int conversion, const Picture *out);
void composite_on(const Picture *in, uint32_t base, const Picture *out); /* one colour, with its alpha */
void take_band(const Picture *in, int band, const Picture *out); /* to GRAY */

/* tensor_resize.c. A tensor's images, or its planes, where a pixel's depth is its 1 or 3 channels. */
typedef struct {
    Picture first;
    ptrdiff_t count, spacing;
} Planes;

typedef struct {
    bool single; /* through single precision, and not with 16-bit weights */
    bool fused;  /* multiplies and adds with one rounding */
    int group;   /* if not 0, whole groups of this many products are rounded even so, as in a vectorised loop */
    bool unrounded; /* with `single`: each four bytes of the output hold a float, so that a check sees every bit */
} Arithmetic;

bool resize_tensor(const Planes *in, int filter, Arithmetic arithmetic, const Planes *out);

/* tensor_color.c, of RGBX. */
typedef struct {
    float weight, gray_weight;
    float gray; /* if negative, each pixel's own */
    bool fused;
} Mix;

void list_grays(const Picture *in, bool fused, float *out);
void mix_with_gray(const Picture *in, Mix mix, const Picture *out);
void shift_hue(const Picture *in, float shift, const Picture *out);

/* color.c. Tables hold 256 entries for each of a pixel's four bytes. A gray picture uses the first. */
void change_depth(const Picture *in, const Picture *out); /* from GRAY to RGBX, or back by luma */
void map_values(const Picture *in, const uint8_t *tables, const Picture *out);
void blend_tables(int base, int spare_base, float factor, uint8_t *tables);
void count_values(const Picture *in, int64_t counts[3][256]);
void stretch_tables(const Picture *in, uint8_t *tables);
void equalize_tables(const Picture *in, uint8_t *tables);
void sum_luma(const Picture *in, uint64_t *sum);
void saturate(const Picture *in, float factor, const Picture *out); /* of RGBX */
void turn_hue(const Picture *in, int shift, const Picture *out);    /* of RGBX */

/* blur.c. The kernel must pass `is_blur_kernel`, and half of each of its sides be less than the picture's. */
typedef struct {
    const float *weights; /* row by row */
    int width, height;
} BlurKernel;

bool is_blur_kernel(const BlurKernel *kernel); /* its sides are odd, and its weights not negative and 1 in all */
bool blur(const Picture *in, const BlurKernel *kernel, const Picture *out);

/* filter.c */
void sharpen(const Picture *in, float factor, const Picture *out);

/* box_blur.c. The sigmas are the radii of Pillow's GaussianBlur. */
#define LARGEST_SIGMA 1000000
bool box_blur(const Picture *in, float x_sigma, float y_sigma, const Picture *out);

/* transpose.c */
void transpose(const Picture *in, const Picture *out);

/* geometry.c */
enum { PAD_CONSTANT, PAD_EDGE, PAD_REFLECT, PAD_SYMMETRIC, PAD_MODE_COUNT };
void mirror_rows(const Picture *in, const Picture *out);
void pad(const Picture *in, int left, int top, int mode, uint32_t fill, const Picture *out);

/* warp.c. `matrix` maps output to input: 8 coefficients, of which an affine map uses 6. */
bool warp(const Picture *in, const double *matrix, bool perspective, int filter, uint32_t fill, const Picture *out);

/* load.c */
typedef struct {
    ptrdiff_t down, across, channel;
} Strides;
void load_pixels(const uint8_t *in, Strides strides, const Picture *out);

/* store.c. A table has 256 entries, each the size of a result. */
enum { KEEP_SPARE = -1 };
void store_pixels(const Picture *in, int spare, uint8_t *out); /* as dense rows; may be in place */
void store_interleaved(const Picture *in, uint8_t *out);       /* as dense rows, without the spare byte */
void look_up(const uint8_t *in, size_t count, const void *table, int item_size, void *out);
void copy_values(const uint8_t *in, ptrdiff_t in_step, ptrdiff_t count, int item_size, uint8_t *out, ptrdiff_t out_step);
/* The first channels of `in`, as many as `out` has. With NULL tables they stay bytes. */
void store_values(const Array *in, const uint8_t *tables, const Array *out);

/* scatter.c. The outermost axis is first. Its steps are in items, in levels and in tables. */
#define MOST_AXES 64
typedef struct {
    int64_t length, step, source_step, row_step;
} PieceAxis;

/* With a NULL table the levels stay bytes. */
void scatter(const uint8_t *in, const void *table, int item_size, void *out, const PieceAxis *axes, int count);
void to_levels(const float *in, size_t count, uint8_t *out, bool *are_whole); /* it stops soon after one that is not */

/* tensor_values.c. Both arrays are planar, or both interleaved. `pairs` has each channel's mean and deviation. */
#define MOST_INTERLEAVED 4
void scale_bytes(const Array *in, float factor, bool divides, const Array *out);
void normalize(const Array *in, const float *pairs, const Array *out); /* may be in place */
