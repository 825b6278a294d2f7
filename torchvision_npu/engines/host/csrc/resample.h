/* What the plain and the vector resampling passes share. */
#pragma once

#include "picture.h"

#define WEIGHT_BITS 22
#define HALF (1 << (WEIGHT_BITS - 1))

/* Two neighbouring weights, each `high * 256 + low`: vector units multiply 16-bit numbers fastest. */
typedef struct {
    int16_t high[2], low[2];
} WeightPair;

/* Output `i` sums `2 * pairs` inputs from `start[i]` on. Padding has weight 0, and lies past the
   input's end only when the input is shorter than `2 * pairs`. */
typedef struct {
    int pairs;
    int *start;
    WeightPair *weights;
} Taps;

INLINE int weight_at(const WeightPair *pairs, int tap) {
    return pairs[tap / 2].high[tap % 2] * 256 + pairs[tap / 2].low[tap % 2];
}

/* Each returns how many leading columns it filled; the plain pass does the rest. */
int horizontal_vector_pass(const Picture *in, const Taps *taps, const Picture *out);
int vertical_vector_pass(const Picture *in, const Taps *taps, const Picture *out);
