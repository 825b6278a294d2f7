/* A Huffman decoder that stands in for libjpeg's, which is most of the time that a crop takes.

   It is faster for three reasons. The stuffed zero bytes are removed beforehand, so refilling the
   bit buffer needs no branch. One table lookup usually decodes two coefficients. And blocks outside
   the region are only stepped over. It accepts flawless data alone: anything else is an error, and
   the file goes to Pillow. */
#include <string.h>

#include "codes.h"
#include "jpeg.h"

#include <jerror.h>

#define LOOKUP_BITS 11
#define DC_LOOKUP_BITS 8
#define LAST (DCTSIZE2 - 1)
#define WIDEST_AC 10 /* the most value bits that an 8-bit picture's AC coefficient has */
/* No MCU is longer, so reading one needs no bounds check. */
#define SLACK (D_MAX_BLOCKS_IN_MCU * DCTSIZE2 * 4 + 16)

/* What the next LOOKUP_BITS bits mean: perhaps one whole coefficient, then one symbol whose value
   bits may lie beyond them. */
typedef struct {
    uint8_t bits, advance;             /* of both together; no bits means a longer code */
    uint8_t first_bits, first_advance; /* 0 and 1 when there is no whole coefficient */
    int16_t first_value;
    uint16_t value_mask;
} Entry;

typedef struct {
    Huffman source;
    Code codes[1 << DC_LOOKUP_BITS];
} DcTable;

typedef struct {
    Huffman source;
    /* Each lookup waits for the one before, through these alone. Apart, they stay in the nearest cache. */
    uint8_t bits[1 << LOOKUP_BITS], advances[1 << LOOKUP_BITS];
    Entry entries[1 << LOOKUP_BITS];
} AcTable;

typedef struct {
    Bits bits;
    uint8_t *segment;
    const uint8_t *segment_end, *file, *file_end;
    unsigned mcus_to_restart, restarts;
    int column, first_column, last_column;
    unsigned predictions[MAX_COMPS_IN_SCAN];
    const DcTable *dc[MAX_COMPS_IN_SCAN];
    const AcTable *ac[MAX_COMPS_IN_SCAN];
} Scan;

/* `signed_value` of an AC coefficient, at `raw + mask`. A load takes fewer instructions. */
static JCOEF SIGNED_VALUES[2 << WIDEST_AC];
__attribute__((constructor)) static void list_signed_values(void) {
    for (unsigned mask = 0; mask < 1 << WIDEST_AC; mask = 2 * mask + 1)
        for (unsigned raw = 0; raw <= mask; raw++) SIGNED_VALUES[raw + mask] = (JCOEF)signed_value(raw, mask);
}

/* jpeg_start_decompress has checked that the codes fit their lengths. */
static Huffman huffman_of(const JHUFF_TBL *table) { return (Huffman){table->bits + 1, table->huffval}; }

static __attribute__((noinline)) Code find_long_code(j_decompress_ptr jpeg, Huffman source, uint64_t buffer) {
    Code code = find_code(source, buffer);
    if (!code.length) ERREXIT(jpeg, JWRN_HUFF_BAD_CODE);
    return code;
}

INLINE Entry entry_of(Code code) {
    int size = code.symbol & 15;
    return (Entry){.bits = (uint8_t)(code.length + size),
                   .advance = ends_block(code.symbol) ? DCTSIZE2 : (code.symbol >> 4) + 1,
                   .first_advance = 1,
                   .value_mask = (uint16_t)((1 << size) - 1)};
}

static __attribute__((noinline)) Entry find_long_entry(j_decompress_ptr jpeg, const AcTable *table, uint64_t buffer) {
    Code code = find_long_code(jpeg, table->source, buffer);
    if ((code.symbol & 15) > WIDEST_AC) ERREXIT(jpeg, JWRN_HUFF_BAD_CODE);
    return entry_of(code);
}

static void fill_entries(AcTable *table) {
    Code codes[1 << LOOKUP_BITS];
    list_short_codes(table->source, LOOKUP_BITS, codes);
    for (int index = 0; index < 1 << LOOKUP_BITS; index++)
        if ((codes[index].symbol & 15) > WIDEST_AC) codes[index] = (Code){0};
    for (int index = 0; index < 1 << LOOKUP_BITS;) {
        Entry first = entry_of(codes[index]);
        int spare = LOOKUP_BITS - first.bits;
        if (!first.bits || spare <= 0 || ends_block(codes[index].symbol)) {
            table->entries[index++] = first;
            continue;
        }
        int16_t value = (int16_t)signed_value(index >> spare & first.value_mask, first.value_mask);
        for (int rest = 0; rest < 1 << spare;) {
            Code code = codes[rest << first.bits];
            Entry both = first;
            int repeats = 1;
            if (code.length && code.length <= spare) {
                both = entry_of(code);
                both.bits += first.bits, both.advance += first.advance;
                both.first_bits = first.bits, both.first_advance = first.advance, both.first_value = value;
                repeats = 1 << (spare - code.length);
            }
            for (rest += repeats; repeats--;) table->entries[index++] = both;
        }
    }
    for (int index = 0; index < 1 << LOOKUP_BITS; index++)
        table->bits[index] = table->entries[index].bits, table->advances[index] = table->entries[index].advance;
}

static void load_segment(j_decompress_ptr jpeg, Scan *scan) {
    uint8_t *to = unstuff(&scan->file, scan->file_end, scan->segment);
    if (!to) ERREXIT(jpeg, JWRN_JPEG_EOF);
    memset(to, 0, SLACK);
    scan->segment_end = to;
    scan->bits = (Bits){.next = scan->segment};
    scan->mcus_to_restart = jpeg->restart_interval;
    memset(scan->predictions, 0, sizeof scan->predictions);
}

/* A DC code takes at most 31 bits and two AC steps 52, so the lookup after them need not wait for a refill. */
INLINE int read_dc_difference(j_decompress_ptr jpeg, const DcTable *table, Bits *bits) {
    Code code = table->codes[bits->buffer >> (64 - DC_LOOKUP_BITS)];
    refill(bits);
    if (__builtin_expect(!code.length, 0)) code = find_long_code(jpeg, table->source, bits->buffer);
    const unsigned size = code.symbol & 15, mask = (1u << size) - 1;
    int difference = signed_value((unsigned)bits_before(bits, code.length + size, mask), mask);
    consume(bits, code.length + size);
    return difference;
}

enum { GOES_ON, ENDED, OVERRAN };

/* One lookup. `*at` is the latest coefficient's place. */
INLINE int read_ac_step(j_decompress_ptr jpeg, const AcTable *table, Bits *bits, JCOEF *block, size_t *at, bool refills,
                        Entry *long_entry) {
    const size_t index = bits->buffer >> (64 - LOOKUP_BITS);
    const Entry *entry = &table->entries[index];
    size_t used = table->bits[index], advance = table->advances[index];
    if (refills) refill(bits);
    if (__builtin_expect(!used, 0)) {
        *long_entry = find_long_entry(jpeg, table, bits->buffer);
        entry = long_entry, used = entry->bits, advance = entry->advance;
    }
    const size_t first_at = *at + entry->first_advance, mask = entry->value_mask;
    *at += advance;
    const JCOEF value = SIGNED_VALUES[bits_before(bits, used, mask) + mask];
    if (block) block[ZIGZAG[first_at]] = entry->first_value;
    if (*at >= LAST) {
        /* If the first coefficient filled the block, the bits after it belong to the next one. */
        bool overshot = (first_at >= LAST) & (entry->first_bits != 0);
        if (block) block[LAST] = overshot ? entry->first_value : value;
        consume(bits, overshot ? entry->first_bits : used);
        return ENDED + (overshot ? first_at > LAST : (*at > LAST) & (advance < DCTSIZE2));
    }
    if (block) block[ZIGZAG[*at]] = value;
    consume(bits, used);
    return GOES_ON;
}

/* `block` is zeroed already, or NULL to step over the coefficients. Returns whether a run passed its end. */
INLINE bool read_ac(j_decompress_ptr jpeg, const AcTable *table, Bits *bits, JCOEF *block) {
    Entry long_entry;
    for (size_t at = 0;;) {
        int state = read_ac_step(jpeg, table, bits, block, &at, true, &long_entry);
        if (state == GOES_ON) state = read_ac_step(jpeg, table, bits, block, &at, false, &long_entry);
        if (state != GOES_ON) return state == OVERRAN;
    }
}

INLINE void read_mcu_body(j_decompress_ptr jpeg, Scan *scan, JBLOCKROW *blocks) {
    Bits bits = scan->bits;
    refill(&bits);
    for (int i = 0; i < jpeg->blocks_in_MCU; i++) {
        int component = jpeg->MCU_membership[i];
        scan->predictions[component] += read_dc_difference(jpeg, scan->dc[component], &bits);
        if (blocks) {
            JCOEF *block = blocks[i][0];
            block[0] = (JCOEF)scan->predictions[component];
            read_ac(jpeg, scan->ac[component], &bits, block);
        } else {
            read_ac(jpeg, scan->ac[component], &bits, NULL);
        }
    }
    scan->bits = bits;
}
VECTORISED(read_mcu, (j_decompress_ptr jpeg, Scan *scan, JBLOCKROW *blocks), (jpeg, scan, blocks))

static void restart(j_decompress_ptr jpeg, Scan *scan) {
    if (scan->file[-1] != JPEG_RST0 + scan->restarts++ % 8) ERREXIT(jpeg, JWRN_HIT_MARKER);
    load_segment(jpeg, scan);
}

/* libjpeg passes no blocks while it skips rows. */
static boolean decode_mcu(j_decompress_ptr jpeg, JBLOCKROW *blocks) {
    Scan *scan = jpeg->client_data;
    if (jpeg->restart_interval && !scan->mcus_to_restart) restart(jpeg, scan);
    scan->mcus_to_restart--;
    read_mcu(jpeg, scan, scan->column >= scan->first_column && scan->column <= scan->last_column ? blocks : NULL);
    if (first_unread(&scan->bits) > scan->segment_end) ERREXIT(jpeg, JWRN_HIT_MARKER);
    if (++scan->column == (int)jpeg->MCUs_per_row) scan->column = 0;
    return TRUE;
}

static void *allocate(j_decompress_ptr jpeg, size_t size) {
    return jpeg->mem->alloc_large((j_common_ptr)jpeg, JPOOL_IMAGE, size);
}

void replace_entropy_decoder(j_decompress_ptr jpeg, int first, int last) {
    Scan *scan = allocate(jpeg, sizeof(Scan));
    *scan = (Scan){.file = jpeg->src->next_input_byte,
                   .file_end = jpeg->src->next_input_byte + jpeg->src->bytes_in_buffer,
                   .segment = allocate(jpeg, jpeg->src->bytes_in_buffer + SLACK),
                   .first_column = first,
                   .last_column = last};
    DcTable *dc[NUM_HUFF_TBLS] = {0};
    AcTable *ac[NUM_HUFF_TBLS] = {0};
    for (int component = 0; component < jpeg->comps_in_scan; component++) {
        int d = jpeg->cur_comp_info[component]->dc_tbl_no, a = jpeg->cur_comp_info[component]->ac_tbl_no;
        if (!dc[d]) {
            dc[d] = allocate(jpeg, sizeof(DcTable));
            dc[d]->source = huffman_of(jpeg->dc_huff_tbl_ptrs[d]);
            list_short_codes(dc[d]->source, DC_LOOKUP_BITS, dc[d]->codes);
        }
        if (!ac[a]) {
            ac[a] = allocate(jpeg, sizeof(AcTable));
            ac[a]->source = huffman_of(jpeg->ac_huff_tbl_ptrs[a]);
            fill_entries(ac[a]);
        }
        scan->dc[component] = dc[d], scan->ac[component] = ac[a];
    }
    load_segment(jpeg, scan);
    jpeg->client_data = scan;
    ((EntropyMethods *)jpeg->entropy)->decode_mcu = decode_mcu;
}

INLINE void walk_segment_body(j_decompress_ptr jpeg, const Scan *scan, size_t mcus) {
    Bits bits = scan->bits;
    bool overran = false;
    for (refill(&bits); mcus && first_unread(&bits) <= scan->segment_end; mcus--) {
        for (int i = 0; i < jpeg->blocks_in_MCU; i++) {
            read_dc_difference(jpeg, scan->dc[jpeg->MCU_membership[i]], &bits);
            overran |= read_ac(jpeg, scan->ac[jpeg->MCU_membership[i]], &bits, NULL);
        }
    }
    if (overran || first_unread(&bits) < scan->segment_end) ERREXIT(jpeg, JWRN_HUFF_BAD_CODE);
    if (first_unread(&bits) > scan->segment_end) ERREXIT(jpeg, JWRN_HIT_MARKER);
}
VECTORISED(walk_segment, (j_decompress_ptr jpeg, const Scan *scan, size_t mcus), (jpeg, scan, mcus))

void walk_scan(j_decompress_ptr jpeg) {
    replace_entropy_decoder(jpeg, 0, 0);
    Scan *scan = jpeg->client_data;
    size_t left = (size_t)jpeg->MCUs_per_row * jpeg->MCU_rows_in_scan;
    for (; jpeg->restart_interval && left > jpeg->restart_interval; left -= jpeg->restart_interval) {
        walk_segment(jpeg, scan, jpeg->restart_interval);
        restart(jpeg, scan);
    }
    walk_segment(jpeg, scan, left);
    if (scan->file[-1] != JPEG_EOI) ERREXIT(jpeg, JWRN_JPEG_EOF);
}
