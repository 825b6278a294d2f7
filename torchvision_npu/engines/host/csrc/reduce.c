/* Pillow's `reduce`: the mean of each block of pixels. Blocks at the right and bottom edges may be smaller. */
#include "picture.h"

INLINE void add_row(const uint8_t *restrict row, ptrdiff_t count, bool is_first, uint16_t *restrict sums) {
    if (is_first) for (ptrdiff_t i = 0; i < count; i++) sums[i] = row[i];
    else for (ptrdiff_t i = 0; i < count; i++) sums[i] += row[i];
}

/* No sum leaves its 16 bits, so a pixel's four are added as one number. */
typedef uint64_t __attribute__((may_alias)) FourSums;
#define ADD_RUNS(Sums)                                                          \
    for (ptrdiff_t x = 0; x < count; x++) {                                     \
        Sums total = 0;                                                         \
        for (int k = 0; k < run; k++) total += ((const Sums *)in)[x * run + k]; \
        ((Sums *)out)[x] = total;                                               \
    }

INLINE void add_runs(const uint16_t *restrict in, ptrdiff_t count, int run, int depth, uint16_t *restrict out) {
    if (depth == GRAY) ADD_RUNS(uint16_t)
    else ADD_RUNS(FourSums)
}

/* Pillow multiplies by a reciprocal that it has worked out in single precision. */
INLINE void divide(const uint16_t *restrict sums, ptrdiff_t count, uint32_t area, uint8_t *restrict out) {
    const uint32_t reciprocal = (uint32_t)(16777216.0f / (float)area);
    for (ptrdiff_t i = 0; i < count; i++) out[i] = (uint8_t)((sums[i] + area / 2) * reciprocal >> 24);
}

INLINE void average_blocks(const uint16_t *columns, int count, int across, int rows, int depth, uint16_t *sums, uint8_t *out) {
    switch (across) { /* a constant lets the compiler vectorise */
    case 2: add_runs(columns, count, 2, depth, sums); break;
    case 3: add_runs(columns, count, 3, depth, sums); break;
    case 4: add_runs(columns, count, 4, depth, sums); break;
    default: add_runs(columns, count, across, depth, sums);
    }
    divide(sums, (ptrdiff_t)count * depth, across * rows, out);
}

INLINE void reduce_rows_body(const Picture *in, int across, int down, bool premultiplies, uint16_t *scratch, const Picture *out) {
    const int depth = in->depth, whole = in->width / across, rest = in->width % across;
    uint16_t *columns = scratch, *sums = scratch + row_size(in);
    const Picture premultiplied = dense(sums, in->width, 1, depth);
    for (int y = 0; y < out->height; y++) {
        const int rows = smaller(down, in->height - y * down);
        for (int k = 0; k < rows; k++) {
            const Picture row = part_of(in, 0, y * down + k, in->width, 1);
            if (premultiplies) convert_alpha(&row, PREMULTIPLY, &premultiplied);
            add_row(premultiplies ? premultiplied.bytes : row.bytes, row_size(in), k == 0, columns);
        }
        uint8_t *to = bytes_of(out, y);
        average_blocks(columns, whole, across, rows, depth, sums, to);
        if (rest) average_blocks(columns + whole * across * depth, 1, rest, rows, depth, sums, to + whole * depth);
    }
}
VECTORISED(reduce_rows, (const Picture *in, int across, int down, bool premultiplies, uint16_t *scratch, const Picture *out),
           (in, across, down, premultiplies, scratch, out))

bool reduce(const Picture *in, int across, int down, bool premultiplies, const Picture *out) {
    uint16_t *scratch = malloc(2 * row_size(in) * sizeof *scratch);
    if (!scratch) return false;
    reduce_rows(in, across, down, premultiplies, scratch, out);
    free(scratch);
    return true;
}

void clear_spare_of_whole_blocks(const Picture *in, int across, int down, const Picture *out) {
    for (int y = 0; y < in->height / down; y++)
        for (int x = 0; x < in->width / across; x++) bytes_of(out, y)[4 * x + 3] = 0;
}
