/* torch's arithmetic on each value of a tensor alone. */
#include "picture.h"

/* Does `work` on each run of `count` values that lie side by side, at `from` and at `to`. A run of planar
   arrays is of one `channel`. */
#define FOR_EACH_RUN(work)                                                                          \
    const int planes = is_planar(in) ? in->channels : 1;                                            \
    const int rows = has_dense_rows(in) && has_dense_rows(out) ? 1 : in->height;                    \
    const size_t count = (size_t)in->width * (in->height / rows) * (in->channels / planes);         \
    for (int channel = 0; channel < planes; channel++) {                                            \
        for (int y = 0; y < rows; y++) {                                                            \
            const void *from = in->bytes + channel * in->plane + y * in->row;                       \
            float *to = (float *)(out->bytes + channel * out->plane + y * out->row);                \
            work;                                                                                   \
        }                                                                                           \
    }

INLINE void scale_run(const uint8_t *restrict in, size_t count, float factor, bool divides, float *restrict out) {
    if (divides) for (size_t i = 0; i < count; i++) out[i] = in[i] / factor;
    else for (size_t i = 0; i < count; i++) out[i] = in[i] * factor;
}

INLINE void scale_bytes_body(const Array *in, float factor, bool divides, const Array *out) {
    FOR_EACH_RUN(scale_run(from, count, factor, divides, to))
}
VECTORISED(scale_bytes, (const Array *in, float factor, bool divides, const Array *out), (in, factor, divides, out))

/* A true division, as in torchvision: a reciprocal would differ in the last bit. */
INLINE void normalize_run(const float *in, size_t count, float mean, float std, float *out) {
#pragma GCC ivdep
    for (size_t i = 0; i < count; i++) out[i] = (in[i] - mean) / std;
}

enum { CYCLE = 96 }; /* whole vectors, and whole pixels of 1 to MOST_INTERLEAVED channels */

INLINE void normalize_interleaved(const float *in, size_t count, const float *means, const float *stds, float *out) {
    for (size_t at = 0; at < count; at += CYCLE) {
        size_t length = count - at < CYCLE ? count - at : CYCLE;
#pragma GCC ivdep
        for (size_t i = 0; i < length; i++) out[at + i] = (in[at + i] - means[i]) / stds[i];
    }
}

INLINE void normalize_body(const Array *in, const float *pairs, const Array *out) {
    if (is_planar(in)) {
        FOR_EACH_RUN(normalize_run(from, count, pairs[2 * channel], pairs[2 * channel + 1], to))
        return;
    }
    float means[CYCLE], stds[CYCLE];
    for (int i = 0; i < CYCLE; i++) means[i] = pairs[i % in->channels * 2], stds[i] = pairs[i % in->channels * 2 + 1];
    FOR_EACH_RUN(normalize_interleaved(from, count, means, stds, to))
}
VECTORISED(normalize, (const Array *in, const float *pairs, const Array *out), (in, pairs, out))
