/* Pillow's Gaussian blur: three passes along each axis of a box whose two outermost taps weigh less
   (Gwosdek et al., "Theoretical foundations of Gaussian convolution by extended box filtering").
   Only columns are blurred, where neighbouring bytes are independent; rows are transposed first. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "picture.h"

#define PASSES 3
#define BOX_BITS 24
#define WIDEST_SHORT_BOX 128 /* the largest radius whose sum fits 16 bits */

typedef struct {
    int radius;
    uint32_t inner_weight, outer_weight;
} Box;

/* Single precision throughout, since Pillow's rounding decides the weights. */
static float box_radius(float sigma) {
    float variance = sigma * sigma / PASSES, length = (float)sqrt(12.0 * variance + 1.0);
    float whole = (float)floor((length - 1.0) / 2.0);
    float excess = (2 * whole + 1) * (whole * (whole + 1) - 3 * variance);
    return whole + excess / (6 * (variance - (whole + 1) * (whole + 1)));
}

static Box box_of(float radius) {
    Box box = {.radius = (int)radius, .inner_weight = (uint32_t)((1 << BOX_BITS) / (radius * 2 + 1))};
    box.outer_weight = ((1u << BOX_BITS) - (2 * box.radius + 1) * box.inner_weight) / 2;
    return box;
}

INLINE uint8_t weigh(uint32_t inner, uint32_t outer, Box box) {
    return (uint8_t)((inner * box.inner_weight + outer * box.outer_weight + (1u << (BOX_BITS - 1))) >> BOX_BITS);
}

/* The same from 16-bit halves, of which a vector holds twice as many. */
INLINE uint8_t weigh_short(uint16_t inner, uint16_t outer, const uint16_t lows[2], const uint16_t highs[2]) {
    uint16_t inner_low = (uint16_t)((uint32_t)inner * lows[0]), low = (uint16_t)(inner_low + (uint32_t)outer * lows[1]);
    uint16_t carried = (uint16_t)((uint32_t)inner * lows[0] >> 16) + (uint16_t)((uint32_t)outer * lows[1] >> 16);
    return (uint8_t)((uint16_t)(inner * highs[0] + outer * highs[1] + carried + (low < inner_low) + 128) >> 8);
}

INLINE const uint8_t *clamped_row(const Picture *in, int y) { return bytes_of(in, clamp(y, 0, in->height - 1)); }

/* `sums` holds each column's total under the box, and starts one row above the picture. */
#define SLIDE_BOX(Sum, weighed)                                                                        \
    Sum *restrict sums = memset(scratch, 0, length * sizeof(Sum));                                     \
    for (int y = 0; y <= last; y++) {                                                                  \
        const uint8_t *restrict row = bytes_of(in, y);                                                 \
        const Sum repeats = (Sum)((y < box.radius) + (y == 0) * (box.radius + 1) +                     \
                                  (y == last) * larger(box.radius - in->height, 0));                   \
        for (ptrdiff_t i = 0; i < length; i++) sums[i] += (Sum)(repeats * row[i]);                     \
    }                                                                                                  \
    for (int y = 0; y < in->height; y++) {                                                             \
        const uint8_t *restrict above = clamped_row(in, y - box.radius - 1);                           \
        const uint8_t *restrict lowest = clamped_row(in, y + box.radius);                              \
        const uint8_t *restrict below = clamped_row(in, y + box.radius + 1);                           \
        uint8_t *restrict result = bytes_of(out, y);                                                   \
        _Pragma("GCC ivdep") for (ptrdiff_t i = 0; i < length; i++) {                                  \
            Sum inner = sums[i] += (Sum)(lowest[i] - above[i]), outer = (Sum)(above[i] + below[i]);    \
            result[i] = weighed;                                                                       \
        }                                                                                              \
    }

INLINE void blur_columns_body(const Picture *in, Box box, void *scratch, const Picture *out) {
    const ptrdiff_t length = row_size(in);
    const int last = clamp(box.radius - 1, 0, in->height - 1);
    if (box.radius <= WIDEST_SHORT_BOX) {
        /* Behind `volatile`, the compiler keeps them 16 bits wide. */
        volatile uint16_t halves[] = {box.inner_weight, box.outer_weight, box.inner_weight >> 16, box.outer_weight >> 16};
        const uint16_t lows[] = {halves[0], halves[1]}, highs[] = {halves[2], halves[3]};
        SLIDE_BOX(uint16_t, weigh_short(inner, outer, lows, highs))
    } else {
        SLIDE_BOX(uint32_t, weigh(inner, outer, box))
    }
}
VECTORISED(blur_columns, (const Picture *in, Box box, void *scratch, const Picture *out), (in, box, scratch, out))

/* `in` may be `spare`. */
static void blur_thrice(const Picture *in, float radius, const Picture *spare, void *scratch, const Picture *out) {
    Box box = box_of(radius);
    blur_columns(in, box, scratch, out), blur_columns(out, box, scratch, spare), blur_columns(spare, box, scratch, out);
}

bool box_blur(const Picture *in, float x_sigma, float y_sigma, const Picture *out) {
    const float x_radius = box_radius(x_sigma), y_radius = box_radius(y_sigma);
    const Picture spare = allocate_picture(in->width, in->height, in->depth);
    void *scratch = malloc((size_t)larger(in->width, in->height) * in->depth * sizeof(uint32_t));
    const bool allocated = spare.bytes && scratch;
    if (allocated) {
        const Picture turned_spare = dense(spare.bytes, in->height, in->width, in->depth);
        const Picture turned_out = dense(out->bytes, in->height, in->width, in->depth);
        if (x_radius != 0) {
            transpose(in, &turned_spare);
            blur_thrice(&turned_spare, x_radius, &turned_spare, scratch, &turned_out);
            transpose(&turned_out, &spare);
            in = &spare;
        }
        if (y_radius != 0) blur_thrice(in, y_radius, &spare, scratch, out);
        else store_pixels(in, KEEP_SPARE, out->bytes);
    }
    free(spare.bytes), free(scratch);
    return allocated;
}
