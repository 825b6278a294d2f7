/* Writes levels through a table into any layout, such as a vision model's patches. */
#include "picture.h"

enum { LINE = 64, AHEAD = 28 * LINE, SHORT = 32 };

/* The two innermost axes. A constant `count` lets the compiler unroll a short run. */
#define DEFINE_RUNS(type)                                                                                          \
    INLINE void runs_of_##type(const uint8_t *restrict in, const type *restrict table, type *restrict out,         \
                               PieceAxis outer, PieceAxis inner, const int64_t count) {                            \
        for (int64_t i = 0; i < outer.length; i++, in += outer.source_step, out += outer.step, table += 256 * outer.row_step) { \
            __builtin_prefetch((void *)((uintptr_t)out + AHEAD), 1);                                               \
            UNROLLED for (int64_t k = 0; k < count; k++)                                                           \
                out[k * inner.step] = table[256 * k * inner.row_step + in[k * inner.source_step]];                 \
        }                                                                                                          \
    }                                                                                                              \
    __attribute__((optimize("no-tree-vectorize"))) /* gathers are no faster */                                     \
    static void scatter_##type(const uint8_t *in, const void *table, void *out, PieceAxis outer, PieceAxis inner) { \
        const int64_t step = inner.source_step, count = inner.length;                                              \
        if (inner.step == 1 && count == 3) return runs_of_##type(in, table, out, outer, (PieceAxis){3, 1, step, inner.row_step}, 3); \
        if (inner.step != 1 || inner.row_step || (step != 1 && step != 3)) return runs_of_##type(in, table, out, outer, inner, count); \
        if (count <= SHORT) return RUNS_OF_ONE_CHANNEL(type, in, table, out, outer, count);                        \
        for (int64_t i = 0, lines = count / 16; i < outer.length; i++) {                                           \
            const uint8_t *from = in + i * outer.source_step;                                                      \
            const type *values = (const type *)table + 256 * i * outer.row_step;                                   \
            type *to = (type *)out + i * outer.step;                                                               \
            RUNS_OF_ONE_CHANNEL(type, from, values, to, ((PieceAxis){lines, 16, 16 * step, 0}), 16);               \
            for (int64_t k = 16 * lines; k < count; k++) to[k] = values[from[k * step]];                           \
        }                                                                                                          \
    }
#define RUNS_WITH_STEP(type, in, table, out, outer, count, step)                                  \
    (count == 14   ? runs_of_##type(in, table, out, outer, (PieceAxis){14, 1, step, 0}, 14)       \
     : count == 16 ? runs_of_##type(in, table, out, outer, (PieceAxis){16, 1, step, 0}, 16)       \
                   : runs_of_##type(in, table, out, outer, (PieceAxis){count, 1, step, 0}, count))
#define RUNS_OF_ONE_CHANNEL(...) (step == 1 ? RUNS_WITH_STEP(__VA_ARGS__, 1) : RUNS_WITH_STEP(__VA_ARGS__, 3))

DEFINE_RUNS(uint8_t)
DEFINE_RUNS(uint16_t)
DEFINE_RUNS(uint32_t)
DEFINE_RUNS(uint64_t)

static void scatter_from(const uint8_t *in, const uint8_t *table, int item_size, uint8_t *out, const PieceAxis *axes, int count) {
    if (count > 2) {
        for (int64_t i = 0; i < axes->length; i++)
            scatter_from(in + i * axes->source_step, table ? table + i * axes->row_step * 256 * item_size : NULL, item_size,
                         out + i * axes->step * item_size, axes + 1, count - 1);
    } else if (!table) {
        for (int64_t i = 0; i < axes->length; i++)
            copy_values(in + i * axes->source_step, axes[1].source_step, axes[1].length, 1, out + i * axes->step, axes[1].step);
    } else {
        (item_size == 1 ? scatter_uint8_t : item_size == 2 ? scatter_uint16_t : item_size == 4 ? scatter_uint32_t : scatter_uint64_t)(
            in, table, out, axes[0], axes[1]);
    }
}

void scatter(const uint8_t *in, const void *table, int item_size, void *out, const PieceAxis *given, int count) {
    PieceAxis axes[2 + MOST_AXES] = {{1}, {1}}, *last = axes + 1;
    for (const PieceAxis *next = given; next < given + count; next++) {
        const int64_t n = next->length;
        const bool continues = last->step == n * next->step && last->source_step == n * next->source_step && last->row_step == n * next->row_step;
        const int64_t length = continues ? last->length * n : n;
        *(last += !continues) = *next;
        last->length = length;
    }
    scatter_from(in, table, item_size, out, axes, (int)(last - axes) + 1);
}

INLINE void to_levels_body(const float *restrict in, size_t count, uint8_t *restrict out, bool *are_whole) {
    uint32_t differing = 0;
    for (size_t start = 0; start < count && !differing; start += 4096) {
        const size_t stop = count - start < 4096 ? count : start + 4096;
        for (size_t i = start; i < stop; i++) {
            /* The sum's last byte is the nearest level, with no conversion that could be out of range. */
            const union { float value; uint32_t bits; } given = {in[i]}, sum = {in[i] + 0x1p23f}, level = {(float)(int)(sum.bits & 255)};
            differing |= given.bits ^ level.bits, out[i] = (uint8_t)sum.bits;
        }
    }
    *are_whole = !differing;
}
VECTORISED(to_levels, (const float *in, size_t count, uint8_t *out, bool *are_whole), (in, count, out, are_whole))
