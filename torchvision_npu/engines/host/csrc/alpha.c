/* Pictures whose fourth byte is alpha, with Pillow's results. Gray with alpha has its level in the first byte. */
#include "picture.h"

#define COLOR_BYTES 0x00FFFFFFu
#define EVEN_BYTES 0x00FF00FFu

INLINE uint32_t alpha_of(uint32_t pixel) { return pixel >> 24; }
INLINE uint32_t with_alpha(uint32_t color, uint32_t alpha) { return (color & COLOR_BYTES) | alpha << 24; }

/* Divides both 16-bit halves by 255, to the nearest. */
INLINE uint32_t halves_over_255(uint32_t halves) {
    halves += 0x00800080u;
    return (halves + (halves >> 8 & EVEN_BYTES)) >> 8 & EVEN_BYTES;
}

/* All four bytes, in proportion to the pixel's alpha. */
INLINE uint32_t mixed(uint32_t pixel, uint32_t base) {
    const uint32_t alpha = alpha_of(pixel), rest = 255 - alpha;
    return halves_over_255((pixel & EVEN_BYTES) * alpha + (base & EVEN_BYTES) * rest) |
           halves_over_255((pixel >> 8 & EVEN_BYTES) * alpha + (base >> 8 & EVEN_BYTES) * rest) << 8;
}

/* A quotient that is not whole is at least 1/255 short of the next, so the nudge only undoes rounding. */
INLINE int scaled(int value, float scale) { return smaller((int)((float)value * scale + 0.002f), 255); }

INLINE uint32_t unpremultiplied(uint32_t pixel) {
    const int alpha = (int)alpha_of(pixel);
    const float scale = 255.0f / (float)pick(alpha == 0, 255, alpha);
    return with_alpha(rgb(scaled(red(pixel), scale), scaled(green(pixel), scale), scaled(blue(pixel), scale)), alpha);
}

INLINE void convert_alpha_body(const Picture *in, int conversion, const Picture *out) {
    switch (conversion) {
    case PREMULTIPLY: FOR_EACH_PIXEL(with_alpha(mixed(pixel, 0), alpha_of(pixel))) break;
    case UNPREMULTIPLY: FOR_EACH_PIXEL(unpremultiplied(pixel)) break;
    case UNPREMULTIPLY_GRAY: FOR_EACH_PIXEL(with_alpha(red(unpremultiplied(pixel)) * 0x010101u, alpha_of(pixel))) break;
    case MAKE_OPAQUE: FOR_EACH_PIXEL(with_alpha(pixel, 255)) break;
    case SPREAD_GRAY: FOR_EACH_PIXEL(with_alpha(red(pixel) * 0x010101u, alpha_of(pixel))) break;
    default: FOR_EACH_PIXEL(with_alpha(luma(pixel) * 0x010101u, alpha_of(pixel)))
    }
}
VECTORISED(convert_alpha, (const Picture *in, int conversion, const Picture *out), (in, conversion, out))

INLINE void paste_on_body(const Picture *in, uint32_t base, const Picture *out) { FOR_EACH_PIXEL(mixed(pixel, base)) }
VECTORISED(paste_on, (const Picture *in, uint32_t base, const Picture *out), (in, base, out))

enum { SHARE_BITS = 7, WHOLE_SHARE = 255 << SHARE_BITS };

INLINE int over_255(int value) { return (value + (value >> 8)) >> 8; }
INLINE int shared(int value, int base, int share) {
    return over_255((value - base) * share + base * WHOLE_SHARE + (128 << SHARE_BITS)) >> SHARE_BITS;
}

INLINE uint32_t composited(uint32_t pixel, uint32_t base, bool is_opaque) {
    const int alpha = (int)alpha_of(pixel), covered = alpha * 255 + (int)alpha_of(base) * (255 - alpha);
    /* Vector units divide no integers, and doubles hold these exactly. */
    const int share = is_opaque ? alpha << SHARE_BITS : (int)((double)(alpha * 255 * WHOLE_SHARE) / larger(covered, 1));
    const uint32_t color = rgb(shared(red(pixel), red(base), share), shared(green(pixel), green(base), share),
                               shared(blue(pixel), blue(base), share));
    return is_opaque ? color : with_alpha(color, over_255(covered + 128));
}

INLINE void composite_on_body(const Picture *in, uint32_t base, const Picture *out) {
    if (alpha_of(base) == 255) {
        FOR_EACH_PIXEL(composited(pixel, base, true))
    } else {
        FOR_EACH_PIXEL(composited(pixel, base, false))
    }
}
VECTORISED(composite_on, (const Picture *in, uint32_t base, const Picture *out), (in, base, out))

INLINE void take_band_body(const Picture *in, int band, const Picture *out) {
    for (int y = 0; y < in->height; y++) {
        const uint32_t *restrict from = row_of(in, y);
        uint8_t *restrict to = bytes_of(out, y);
        for (ptrdiff_t x = 0, end = in->width; x < end; x++) to[x] = (uint8_t)(from[x] >> 8 * band);
    }
}
VECTORISED(take_band, (const Picture *in, int band, const Picture *out), (in, band, out))

INLINE void store_with_alpha_body(const Picture *in, int pixel_size, uint8_t *out) {
    for (int y = 0; y < in->height; y++, out += (size_t)in->width * pixel_size) {
        const uint32_t *from = row_of(in, y);
        if (pixel_size == RGBX && bytes_of(in, y) != out) memmove(out, from, row_size(in));
        for (ptrdiff_t x = 0, end = pixel_size == 2 ? in->width : 0; x < end; x++)
            put_pixel(out, x, red(from[x]) | alpha_of(from[x]) << 8, 2);
    }
}
VECTORISED(store_with_alpha, (const Picture *in, int pixel_size, uint8_t *out), (in, pixel_size, out))
