/* torchvision's Gaussian blur. Its sum is torch's: fused multiply-adds over the 2-D kernel, row by row, from zero.

   A separable estimate is much quicker, and is never further from that sum than a margin worked out from the kernel.
   So only the values within that margin of a half are summed again in torch's order.
   Rows are treated as bytes, so one loop serves every channel. */
#include "exact.h"

#include <float.h>

/* Dropping more of the estimate's outer weights would widen the margin by more than the shorter passes save. */
#define NEGLIGIBLE_WEIGHT 3e-7

/* A run is LANES values that lie a word apart, which one vector loads. Each sum waits for its last multiply-add,
   so RUNS runs are summed side by side. That keeps up with torch even if every value is near a half. */
enum { LANES = 8, WORD = 4, RUNS = 8 };

typedef struct {
    float *weights; /* from the centre outwards */
    int radius;
} Pass;

typedef struct {
    ptrdiff_t offset; /* in bytes, from the centre */
    float weight;
} Tap;

typedef struct {
    Pass across, down;
    float margin;
    Tap *taps, *end; /* in torch's order, without those that weigh nothing */
} Plan;

typedef struct {
    const uint8_t *from;
    uint8_t *to, *row_end;
} Run;

bool is_blur_kernel(const BlurKernel *kernel) {
    double total = 0;
    for (size_t i = 0; i < (size_t)kernel->width * kernel->height; i++) {
        if (kernel->weights[i] < 0) return false;
        total += kernel->weights[i];
    }
    return kernel->width % 2 && kernel->height % 2 && fabs(total - 1) < 1e-3;
}

/* Sums the kernel's `count` lines, which start `spacing` apart and hold `length` weights that are `step` apart. */
static Pass pass_of(const float *kernel, int count, ptrdiff_t spacing, int length, ptrdiff_t step, float *weights) {
    int radius = count / 2;
    for (int k = 0; k <= radius; k++) {
        double sum = 0;
        for (int i = 0; i < length; i++) sum += kernel[(radius + k) * spacing + i * step];
        weights[k] = (float)sum;
    }
    for (double dropped = 0; radius && dropped + weights[radius] < NEGLIGIBLE_WEIGHT; radius--) dropped += weights[radius];
    return (Pass){weights, radius};
}

static double weight_at(Pass pass, int distance) { return abs(distance) <= pass.radius ? pass.weights[abs(distance)] : 0; }

/* Lists the taps, and bounds the distance between the estimate and torch's sum for any picture. */
static void finish_plan(Plan *plan, const BlurKernel *kernel, const Picture *in) {
    double too_much = 0, too_little = 0, largest_sum = 0, torch_error = 0;
    const float *weight = kernel->weights;
    plan->end = plan->taps;
    for (int y = -(kernel->height / 2); y <= kernel->height / 2; y++)
        for (int x = -(kernel->width / 2); x <= kernel->width / 2; x++, weight++) {
            const double excess = weight_at(plan->down, y) * weight_at(plan->across, x) - *weight;
            if (excess > 0) too_much += 255 * excess;
            else too_little -= 255 * excess;
            if (*weight == 0) continue;
            *plan->end++ = (Tap){y * in->stride + x * in->depth, *weight};
            /* A multiply-add is off by at most half of the sum's last place, and by no more than what it adds. */
            const double largest_term = 255.0 * *weight;
            largest_sum += largest_term;
            torch_error += fmin(largest_term, ldexp(FLT_EPSILON / 2, ilogb(largest_sum + torch_error)));
        }
    /* No term of the estimate is rounded more often than this on its way to a level. */
    const int roundings = plan->across.radius + plan->down.radius + 8;
    const double own_error = roundings * (FLT_EPSILON / 2) * (256 + too_much);
    plan->margin = (float)(fmax(too_much, too_little) + torch_error + own_error);
}

/* Down the columns into `line`, then along it into `sums`. Two distances a loop halve the trips through each. */
INLINE void estimate_row(const Picture *in, int y, const Plan *plan, float *restrict line, float *restrict sums) {
    const Pass across = plan->across, down = plan->down;
    const ptrdiff_t length = row_size(in), depth = in->depth, stride = in->stride, border = depth * across.radius;
    const uint8_t *restrict centre = bytes_of(in, y) - border;
    for (ptrdiff_t i = 0; i < length + 2 * border; i++) line[i] = down.weights[0] * centre[i];
    for (int k = 1; k <= down.radius; k += 2) {
        const int far = smaller(k + 1, down.radius);
        const float weight = down.weights[k], far_weight = far > k ? down.weights[far] : 0;
        for (ptrdiff_t i = 0; i < length + 2 * border; i++)
            line[i] += weight * (float)(centre[i - stride * k] + centre[i + stride * k]) +
                       far_weight * (float)(centre[i - stride * far] + centre[i + stride * far]);
    }
    line += border;
    for (ptrdiff_t i = 0; i < length; i++) sums[i] = across.weights[0] * line[i];
    for (int k = 1; k <= across.radius; k += 2) {
        const int far = smaller(k + 1, across.radius);
        const float weight = across.weights[k], far_weight = far > k ? across.weights[far] : 0;
        for (ptrdiff_t i = 0; i < length; i++)
            sums[i] += weight * (line[i - depth * k] + line[i + depth * k]) +
                       far_weight * (line[i - depth * far] + line[i + depth * far]);
    }
}

INLINE void round_row(const float *restrict sums, ptrdiff_t length, float margin, uint8_t *restrict levels,
                      uint8_t *restrict is_doubtful) {
    for (ptrdiff_t i = 0; i < length; i++) {
        const int lowest = (int)(sums[i] + (0.5f - margin)), highest = (int)(sums[i] + (0.5f + margin));
        levels[i] = (uint8_t)lowest, is_doubtful[i] = lowest != highest;
    }
}

INLINE void sum_as_torch(const Plan *plan, const Run runs[RUNS]) {
    float sums[RUNS][LANES] = {0};
    for (const Tap *tap = plan->taps; tap < plan->end; tap++)
        UNROLLED for (int r = 0; r < RUNS; r++) {
            const uint8_t *words = runs[r].from + tap->offset;
            _Pragma("GCC unroll 1") /* or the lanes become scalars before the compiler sees a vector in them */
            for (int lane = 0; lane < LANES; lane++)
                sums[r][lane] = fmaf((float)red(pixel_at(words, lane, WORD)), tap->weight, sums[r][lane]);
        }
    for (int r = 0; r < RUNS; r++)
        for (int lane = 0; lane < LANES && lane * WORD < runs[r].row_end - runs[r].to; lane++)
            runs[r].to[lane * WORD] = (uint8_t)(int)nearbyintf(sums[r][lane]);
}

/* `in` is the inside of a padded picture. */
INLINE void blur_rows_body(const Picture *in, const Plan *plan, float *line, float *sums, uint8_t *is_doubtful,
                           const Picture *out) {
    const ptrdiff_t length = row_size(in);
    Run runs[RUNS];
    int count = 0;
    for (int y = 0; y < in->height; y++) {
        uint8_t *levels = bytes_of(out, y);
        estimate_row(in, y, plan, line, sums);
        round_row(sums, length, plan->margin, levels, is_doubtful);
        for (uint8_t *at = is_doubtful; (at = memchr(at, true, is_doubtful + length - at));) {
            runs[count++] = (Run){bytes_of(in, y) + (at - is_doubtful), levels + (at - is_doubtful), levels + length};
            for (int lane = 0; lane < LANES; lane++) at[lane * WORD] = false;
            if (count == RUNS) sum_as_torch(plan, runs), count = 0;
        }
    }
    if (!count) return;
    while (count < RUNS) runs[count++] = runs[0];
    sum_as_torch(plan, runs);
}
VECTORISED(blur_rows,
           (const Picture *in, const Plan *plan, float *line, float *sums, uint8_t *is_doubtful, const Picture *out),
           (in, plan, line, sums, is_doubtful, out))

bool blur(const Picture *in, const BlurKernel *kernel, const Picture *out) {
    const int width = kernel->width, height = kernel->height;
    Picture padded = dense(NULL, in->width + width - 1, in->height + height - 1, in->depth);
    const size_t length = row_size(&padded), overrun = LANES * WORD; /* a run may pass the end of its row */
    padded.bytes = malloc(length * padded.height + overrun);
    uint8_t *is_doubtful = malloc(length + overrun);
    float *rows = malloc(2 * length * sizeof(float)), *weights = malloc((width + height) * sizeof(float));
    Plan plan = {.taps = malloc((size_t)width * height * sizeof(Tap))};
    const bool allocated = padded.bytes && is_doubtful && rows && weights && plan.taps;
    if (allocated) {
        pad(in, width / 2, height / 2, PAD_REFLECT, 0, &padded);
        const Picture inside = part_of(&padded, width / 2, height / 2, in->width, in->height);
        plan.across = pass_of(kernel->weights, width, 1, height, width, weights);
        plan.down = pass_of(kernel->weights, height, width, width, 1, weights + width);
        finish_plan(&plan, kernel, &inside);
        blur_rows(&inside, &plan, rows, rows + length, is_doubtful, out);
    }
    free(padded.bytes), free(is_doubtful), free(rows), free(weights), free(plan.taps);
    return allocated;
}
