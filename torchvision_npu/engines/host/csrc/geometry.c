/* Mirroring and padding with Pillow's results. */
#include <string.h>

#include "picture.h"

#define MIRROR_ROWS(Pixel)                                                             \
    for (int y = 0; y < in->height; y++) {                                             \
        const Pixel *restrict last = (const Pixel *)bytes_of(in, y) + in->width - 1;   \
        Pixel *restrict to = (Pixel *)bytes_of(out, y);                                \
        for (ptrdiff_t x = 0, end = in->width; x < end; x++) to[x] = last[-x];         \
    }

INLINE void mirror_rows_body(const Picture *in, const Picture *out) {
    if (in->depth == GRAY) MIRROR_ROWS(uint8_t)
    else MIRROR_ROWS(uint32_t)
}
VECTORISED(mirror_rows, (const Picture *in, const Picture *out), (in, out))

INLINE int padded_index(int index, int size, int mode) {
    if (mode != PAD_EDGE) {
        int repeats_edge = mode == PAD_SYMMETRIC;
        index = index < 0 ? -index - repeats_edge : index >= size ? 2 * (size - 1) - index + repeats_edge : index;
    }
    return clamp(index, 0, size - 1);
}

INLINE void pad_pixels(const Picture in, int left, int top, int mode, uint32_t fill, const Picture out, int depth) {
    for (int y = 0; y < out.height; y++) {
        const uint8_t *from = bytes_of(&in, padded_index(y - top, in.height, mode));
        uint8_t *to = bytes_of(&out, y);
        const int kept = mode == PAD_CONSTANT && (y < top || y >= top + in.height) ? 0 : in.width;
        const int margins[2][2] = {{0, left}, {left + kept, out.width}};
        memcpy(to + left * depth, from, (size_t)kept * depth);
        for (int side = 0; side < 2; side++) {
            const int start = margins[side][0], stop = margins[side][1];
            if (mode == PAD_CONSTANT) for (int x = start; x < stop; x++) put_pixel(to, x, fill, depth);
            else for (int x = start; x < stop; x++) put_pixel(to, x, pixel_at(from, padded_index(x - left, in.width, mode), depth), depth);
        }
    }
}

void pad(const Picture *in, int left, int top, int mode, uint32_t fill, const Picture *out) {
    if (in->depth == GRAY) pad_pixels(*in, left, top, mode, fill, *out, GRAY);
    else pad_pixels(*in, left, top, mode, fill, *out, RGBX);
}
