/* Resizing with Pillow's results: two passes, 22-bit weights, and rounding to 8 bits between them. */
#include "resample.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

static const double SUPPORT[FILTER_COUNT] = {[LANCZOS] = 3, [BILINEAR] = 1, [BICUBIC] = 2, [BOX] = 0.5, [HAMMING] = 1};

/* The order of operations, and Hamming's single-precision constants, decide the last bit. */
INLINE double filter_at(int filter, double offset) {
    double x = fabs(offset);
    switch (filter) {
    case BILINEAR: return x < 1 ? 1 - x : 0;
    case BICUBIC: return x < 1 ? (1.5 * x - 2.5) * x * x + 1 : x < 2 ? (((x - 5) * x + 8) * x - 4) * -0.5 : 0;
    case BOX: return offset > -0.5 && offset <= 0.5;
    case HAMMING: return x == 0 ? 1 : x < 1 ? sinc(x) * (0.54f + 0.46f * cos(x * M_PI)) : 0;
    default: return offset >= -3 && offset < 3 ? sinc(offset) * sinc(offset / 3) : 0;
    }
}

/* Walks along an axis's outputs, giving each one's centre and the inputs under its filter. */
typedef struct {
    const Axis *axis;
    int filter, index, start, stop;
    double scale, stretch, centre;
} Walk;

static Walk begin_walk(const Axis *axis, int filter) {
    Walk walk = {.axis = axis, .filter = filter, .index = axis->first - 1, .scale = axis->extent / axis->out_size};
    walk.stretch = walk.scale > 1 ? walk.scale : 1;
    return walk;
}

INLINE void step(Walk *walk) {
    const Axis *axis = walk->axis;
    walk->index++;
    if (walk->filter != NEAREST) {
        double reach = SUPPORT[walk->filter] * walk->stretch;
        walk->centre = axis->origin + (walk->index + 0.5) * walk->scale;
        walk->start = clamp((int)(walk->centre - reach + 0.5), 0, axis->in_size - 1);
        walk->stop = clamp((int)(walk->centre + reach + 0.5), walk->start + 1, axis->in_size);
        return;
    }
    /* Pillow finds the nearest pixel by repeated addition, whose rounding errors count. */
    if (walk->index == axis->first) {
        walk->centre = axis->origin + walk->scale * 0.5;
        for (int i = 0; i < axis->first; i++) walk->centre += walk->scale;
    } else {
        walk->centre += walk->scale;
    }
    walk->start = clamp((int)walk->centre, 0, axis->in_size - 1);
    walk->stop = walk->start + 1;
}

static bool is_unchanged(const Axis *axis) {
    return axis->out_size == axis->in_size && axis->origin == 0 && axis->extent == axis->in_size;
}

/* Returns the most inputs that any one output reads. */
static int survey(const Axis *axis, int filter, int *start, int *stop) {
    Walk walk = begin_walk(axis, filter);
    int widest = 1;
    for (int i = 0; i < axis->count; i++) {
        step(&walk);
        if (i == 0) *start = walk.start;
        if (walk.stop - walk.start > widest) widest = walk.stop - walk.start;
    }
    *stop = walk.stop;
    return widest;
}

static int effective_filter(const Axis *axis, int filter) { return is_unchanged(axis) ? NEAREST : filter; }

void needed_span(const Axis *axis, int filter, int *start, int *stop) {
    survey(axis, effective_filter(axis, filter), start, stop);
}

bool make_taps(const Axis *axis, int filter, bool reversed, Taps *taps) {
    int span_start = 0, span_stop = 0;
    filter = effective_filter(axis, filter);
    const int widest = survey(axis, filter, &span_start, &span_stop);
    *taps = (Taps){.inputs = span_stop - span_start, .pairs = (widest + 1) / 2, .bits = WIDE_BITS, .wide = true};
    double *exact = malloc(widest * sizeof(double));
    int *rounded = malloc(widest * sizeof(int));
    bool allocated = allocate_taps(taps, axis->count) && exact && rounded;

    Walk walk = begin_walk(axis, filter);
    double shrink = 1 / walk.stretch;
    for (int i = 0; allocated && i < axis->count; i++) {
        step(&walk);
        int count = walk.stop - walk.start;
        double total = 0;
        for (int k = 0; k < count; k++)
            total += exact[k] = filter == NEAREST ? 1 : filter_at(filter, (k + walk.start - walk.centre + 0.5) * shrink);
        for (int k = 0; k < count; k++) {
            double share = total == 0 ? exact[k] : exact[k] / total;
            rounded[k] = (int)(copysign(0.5, share) + share * (1 << WIDE_BITS));
        }
        set_taps(taps, reversed ? axis->count - 1 - i : i, walk.start - span_start, rounded, count);
    }
    free(exact), free(rounded);
    return allocated;
}

static bool resample_rows(const Picture *in, const Taps *taps, const Picture *out) {
    if (in->depth == GRAY) return transposed_pass(vertical_pass, in, 1, taps, out);
    horizontal_pass(in, taps, out);
    return true;
}

static void list_nearest(const Axis *axis, bool reversed, int *indices) {
    Walk walk = begin_walk(axis, NEAREST);
    for (int i = 0, span_start = 0; i < axis->count; i++) {
        step(&walk);
        if (i == 0) span_start = walk.start;
        indices[reversed ? axis->count - 1 - i : i] = walk.start - span_start;
    }
}

static bool resample_nearest(const Picture *in, const Axis *x, const Axis *y, bool mirror, const Picture *out) {
    int *columns = malloc((size_t)(x->count + y->count) * sizeof(int));
    if (!columns) return false;
    list_nearest(x, mirror, columns), list_nearest(y, false, columns + x->count);
    pick_pixels(in, columns, columns + x->count, out);
    free(columns);
    return true;
}

/* The first pass, on strips that are premultiplied as they are needed, and so stay in the processor's cache. */
static bool premultiplied_pass(const Picture *in, const Taps *taps, bool is_vertical, const Picture *out) {
    enum { COLUMNS = 64, ROWS = 8 };
    const int length = is_vertical ? in->width : in->height, thickness = smaller(length, is_vertical ? COLUMNS : ROWS);
    const Picture strip = allocate_picture(is_vertical ? thickness : in->width, is_vertical ? in->height : thickness, RGBX);
    if (!strip.bytes) return false;
    for (int next = 0; next < length; next += thickness) {
        const int at = smaller(next, length - thickness), left = is_vertical ? at : 0, top = is_vertical ? 0 : at;
        const Picture from = part_of(in, left, top, strip.width, strip.height);
        const Picture to = part_of(out, left, top, is_vertical ? thickness : out->width, is_vertical ? out->height : thickness);
        convert_alpha(&from, PREMULTIPLY, &strip);
        if (is_vertical) vertical_pass(&strip, taps, &to);
        else horizontal_pass(&strip, taps, &to);
    }
    free(strip.bytes);
    return true;
}

bool resample(const Picture *in, const Axis *x, const Axis *y, int filter, bool vertical_first, bool mirror,
              bool premultiplies, const Picture *out) {
    if (filter == NEAREST) return resample_nearest(in, x, y, mirror, out);
    Taps across = {0}, down = {0};
    const Picture between =
        allocate_picture(vertical_first ? in->width : out->width, vertical_first ? out->height : in->height, in->depth);
    bool allocated = between.bytes && make_taps(x, filter, mirror, &across) && make_taps(y, filter, false, &down);
    if (allocated && premultiplies) allocated = premultiplied_pass(in, vertical_first ? &down : &across, vertical_first, &between);
    else if (allocated && vertical_first) vertical_pass(in, &down, &between);
    else if (allocated) allocated = resample_rows(in, &across, &between);
    if (allocated && vertical_first) allocated = resample_rows(&between, &across, out);
    else if (allocated) vertical_pass(&between, &down, out);
    free_taps(&across), free_taps(&down), free(between.bytes);
    return allocated;
}
