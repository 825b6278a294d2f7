/* Pictures whose fourth byte is alpha, with Pillow's results. Gray with alpha has its level in the first byte. */
#include "picture.h"

#define EVEN_BYTES 0x00FF00FFu

/* Divides both 16-bit halves by 255, to the nearest. */
INLINE uint32_t halves_over_255(uint32_t halves) {
    halves += 0x00800080u;
    return (halves + (halves >> 8 & EVEN_BYTES)) >> 8 & EVEN_BYTES;
}

INLINE uint32_t premultiplied(uint32_t pixel) {
    const uint32_t opacity = alpha(pixel);
    const uint32_t even = halves_over_255((pixel & EVEN_BYTES) * opacity), odd = halves_over_255(green(pixel) * opacity);
    return with_alpha(even | odd << 8, opacity);
}

/* A quotient that is not whole is at least 1/255 short of the next, so the nudge only undoes rounding. */
INLINE int scaled(int value, float scale) { return smaller((int)((float)value * scale + 0.002f), 255); }

INLINE uint32_t unpremultiplied(uint32_t pixel) {
    const float scale = 255.0f / (float)pick(alpha(pixel) == 0, 255, alpha(pixel));
    return with_alpha(rgb(scaled(red(pixel), scale), scaled(green(pixel), scale), scaled(blue(pixel), scale)), alpha(pixel));
}

INLINE void convert_alpha_body(const Picture *in, int conversion, const Picture *out) {
    switch (conversion) {
    case PREMULTIPLY: FOR_EACH_PIXEL(premultiplied(pixel)) break;
    case UNPREMULTIPLY: FOR_EACH_PIXEL(unpremultiplied(pixel)) break;
    case UNPREMULTIPLY_GRAY: FOR_EACH_PIXEL(with_alpha(red(unpremultiplied(pixel)) * 0x010101u, alpha(pixel))) break;
    case MAKE_OPAQUE: FOR_EACH_PIXEL(with_alpha(pixel, 255)) break;
    case SPREAD_GRAY: FOR_EACH_PIXEL(with_alpha(red(pixel) * 0x010101u, alpha(pixel))) break;
    default: FOR_EACH_PIXEL(with_alpha(luma(pixel) * 0x010101u, alpha(pixel)))
    }
}
VECTORISED(convert_alpha, (const Picture *in, int conversion, const Picture *out), (in, conversion, out))

enum { SHARE_BITS = 7, WHOLE_SHARE = 255 << SHARE_BITS };

INLINE int over_255(int value) { return (value + (value >> 8)) >> 8; }
INLINE int shared(int value, int base, int share) {
    return over_255((value - base) * share + base * WHOLE_SHARE + (128 << SHARE_BITS)) >> SHARE_BITS;
}

INLINE uint32_t composited(uint32_t pixel, uint32_t base, bool is_opaque) {
    const int opacity = alpha(pixel), covered = opacity * 255 + alpha(base) * (255 - opacity);
    /* Vector units divide no integers, and doubles hold these exactly. */
    const int share = is_opaque ? opacity << SHARE_BITS : (int)((double)(opacity * 255 * WHOLE_SHARE) / larger(covered, 1));
    const uint32_t color = rgb(shared(red(pixel), red(base), share), shared(green(pixel), green(base), share),
                               shared(blue(pixel), blue(base), share));
    return is_opaque ? color : with_alpha(color, over_255(covered + 128));
}

INLINE void composite_on_body(const Picture *in, uint32_t base, const Picture *out) {
    if (alpha(base) == 255) {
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
