/* Weighted sums along one axis, in plain C. */
#include <string.h>

#include "resample.h"

bool allocate_taps(Taps *taps, int outputs) {
    taps->start = malloc(outputs * sizeof(int));
    taps->weights = calloc((size_t)outputs * taps->pairs, sizeof(WeightPair));
    return taps->start && taps->weights;
}

void free_taps(Taps *taps) { free(taps->start), free(taps->weights); }

void set_taps(const Taps *taps, int output, int first_input, const int *weights, int count) {
    int start = taps->start[output] = smaller(first_input, larger(taps->inputs - 2 * taps->pairs, 0));
    WeightPair *pairs = taps->weights + (size_t)output * taps->pairs;
    for (unsigned k = 0, tap = first_input - start; k < (unsigned)count; k++, tap++) {
        pairs[tap / 2].high[tap % 2] = (int16_t)(taps->wide ? weights[k] >> 8 : 0);
        pairs[tap / 2].low[tap % 2] = (int16_t)(taps->wide ? weights[k] & 255 : weights[k]);
    }
}

INLINE uint8_t weighted_sum(const uint8_t *line, ptrdiff_t spacing, const Taps *taps, int output) {
    const WeightPair *pairs = taps->weights + (size_t)output * taps->pairs;
    int sum = 1 << (taps->bits - 1);
    for (int tap = 0; tap < smaller(2 * taps->pairs, taps->inputs); tap++)
        sum += (pairs[tap / 2].high[tap % 2] * 256 + pairs[tap / 2].low[tap % 2]) * line[(taps->start[output] + tap) * spacing];
    return (uint8_t)clamp(sum >> taps->bits, 0, 255);
}

static bool suits_vectors(const Taps *taps) { return vectors_enabled && 2 * taps->pairs <= taps->inputs; }

void horizontal_pass(const Picture *in, const Taps *taps, const Picture *out) {
    int done = suits_vectors(taps) ? horizontal_vector_pass(in, taps, out) : 0;
    for (int y = 0; y < out->height; y++) {
        const uint8_t *row = bytes_of(in, y);
        for (int i = done * RGBX; i < out->width * RGBX; i++) bytes_of(out, y)[i] = weighted_sum(row + i % RGBX, RGBX, taps, i / RGBX);
    }
}

void vertical_pass(const Picture *in, const void *taps, const Picture *out) {
    ptrdiff_t done = suits_vectors(taps) ? vertical_vector_pass(in, taps, out) : 0;
    for (int y = 0; y < out->height; y++)
        for (ptrdiff_t i = done; i < row_size(out); i++) bytes_of(out, y)[i] = weighted_sum(in->bytes + i, in->stride, taps, y);
}

bool transposed_pass(ColumnPass *pass, const Picture *in, int channels, const void *taps, const Picture *out) {
    /* Cleared, since a picture lower than a band fills only part of it. */
    uint8_t *before = calloc(row_size(in), BAND), *after = malloc(row_size(out) * BAND);
    const bool allocated = before && after;
    const int height = smaller(in->height, BAND);
    /* A pixel's channels become neighbouring rows, which the pass takes as one longer row. */
    const Picture pass_in = dense(before, channels * BAND, in->width / channels, in->depth);
    const Picture pass_out = dense(after, channels * BAND, out->width / channels, out->depth);
    const Picture turned_in = {before, height, in->width, in->depth, BAND * in->depth};
    const Picture turned_out = {after, height, out->width, out->depth, BAND * out->depth};
    for (int next = 0; allocated && next < in->height; next += BAND) {
        const int top = smaller(next, in->height - height);
        const Picture band_in = part_of(in, 0, top, in->width, height), band_out = part_of(out, 0, top, out->width, height);
        transpose(&band_in, &turned_in);
        pass(&pass_in, taps, &pass_out);
        transpose(&turned_out, &band_out);
    }
    free(before), free(after);
    return allocated;
}

INLINE void pick_row(const uint8_t *restrict from, const int *restrict columns, ptrdiff_t count, int depth, uint8_t *restrict to) {
    _Pragma("GCC unroll 8") for (ptrdiff_t x = 0; x < count; x++) memcpy(to + x * depth, from + (ptrdiff_t)columns[x] * depth, depth);
}

__attribute__((optimize("no-tree-vectorize"))) /* emulated gathers are slower than plain loads */
void pick_pixels(const Picture *in, const int *columns, const int *rows, const Picture *out) {
    for (int y = 0; y < out->height; y++) {
        const uint8_t *from = bytes_of(in, rows[y]);
        uint8_t *to = bytes_of(out, y);
        if (y && rows[y] == rows[y - 1]) memcpy(to, to - out->stride, row_size(out));
        else if (in->depth == GRAY) pick_row(from, columns, out->width, GRAY, to);
        else if (in->depth == RGBX) pick_row(from, columns, out->width, RGBX, to);
        else pick_row(from, columns, out->width, 3, to);
    }
}
