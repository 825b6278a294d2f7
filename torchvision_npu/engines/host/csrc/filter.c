/* Neighbourhood filters. They treat a row as bytes, so one loop serves every channel. */
#include <stdlib.h>
#include <string.h>

#include "picture.h"

INLINE const uint8_t *reflected_row(const Picture *in, int y) {
    return bytes_of(in, y < 0 ? -y : y >= in->height ? 2 * (in->height - 1) - y : y);
}

/* Separable, a row at a time: down the columns into `line`, then along it into `sums`. */
INLINE void blur_rows_body(const Picture *in, const float *x_weights, int x_radius, const float *y_weights,
                           int y_radius, float *scratch, const Picture *out) {
    const ptrdiff_t length = row_size(in), depth = in->depth;
    float *restrict sums = scratch, *restrict line = scratch + length + depth * x_radius;
    for (int y = 0; y < in->height; y++) {
        const uint8_t *restrict centre = reflected_row(in, y);
        for (ptrdiff_t i = 0; i < length; i++) line[i] = y_weights[0] * centre[i];
        /* Two distances a pass halve the trips through `line`. */
        for (int k = 1; k <= y_radius; k += 2) {
            const int far = k < y_radius ? k + 1 : k;
            const uint8_t *restrict a = reflected_row(in, y - k), *restrict b = reflected_row(in, y + k);
            const uint8_t *restrict c = reflected_row(in, y - far), *restrict d = reflected_row(in, y + far);
            const float weight = y_weights[k], far_weight = k < y_radius ? y_weights[far] : 0;
            for (ptrdiff_t i = 0; i < length; i++)
                line[i] += weight * (float)(a[i] + b[i]) + far_weight * (float)(c[i] + d[i]);
        }
        for (int k = 1; k <= x_radius; k++) {
            memcpy(line - depth * k, line + depth * k, depth * sizeof(float));
            memcpy(line + length + depth * (k - 1), line + length - depth * (k + 1), depth * sizeof(float));
        }
        for (ptrdiff_t i = 0; i < length; i++) sums[i] = x_weights[0] * line[i];
        for (int k = 1; k <= x_radius; k += 2) {
            const int far = k < x_radius ? k + 1 : k;
            const float weight = x_weights[k], far_weight = k < x_radius ? x_weights[far] : 0;
            for (ptrdiff_t i = 0; i < length; i++)
                sums[i] += weight * (line[i - depth * k] + line[i + depth * k]) +
                           far_weight * (line[i - depth * far] + line[i + depth * far]);
        }
        uint8_t *restrict result = bytes_of(out, y);
        for (ptrdiff_t i = 0; i < length; i++) result[i] = (uint8_t)(int)(sums[i] + 0.5f);
    }
}
VECTORISED(blur_rows,
           (const Picture *in, const float *x_weights, int x_radius, const float *y_weights, int y_radius,
            float *scratch, const Picture *out),
           (in, x_weights, x_radius, y_weights, y_radius, scratch, out))

bool blur(const Picture *in, const float *x_weights, int x_radius, const float *y_weights, int y_radius,
          const Picture *out) {
    float *scratch = malloc(8 * ((size_t)in->width + x_radius) * sizeof(float));
    if (!scratch) return false;
    blur_rows(in, x_weights, x_radius, y_weights, y_radius, scratch, out);
    free(scratch);
    return true;
}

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
