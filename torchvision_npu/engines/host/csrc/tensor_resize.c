/* torch's antialiased resize of uint8 tensors, in both of the forms that torchvision uses: with 16-bit
   weights, and through single precision. */
#include "exact.h"

#include <string.h>

#include "resample.h"

#define FILTER_AT(x)                                                                        \
    (filter == BILINEAR ? (x < 1 ? 1 - x : 0)                                               \
     : x < 1            ? MULTIPLY_ADD(MULTIPLY_ADD(x, 1.5f, -2.5f) * x, x, 1)              \
     : x < 2            ? MULTIPLY_ADD(MULTIPLY_ADD(MULTIPLY_ADD(x, -0.5f, 2.5f), x, -4), x, 2) \
                        : 0)

static int support_of(int filter) { return filter == BILINEAR ? 1 : filter == LANCZOS ? 3 : 2; }

/* Output `i` sums `count[i]` inputs from `first[i]` on. Single-precision weights are held exactly. */
typedef struct {
    Arithmetic arithmetic;
    int inputs, outputs, pitch;
    int *first, *count;
    double *weights; /* `pitch` apart */
} Weights;

INLINE void place(const Weights *axis, int i, double low, double high) {
    axis->first[i] = clamp((int)(low + 0.5), 0, axis->inputs - 1);
    axis->count[i] = clamp(smaller((int)(high + 0.5), axis->inputs) - axis->first[i], 1, axis->pitch);
}

INLINE void weigh_in_double(const Weights *axis, int filter, bool fused) {
    const double scale = (double)axis->inputs / axis->outputs, stretch = scale > 1 ? scale : 1, shrink = 1 / stretch;
    const double reach = support_of(filter) * stretch;
    for (int i = 0; i < axis->outputs; i++) {
        double *weights = axis->weights + (size_t)i * axis->pitch, total = 0;
        place(axis, i, MULTIPLY_ADD(scale, i + 0.5, -reach), MULTIPLY_ADD(scale, i + 0.5, reach));
        for (int k = 0; k < axis->count[i]; k++) {
            double x = fabs((MULTIPLY_ADD(-scale, i + 0.5, axis->first[i] + k) + 0.5) * shrink);
            total += weights[k] = filter == LANCZOS ? (x < 3 ? sinc(x) * sinc(x / 3) : 0) : FILTER_AT(x);
        }
        for (int k = 0; k < axis->count[i]; k++) weights[k] /= total;
    }
}

INLINE void weigh_in_single(const Weights *axis, int filter, bool fused) {
    const float scale = (float)axis->inputs / (float)axis->outputs, stretch = scale > 1 ? scale : 1;
    const float shrink = (float)(1.0 / stretch), reach = (filter == BILINEAR ? 1 : 2) * stretch;
    for (int i = 0; i < axis->outputs; i++) {
        double *weights = axis->weights + (size_t)i * axis->pitch;
        float centre = (float)(scale * (i + 0.5)), total = 0;
        place(axis, i, centre - reach, centre + reach);
        for (int k = 0; k < axis->count[i]; k++) {
            float x = fabsf((float)(((float)(axis->first[i] + k) - centre + 0.5) * shrink)), weight = FILTER_AT(x);
            weights[k] = weight, total += weight;
        }
        for (int k = 0; k < axis->count[i]; k++) weights[k] = (float)weights[k] / total;
    }
}

INLINE void weigh_body(const Weights *shared, int filter) {
    const Weights axis = *shared;
    if (axis.arithmetic.single) weigh_in_single(&axis, filter, axis.arithmetic.fused);
    else if (axis.arithmetic.fused) weigh_in_double(&axis, filter, true);
    else weigh_in_double(&axis, filter, false);
}
VECTORISED(weigh, (const Weights *axis, int filter), (axis, filter))

static bool make_weights(Weights *axis, int filter) {
    axis->pitch = 2 * (int)ceil(support_of(filter) * fmax((double)axis->inputs / axis->outputs, 1)) + 1;
    axis->first = malloc(axis->outputs * sizeof(int)), axis->count = malloc(axis->outputs * sizeof(int));
    axis->weights = malloc((size_t)axis->outputs * axis->pitch * sizeof(double));
    if (!axis->first || !axis->count || !axis->weights) return false;
    weigh(axis, filter);
    return true;
}

static void free_weights(Weights *axis) { free(axis->first), free(axis->count), free(axis->weights); }

/* With as many bits as the largest weight leaves room for. */
static bool quantize(const Weights *axis, Taps *taps) {
    double largest = 0;
    *taps = (Taps){.inputs = axis->inputs};
    for (int i = 0; i < axis->outputs; i++) {
        const double *weights = axis->weights + (size_t)i * axis->pitch;
        taps->pairs = larger(taps->pairs, (axis->count[i] + 1) / 2);
        for (int k = 0; k < axis->count[i]; k++) largest = weights[k] > largest ? weights[k] : largest;
    }
    while (taps->bits < WIDE_BITS && 0.5 + largest * (2 << taps->bits) < INT16_MAX + 1) taps->bits++;
    int *rounded = malloc(axis->pitch * sizeof(int));
    const bool allocated = allocate_taps(taps, axis->outputs) && rounded;
    for (int i = 0; allocated && i < axis->outputs; i++) {
        const double *weights = axis->weights + (size_t)i * axis->pitch;
        for (int k = 0; k < axis->count[i]; k++) rounded[k] = (int)(copysign(0.5, weights[k]) + weights[k] * (1 << taps->bits));
        set_taps(taps, i, axis->first[i], rounded, axis->count[i]);
    }
    free(rounded);
    return allocated;
}

bool make_tensor_taps(int inputs, int outputs, int filter, bool fused, Taps *taps) {
    Weights axis = {.arithmetic.fused = fused, .inputs = inputs, .outputs = outputs};
    const bool allocated = make_weights(&axis, filter) && quantize(&axis, taps);
    free_weights(&axis);
    return allocated;
}

INLINE void sum_columns(const uint8_t *top, ptrdiff_t stride, bool from_bytes, bool to_bytes, int width, const double *weights,
                        int unfused, int count, uint8_t *restrict out) {
#define VALUE(row) (from_bytes ? (float)(top + (row) * stride)[i] : ((const float *)(top + (row) * stride))[i])
#define EACH_COLUMN _Pragma("GCC unroll 1") for (int i = 0; i < width; i++)
    float sums[BAND];
    EACH_COLUMN sums[i] = VALUE(0) * (float)weights[0];
    for (int k = 1; k < unfused; k++) EACH_COLUMN sums[i] += VALUE(k) * (float)weights[k];
    for (int k = unfused; k < count; k++) EACH_COLUMN sums[i] = fmaf(VALUE(k), (float)weights[k], sums[i]);
    if (!to_bytes) EACH_COLUMN((float *)out)[i] = sums[i];
    else EACH_COLUMN out[i] = (uint8_t)clamp((int)nearbyintf(sums[i]), 0, 255);
}

INLINE void single_pass(const Picture in, const Weights axis, bool from_bytes, bool to_bytes, const Picture out) {
    const int group = axis.arithmetic.group;
    for (int y = 0; y < out.height; y++) {
        const int count = axis.count[y];
        const int unfused = !axis.arithmetic.fused ? count : group ? 1 + (count - 1) / group * group : 1;
        const double *weights = axis.weights + (size_t)y * axis.pitch;
        const uint8_t *top = bytes_of(&in, axis.first[y]);
        uint8_t *row = bytes_of(&out, y);
        if (out.width < BAND)
            sum_columns(top, in.stride, from_bytes, to_bytes, out.width & (BAND - 1), weights, unfused, count, row);
        for (int next = 0; out.width >= BAND && next < out.width; next += BAND) {
            ptrdiff_t x = smaller(next, out.width - BAND);
            sum_columns(top + x * in.depth, in.stride, from_bytes, to_bytes, BAND, weights, unfused, count, row + x * out.depth);
        }
    }
}

INLINE void single_vertical_pass_body(const Picture *in, const void *axis, const Picture *out) {
    if (in->depth == 1) single_pass(*in, *(const Weights *)axis, true, false, *out);
    else single_pass(*in, *(const Weights *)axis, false, out->depth == 1, *out);
}
VECTORISED(single_vertical_pass, (const Picture *in, const void *axis, const Picture *out), (in, axis, out))

static Picture plane_of(const Planes *planes, ptrdiff_t index) {
    Picture plane = planes->first;
    plane.bytes += index * planes->spacing;
    return plane;
}

static Picture values_of(Picture picture) {
    return (Picture){picture.bytes, picture.width * picture.depth, picture.height, 1, picture.stride};
}

static bool resize_nearest(const Planes *in, const Planes *out) {
    const int sizes[2][2] = {{in->first.width, out->first.width}, {in->first.height, out->first.height}};
    int *columns = malloc((size_t)(sizes[0][1] + sizes[1][1]) * sizeof(int)), *next = columns;
    if (!columns) return false;
    for (int axis = 0; axis < 2; axis++) {
        const float scale = (float)sizes[axis][0] / (float)sizes[axis][1];
        for (int i = 0; i < sizes[axis][1]; i++) *next++ = smaller((int)((float)i * scale), sizes[axis][0] - 1);
    }
    for (ptrdiff_t i = 0; i < in->count; i++) {
        const Picture from = plane_of(in, i), to = plane_of(out, i);
        pick_pixels(&from, columns, columns + to.width, &to);
    }
    free(columns);
    return true;
}

/* The vector pass takes a band of columns at a time, so fewer than that go through a wider copy. */
static bool resize_columns(const Picture *in, const Taps *taps, const Picture *out) {
    if (out->width >= BAND) return vertical_pass(in, taps, out), true;
    uint8_t *bytes = calloc((size_t)in->height + out->height, BAND);
    if (!bytes) return false;
    const Picture wide_in = dense(bytes, BAND, in->height, 1), wide_out = dense(bytes_of(&wide_in, in->height), BAND, out->height, 1);
    for (int y = 0; y < in->height; y++) memcpy(bytes_of(&wide_in, y), bytes_of(in, y), out->width);
    vertical_pass(&wide_in, taps, &wide_out);
    for (int y = 0; y < out->height; y++) memcpy(bytes_of(out, y), bytes_of(&wide_out, y), out->width);
    free(bytes);
    return true;
}

bool resize_tensor(const Planes *in, int filter, Arithmetic arithmetic, const Planes *out) {
    if (filter == NEAREST) return resize_nearest(in, out);
    const int channels = in->first.depth, item_size = arithmetic.unrounded ? sizeof(float) : 1;
    Weights x = {.arithmetic = arithmetic, .inputs = in->first.width, .outputs = out->first.width / item_size};
    Weights y = {.arithmetic = arithmetic, .inputs = in->first.height, .outputs = out->first.height};
    Taps across = {0}, down = {0};
    const Picture between = allocate_picture(x.outputs * channels, y.inputs, arithmetic.single ? sizeof(float) : 1);
    bool allocated = between.bytes && make_weights(&x, filter) && make_weights(&y, filter) &&
                     (arithmetic.single || (quantize(&x, &across) && quantize(&y, &down)));
    for (ptrdiff_t i = 0; allocated && i < in->count; i++) {
        const Picture from = values_of(plane_of(in, i)), to = values_of(plane_of(out, i));
        if (arithmetic.single) {
            allocated = transposed_pass(single_vertical_pass, &from, channels, &x, &between);
            if (allocated) single_vertical_pass(&between, &y, &(Picture){to.bytes, between.width, to.height, item_size, to.stride});
        } else if (x.inputs == x.outputs) {
            allocated = resize_columns(&from, &down, &to);
        } else {
            allocated = transposed_pass(vertical_pass, &from, channels, &across, y.inputs == y.outputs ? &to : &between);
            if (allocated && y.inputs != y.outputs) allocated = resize_columns(&between, &down, &to);
        }
    }
    free(between.bytes), free_weights(&x), free_weights(&y), free_taps(&across), free_taps(&down);
    return allocated;
}
