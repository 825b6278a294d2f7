/* Passes a progressive JPEG off to libjpeg as a baseline one, whose blocks come from progressive.c.

   libjpeg would hold every coefficient of the picture, and read all of them first. This way one row of MCUs is held,
   and reading stops at the last row that is wanted. libjpeg sees only the first scan's header, so all that could
   make it fail after that is checked here. */
#include <limits.h>

#include "jpeg.h"
#include "progressive.h"

#include <jerror.h>

#define MOST_SCANS 256
#define UNSEEN (-1)
#define REQUIRE(condition) \
    if (!(condition)) ERREXIT(jpeg, JERR_BAD_PROG_SCRIPT)

enum { SOF0 = 0xC0, DHT = 0xC4, SOI = 0xD8, SOS = 0xDA, DRI = 0xDD };

struct Progression {
    Blocks components[MOST_COMPONENTS];
    Scan *scans[MOST_SCANS];
    int count, row, column, first_column, last_column;
    /* While the headers are read: */
    Huffman tables[2][NUM_HUFF_TBLS]; /* for DC and for AC */
    unsigned restart_interval;
    int8_t lowest_bits[MOST_COMPONENTS][DCTSIZE2];
};

static void *zeroed(j_decompress_ptr jpeg, size_t size) {
    return memset(jpeg->mem->alloc_large((j_common_ptr)jpeg, JPOOL_PERMANENT, size), 0, size);
}

static void read_tables(j_decompress_ptr jpeg, Progression *all, const uint8_t *at, const uint8_t *end) {
    while (at < end) {
        REQUIRE(end - at > 16 && !(at[0] & ~0x13));
        int count = 0;
        for (int length = 1; length <= 16; length++) count += at[length];
        REQUIRE(count <= 256 && count <= end - at - 17);
        all->tables[at[0] >> 4][at[0] & 3] = (Huffman){at + 1, at + 17};
        at += 17 + count;
    }
}

/* Returns its largest symbol. */
static int check_table(j_decompress_ptr jpeg, Huffman table) {
    REQUIRE(table.counts);
    int largest = 0;
    for (int length = 1, code = 0; length <= 16; length++, code *= 2) {
        REQUIRE((code += table.counts[length - 1]) < 1 << length);
        for (int i = 0; i < table.counts[length - 1]; i++) largest = larger(largest, *table.symbols++);
    }
    return largest;
}

static void add_component(j_decompress_ptr jpeg, Progression *all, Scan *scan, int component, int tables) {
    Blocks *blocks = scan->components[scan->count] = &all->components[component];
    int8_t *lowest = all->lowest_bits[component];
    REQUIRE(!scan->first || lowest[0] != UNSEEN);
    for (int at = scan->first; at <= scan->last; at++) {
        REQUIRE(lowest[at] == (scan->refines ? scan->shift + 1 : UNSEEN));
        lowest[at] = (int8_t)scan->shift;
    }
    if (scan->first || !scan->refines) {
        const int number = scan->first ? tables & 15 : tables >> 4;
        REQUIRE(number < NUM_HUFF_TBLS);
        const int largest = check_table(jpeg, scan->tables[scan->count] = all->tables[scan->first > 0][number]);
        /* libjpeg fails if the sum of the DC differences overflows. */
        REQUIRE(scan->first || (largest < 16 && (int64_t)blocks->stride * (blocks->rows + blocks->down) << largest <= INT_MAX));
    }
    scan->count++;
}

/* Returns the marker after the scan's data. */
static const uint8_t *read_scan(j_decompress_ptr jpeg, Progression *all, const uint8_t *at, const uint8_t *data,
                                const uint8_t *file_end) {
    REQUIRE(all->count < MOST_SCANS && data - at >= 6 && data - at == 4 + 2 * at[0]);
    const int count = *at++, high = data[-1] >> 4;
    Scan *scan = all->scans[all->count++] = zeroed(jpeg, sizeof(Scan));
    *scan = (Scan){.first = data[-3], .last = data[-2], .shift = data[-1] & 15, .refines = high > 0,
                   .restart_interval = all->restart_interval, .file = data};
    REQUIRE(scan->first ? count == 1 && scan->first <= scan->last && scan->last < DCTSIZE2 : !scan->last);
    REQUIRE(scan->shift <= 13 && (!high || high == scan->shift + 1));
    for (int component = 0; component < jpeg->num_components && scan->count < count; component++)
        if (jpeg->comp_info[component].component_id == at[0]) add_component(jpeg, all, scan, component, at[1]), at += 2;
    const uint8_t *marker = marker_after_scan(data, file_end);
    REQUIRE(scan->count == count && marker);
    scan->file_end = marker + 2;
    return marker;
}

static const uint8_t *read_segments(j_decompress_ptr jpeg, Progression *all, const uint8_t *at, const uint8_t *end) {
    for (;;) {
        REQUIRE(end - at >= 2 && at[0] == 0xFF);
        const int marker = at[1];
        if (marker == JPEG_EOI) return at + 2;
        /* These have no length. */
        REQUIRE(marker >= SOF0 && marker != 0xFF && (marker < JPEG_RST0 || marker > SOI) && end - at >= 4);
        const int length = at[2] << 8 | at[3];
        REQUIRE(length >= 2 && length <= end - at - 2);
        const uint8_t *content = at + 4;
        at += 2 + length;
        if (marker == DHT) read_tables(jpeg, all, content, at);
        else if (marker == SOS) at = read_scan(jpeg, all, content, at, end);
        else if (marker == DRI && length == 4) all->restart_interval = content[0] << 8 | content[1];
        else REQUIRE(!all->count || marker == JPEG_COM);
    }
}

/* The quantisation tables outlast this, as they do between the frames of a video. */
static void read_baseline_header(j_decompress_ptr jpeg) {
    const int count = jpeg->num_components;
    const J_COLOR_SPACE colors = jpeg->jpeg_color_space;
    uint8_t *header = zeroed(jpeg, 64), *at = header;
#define PUT(...) at = (uint8_t *)memcpy(at, (uint8_t[]){__VA_ARGS__}, sizeof(uint8_t[]){__VA_ARGS__}) + sizeof(uint8_t[]){__VA_ARGS__}
    PUT(0xFF, SOI, 0xFF, SOF0, 0, 8 + 3 * count, jpeg->data_precision);
    PUT(jpeg->image_height >> 8, jpeg->image_height & 255, jpeg->image_width >> 8, jpeg->image_width & 255, count);
    for (int i = 0; i < count; i++) {
        const jpeg_component_info *component = &jpeg->comp_info[i];
        PUT(i + 1, component->h_samp_factor << 4 | component->v_samp_factor, component->quant_tbl_no);
    }
    PUT(0xFF, SOS, 0, 6 + 2 * count, count);
    for (int i = 0; i < count; i++) PUT(i + 1, 0);
    PUT(0, DCTSIZE2 - 1, 0, 0xFF, JPEG_EOI);
    jpeg_abort_decompress(jpeg);
    jpeg->dc_huff_tbl_ptrs[0] = jpeg->ac_huff_tbl_ptrs[0] = NULL; /* libjpeg-turbo then supplies valid ones */
    jpeg_mem_src(jpeg, header, at - header);
    jpeg_read_header(jpeg, TRUE);
    jpeg->jpeg_color_space = colors;
}

Progression *read_progression(j_decompress_ptr jpeg, const uint8_t *data, size_t size, size_t *end) {
    REQUIRE(jpeg->num_components <= MOST_COMPONENTS);
    Progression *all = zeroed(jpeg, sizeof(Progression));
    memset(all->lowest_bits, UNSEEN, sizeof all->lowest_bits);
    const int mcu_width = jpeg->max_h_samp_factor * DCTSIZE, mcus = ((int)jpeg->image_width + mcu_width - 1) / mcu_width;
    for (int i = 0; i < jpeg->num_components; i++) {
        const jpeg_component_info *info = &jpeg->comp_info[i];
        for (int other = 0; other < i; other++) REQUIRE(jpeg->comp_info[other].component_id != info->component_id);
        all->components[i] = (Blocks){info->h_samp_factor, info->v_samp_factor, (int)info->width_in_blocks,
                                      (int)info->height_in_blocks, mcus * info->h_samp_factor};
    }
    *end = read_segments(jpeg, all, data + 2, data + size) - data;
    /* Where bits are missing libjpeg smooths the blocks, and its releases do so differently. */
    for (int i = 0; i < jpeg->num_components; i++)
        for (int at = 0; at < DCTSIZE2; at++) REQUIRE(!all->lowest_bits[i][at]);
    read_baseline_header(jpeg);
    return all;
}

/* libjpeg passes no blocks while it skips rows, and it skips only whole ones. */
static boolean decode_mcu(j_decompress_ptr jpeg, JBLOCKROW *out) {
    Progression *all = jpeg->client_data;
    if (!all->column) {
        for (Blocks *blocks = all->components; blocks < all->components + jpeg->num_components; blocks++)
            memset(blocks->nonzero, 0, sizeof(uint64_t) * blocks->stride * blocks->down);
        for (int i = 0; i < all->count; i++)
            if (!read_scan_row(all->scans[i], all->row, out ? all->first_column : 0, out ? all->last_column : -1))
                ERREXIT(jpeg, JWRN_HUFF_BAD_CODE);
    }
    if (out && all->column >= all->first_column && all->column <= all->last_column)
        for (Blocks *blocks = all->components; blocks < all->components + jpeg->num_components; blocks++)
            for (int y = 0; y < blocks->down; y++)
                for (int x = 0; x < blocks->across; x++)
                    take_block(blocks, y * blocks->stride + all->column * blocks->across + x, **out++);
    if (++all->column == (int)jpeg->MCUs_per_row) all->column = 0, all->row++;
    return TRUE;
}

void supply_blocks(j_decompress_ptr jpeg, Progression *all, int first, int last) {
    for (Blocks *blocks = all->components; blocks < all->components + jpeg->num_components; blocks++) {
        blocks->values = zeroed(jpeg, sizeof(JBLOCK) * blocks->stride * blocks->down);
        blocks->nonzero = zeroed(jpeg, sizeof(uint64_t) * blocks->stride * blocks->down);
    }
    for (int i = 0; i < all->count; i++) {
        Scan *scan = all->scans[i];
        scan->lookups = zeroed(jpeg, scan->count * sizeof(Lookup));
        scan->segment = jpeg->mem->alloc_large((j_common_ptr)jpeg, JPOOL_IMAGE, scan->file_end - scan->file + SCAN_SLACK);
        if (!start_scan(scan)) ERREXIT(jpeg, JWRN_JPEG_EOF);
    }
    all->first_column = first, all->last_column = last;
    jpeg->client_data = all;
    ((EntropyMethods *)jpeg->entropy)->decode_mcu = decode_mcu;
}
