/* The passes that Pillow's resize and torch's are both made of. */
#pragma once

#include <math.h>

#include "picture.h"

#define WIDE_BITS 22

INLINE double sinc(double x) { return x == 0 ? 1 : sin(x * M_PI) / (x * M_PI); }

/* Two neighbouring weights, each `high * 256 + low`: vector units multiply 16-bit numbers fastest. */
typedef struct {
    int16_t high[2], low[2];
} WeightPair;

/* Output `i` sums `2 * pairs` of the `inputs` from `start[i]` on. Padding has weight 0, and lies past the
   input's end only when the input is shorter than `2 * pairs`. */
typedef struct {
    int inputs, pairs;
    int bits;  /* after the weights' binary point */
    bool wide; /* with WIDE_BITS; otherwise every weight fits in `low`, which halves the work */
    int *start;
    WeightPair *weights;
} Taps;

/* passes.c. Fill in the rest of `taps` first. It needs freeing even on failure. */
bool allocate_taps(Taps *taps, int outputs);
void free_taps(Taps *taps);
void set_taps(const Taps *taps, int output, int first_input, const int *weights, int count);

/* resample.c: Pillow's, from the start of the needed span. */
bool make_taps(const Axis *axis, int filter, bool reversed, Taps *taps);
/* tensor_resize.c: torch's for uint8, for every output. */
bool make_tensor_taps(int inputs, int outputs, int filter, bool fused, Taps *taps);

/* A pass that resamples columns, of any depth. */
typedef void ColumnPass(const Picture *in, const void *taps, const Picture *out);
ColumnPass vertical_pass;
void horizontal_pass(const Picture *in, const Taps *taps, const Picture *out); /* of RGBX, with wide taps */
/* Resamples rows with a pass for columns, by transposing a band of rows at a time. Both pictures hold
   single values, `channels` of them to a pixel. */
#define BAND 32
bool transposed_pass(ColumnPass *pass, const Picture *in, int channels, const void *taps, const Picture *out);
/* For each output pixel, the input pixel at that column and row. */
void pick_pixels(const Picture *in, const int *columns, const int *rows, const Picture *out);

/* passes_vector.c. They return how many leading pixels, or bytes, of each row they filled. */
int horizontal_vector_pass(const Picture *in, const Taps *taps, const Picture *out);
int vertical_vector_pass(const Picture *in, const Taps *taps, const Picture *out);
