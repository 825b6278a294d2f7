/* The scans of a progressive JPEG, read side by side, one row of MCUs at a time. Nothing here needs libjpeg. */
#pragma once

#include "codes.h"

#define MOST_COMPONENTS 3
#define SCAN_LOOKUP_BITS 10
/* No MCU is longer, so reading one needs no bounds check. */
#define SCAN_SLACK 512

/* One component's blocks in the current row of MCUs. */
typedef struct {
    int across, down;       /* in one MCU */
    int columns, rows;      /* in the picture, without those that only fill up an MCU */
    int stride;             /* in a row, with them */
    int16_t (*values)[64];  /* in zigzag order */
    uint64_t *nonzero;      /* a bit for each AC coefficient, kept even where the values are not */
} Blocks;

/* A code and the bits that go with it. */
typedef struct {
    uint8_t bits;  /* of both; none means that they are longer than a lookup, or a flaw */
    uint8_t run;   /* of zeros before the coefficient, or END_OF_BAND */
    int16_t value; /* shifted into place; or how many more blocks have nothing in the band */
} Symbol;

typedef struct {
    Symbol symbols[1 << SCAN_LOOKUP_BITS];
    Code codes[1 << SCAN_LOOKUP_BITS];
} Lookup;

typedef struct {
    int count; /* of components */
    Blocks *components[MOST_COMPONENTS];
    Huffman tables[MOST_COMPONENTS];
    int first, last, shift; /* the band of coefficients, and the lowest bit that they get */
    bool refines;
    unsigned restart_interval;
    const uint8_t *file, *file_end; /* what is unread, with the marker that ends it */

    uint8_t *segment; /* as long as the data, and SCAN_SLACK more */
    const uint8_t *segment_end;
    Bits bits;
    unsigned mcus_to_restart, restarts, empty_bands, predictions[MOST_COMPONENTS];
    Lookup *lookups; /* for each component */
} Scan;

/* Both return false at any flaw in the data. Values are kept for MCU columns `first` to `last` only. */
bool start_scan(Scan *scan);
bool read_scan_row(Scan *scan, int row, int first, int last);
/* Moves a block's values to their natural order in `out`, which is zeroed already. */
void take_block(Blocks *blocks, int index, int16_t *out);
