/* v2's colour adjustments of uint8 tensors, rounded as torch's single-precision operations are, one by one. */
#include "exact.h"

INLINE float gray_of(uint32_t pixel, bool fused) {
    const float r = (float)red(pixel), g = (float)green(pixel), b = (float)blue(pixel);
    return (float)(int)MULTIPLY_ADD(b, 0.114f, MULTIPLY_ADD(g, 0.587f, r * 0.2989f));
}

INLINE void list_grays_body(const Picture *in, bool fused, float *restrict out) {
    for (int y = 0; y < in->height; y++, out += in->width) {
        const uint32_t *restrict from = row_of(in, y);
        if (fused) for (int x = 0, end = in->width; x < end; x++) out[x] = gray_of(from[x], true);
        else for (int x = 0, end = in->width; x < end; x++) out[x] = gray_of(from[x], false);
    }
}
VECTORISED(list_grays, (const Picture *in, bool fused, float *out), (in, fused, out))

INLINE float limited(float value, float most) {
    value = value > 0 ? value : 0;
    return value < most ? value : most;
}

INLINE uint32_t mixed(uint32_t pixel, Mix mix, bool with_own_gray, bool fused) {
    const float gray = with_own_gray ? gray_of(pixel, fused) : mix.gray;
#define MIXED(value) (int)limited(MULTIPLY_ADD(gray, mix.gray_weight, (float)(value) * mix.weight), 255)
    return rgb(MIXED(red(pixel)), MIXED(green(pixel)), MIXED(blue(pixel)));
}

INLINE void mix_with_gray_body(const Picture *in, Mix mix, const Picture *out) {
    if (mix.gray < 0 && mix.fused) FOR_EACH_PIXEL(mixed(pixel, mix, true, true))
    else if (mix.gray < 0) FOR_EACH_PIXEL(mixed(pixel, mix, true, false))
    else if (mix.fused) FOR_EACH_PIXEL(mixed(pixel, mix, false, true))
    else FOR_EACH_PIXEL(mixed(pixel, mix, false, false))
}
VECTORISED(mix_with_gray, (const Picture *in, Mix mix, const Picture *out), (in, mix, out))

INLINE float fraction_of(float turns) { return turns - floorf(turns); }
INLINE int level_of(float value) { return (int)(limited(value, 1) * 255.999f); }

INLINE uint32_t hue_shifted(uint32_t pixel, float shift) {
    const int reds = red(pixel), greens = green(pixel), blues = blue(pixel);
    const int most = larger(larger(reds, greens), blues), least = smaller(smaller(reds, greens), blues);
    const int is_red = reds == most, is_green = greens == most;
    const float unit = (float)(1.0 / 255), value = (float)most * unit, chroma = value - (float)least * unit;
    /* A gray's chroma is 0, so that any divisor serves. */
    const float divisor = chroma > 1e-9f ? chroma : 1e-9f, saturation = chroma / (value > 1e-9f ? value : 1e-9f);
    const float ahead = (value - (float)pick(is_red, blues, pick(is_green, reds, greens)) * unit) / divisor;
    const float behind = (value - (float)pick(is_red, greens, pick(is_green, blues, reds)) * unit) / divisor;
    const float hue = fraction_of((ahead + (float)pick(is_red, 0, pick(is_green, 2, 4)) - behind) * (float)(1.0 / 6) + 1);

    const float sixths = fraction_of(hue + shift) * 6, faded = saturation * fraction_of(sixths);
    const int sector = pick((int)sixths == 6, 0, (int)sixths), top = level_of(value);
    const int bottom = level_of((1 - saturation) * value), falling = level_of((1 - faded) * value);
    const int middle = pick(sector & 1, falling, level_of((faded + (1 - saturation)) * value));
    return rgb(pick((sector == 0) | (sector == 5), top, pick((sector == 1) | (sector == 4), middle, bottom)),
               pick((sector == 1) | (sector == 2), top, pick((sector == 0) | (sector == 3), middle, bottom)),
               pick((sector == 3) | (sector == 4), top, pick((sector == 2) | (sector == 5), middle, bottom)));
}

INLINE void shift_hue_body(const Picture *in, float shift, const Picture *out) { FOR_EACH_PIXEL(hue_shifted(pixel, shift)) }
VECTORISED(shift_hue, (const Picture *in, float shift, const Picture *out), (in, shift, out))
