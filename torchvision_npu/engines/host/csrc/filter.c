/* Sharpening. It treats a row as bytes, so one loop serves every channel. */
#include <stdlib.h>
#include <string.h>

#include "picture.h"

/* Blends with Pillow's SMOOTH filter: a 3x3 mean that counts the centre five times and spares the border. */
INLINE void sharpen_body(const Picture *in, float factor, const Picture *out) {
    for (int y = 0; y < in->height; y++) {
        memcpy(bytes_of(out, y), bytes_of(in, y), row_size(in));
        if (y == 0 || y == in->height - 1) continue;
        const uint8_t *restrict up = bytes_of(in, y - 1), *restrict at = bytes_of(in, y);
        const uint8_t *restrict down = bytes_of(in, y + 1);
        uint8_t *restrict result = bytes_of(out, y);
        for (ptrdiff_t d = in->depth, i = d, end = row_size(in) - d; i < end; i++) {
            uint16_t sum = up[i - d] + up[i] + up[i + d] + at[i - d] + 5 * at[i] + at[i + d] + down[i - d] + down[i] +
                           down[i + d] + 6;
            const int is_spare = (d == RGBX) & ((i & 3) == 3); /* which the filter leaves at 0 */
            result[i] = (uint8_t)blend(pick(is_spare, 0, sum / 13), at[i], factor);
        }
    }
}
VECTORISED(sharpen, (const Picture *in, float factor, const Picture *out), (in, factor, out))
