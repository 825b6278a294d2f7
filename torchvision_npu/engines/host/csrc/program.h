/* A program is a flat list of instructions. One reads a picture, others change it, and others store it. */
#pragma once

#include <float.h>

#include "picture.h"

#define LONGEST_SIDE (1 << 20)
#define TABLES_SIZE (RGBX * 256)

INLINE bool is_side(long long length) { return length >= 1 && length <= LONGEST_SIDE; }

/* An extent that was rounded to single precision, as Pillow's is, can end just past the image. */
INLINE bool is_axis(const Axis *axis) {
    return is_side(axis->in_size) && is_side(axis->out_size) && axis->origin >= 0 && axis->extent > 0 &&
           axis->origin + axis->extent * (1 - FLT_EPSILON) <= axis->in_size && axis->first >= 0 && axis->count > 0 &&
           axis->first <= axis->out_size - axis->count;
}
INLINE bool is_item_size(size_t size) { return size == 1 || size == 2 || size == 4 || size == 8; }
INLINE bool is_depth(int depth) { return depth == GRAY || depth == RGBX; }

/* A letter of a signature: i, a whole number that no sum of a few overflows; l, any of 64 bits; f, a real
   number; b, bytes, or None for no bytes; p, a picture. */
typedef union {
    int i;
    long long l;
    double f;
    struct {
        const uint8_t *bytes;
        size_t size;
    };
    const Picture *p;
} Argument;

typedef struct {
    int operation; /* its place in OPERATIONS */
    const Argument *arguments;
    Picture result; /* of "picture", whose `memory` the caller frees */
    void *memory;
    double seconds;
} Instruction;

/* A failed write gives its errno. */
enum { DONE = 0, UNREADABLE = -1, INVALID = -2, NO_MEMORY = -3 };

typedef struct {
    Instruction *first, *end;
    int status;
} Program;

typedef struct Machine Machine;

/* Before any other operation, an array is loaded as a picture, and the tables that wait are applied. */
enum { READS = 1, TAKES_ARRAY = 2, TABLES_MAY_WAIT = 4 };

typedef struct {
    const char *name, *signature;
    int (*run)(Machine *, const Argument *);
    int traits;
} Operation;

extern const Operation OPERATIONS[]; /* up to one with no name */

/* The threads end with the call, which makes a later fork safe. */
void run_programs(Program *programs, size_t count, int threads);
