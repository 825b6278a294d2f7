/* Entropy decoding of progressive JPEG.

   Most of libjpeg's time goes to refinement scans, where it tests each coefficient in turn for being zero. Here each
   block has a mask of those that are not. A run of zeros is then one lookup, and the correction bits of the
   coefficients that it passes are collected, and applied together. */
#include "progressive.h"

#define END_OF_BAND 64
#define WIDEST_VALUE 14 /* bits, once shifted; with more, libjpeg's results depend on how it overflows */
#define MOST_AT_ONCE 32 /* correction bits; with a code and a sign, enough of the buffer is left for a lookup */
#define UNLIKELY(condition) __builtin_expect(condition, 0)

typedef int16_t Values __attribute__((vector_size(16)));

/* For each byte of a mask: how many bits are set, their places, and for each place its rank as a bit, from the top. */
static uint8_t COUNTS[256];
static uint64_t PLACES[256];
static Values RANKS[256];
__attribute__((constructor)) static void list_bytes(void) {
    for (int byte = 0; byte < 256; byte++)
        for (int place = 0; place < 8; place++)
            if (byte >> place & 1) {
                PLACES[byte] |= (uint64_t)place << 8 * COUNTS[byte];
                RANKS[byte][place] = (int16_t)(128 >> COUNTS[byte]++);
            }
}

static Symbol symbol_of(const Scan *scan, Code code) {
    int size = code.symbol & 15, run = code.symbol >> 4;
    if (scan->first && ends_block(code.symbol)) size = run, run = END_OF_BAND;
    else if (scan->first && size > (scan->refines ? 1 : WIDEST_VALUE - scan->shift)) return (Symbol){0};
    return (Symbol){(uint8_t)(code.length ? code.length + size : 0), (uint8_t)run, (uint16_t)((1 << size) - 1)};
}

static __attribute__((noinline)) Symbol find_long_symbol(const Scan *scan, int component, uint64_t buffer) {
    return symbol_of(scan, find_code(scan->tables[component], buffer));
}

/* Leaves the bits to be consumed. */
INLINE Symbol next_symbol(const Scan *scan, const Symbol *symbols, int component, Bits *bits) {
    const Symbol *symbol = &symbols[bits->buffer >> (64 - SCAN_LOOKUP_BITS)];
    refill(bits);
    return UNLIKELY(!symbol->bits) ? find_long_symbol(scan, component, bits->buffer) : *symbol;
}

static bool load_segment(Scan *scan) {
    uint8_t *end = unstuff(&scan->file, scan->file_end, scan->segment);
    if (!end) return false;
    memset(end, 0, SCAN_SLACK);
    scan->segment_end = end;
    scan->bits = (Bits){.next = scan->segment};
    refill(&scan->bits);
    scan->mcus_to_restart = scan->restart_interval ? scan->restart_interval : ~0u;
    scan->empty_bands = 0;
    memset(scan->predictions, 0, sizeof scan->predictions);
    return true;
}

bool start_scan(Scan *scan) {
    for (int i = 0; i < scan->count && (scan->first || !scan->refines); i++) {
        Code codes[1 << SCAN_LOOKUP_BITS];
        list_short_codes(scan->tables[i], SCAN_LOOKUP_BITS, codes);
        for (int index = 0; index < 1 << SCAN_LOOKUP_BITS;) {
            const Symbol symbol = symbol_of(scan, codes[index]);
            int repeats = codes[index].length ? 1 << (SCAN_LOOKUP_BITS - codes[index].length) : 1;
            while (repeats--) scan->symbols[i][index++] = symbol;
        }
    }
    return load_segment(scan);
}

/* In these, `values` is NULL to step over a block. */

INLINE bool read_dc(Scan *scan, int component, Bits *bits, int16_t *values) {
    if (scan->refines) {
        refill(bits);
        if (values) values[0] |= (int16_t)(bits->buffer >> 63 << scan->shift);
        return consume(bits, 1), true;
    }
    const Symbol symbol = next_symbol(scan, scan->symbols[component], component, bits);
    scan->predictions[component] += signed_value((unsigned)bits_before(bits, symbol.bits, symbol.mask), symbol.mask);
    if (values) values[0] = (int16_t)(scan->predictions[component] << scan->shift);
    consume(bits, symbol.bits);
    return symbol.bits;
}

INLINE bool read_band(Scan *scan, Bits *bits, uint64_t *nonzero, int16_t *values) {
    if (scan->empty_bands) return scan->empty_bands--, true;
    const Symbol *symbols = scan->symbols[0];
    const int last = scan->last, step = 1 << scan->shift;
    uint64_t found = 0;
    for (int at = scan->first; at <= last; at++) {
        const Symbol symbol = next_symbol(scan, symbols, 0, bits);
        if (UNLIKELY(!symbol.bits)) return false;
        const unsigned raw = (unsigned)bits_before(bits, symbol.bits, symbol.mask);
        consume(bits, symbol.bits);
        if ((at += symbol.run) > last) {
            if (symbol.run != END_OF_BAND) return false;
            scan->empty_bands = symbol.mask + raw;
            break;
        }
        found |= (uint64_t)(symbol.mask & 1) << at;
        if (values) values[at] = (int16_t)(signed_value(raw, symbol.mask) * step);
    }
    *nonzero |= found;
    return true;
}

/* Returns them at the top of a word. */
INLINE uint64_t read_corrections(Bits *bits, size_t count) {
    uint64_t early = 0;
    size_t taken = 0;
    if (UNLIKELY(count > MOST_AT_ONCE)) {
        early = bits->buffer & ~(~0ull >> MOST_AT_ONCE), taken = MOST_AT_ONCE, count -= MOST_AT_ONCE;
        consume(bits, MOST_AT_ONCE), refill(bits);
    }
    const uint64_t late = bits->buffer & ~(~0ull >> count);
    consume(bits, count);
    return early | late >> taken;
}

/* Each coefficient in `old` has a bit of `corrections`, which moves it away from zero. */
INLINE void correct(int16_t *values, uint64_t old, uint64_t corrections, int16_t step) {
    if (!vectors_enabled) {
        for (; corrections; corrections <<= 1, old &= old - 1) {
            int16_t *value = values + __builtin_ctzll(old);
            *value += (int16_t)(corrections >> 63) * (*value < 0 ? -step : step);
        }
        return;
    }
    for (; corrections; old >>= 32) {
        UNROLLED for (int i = 0; i < 4; i++, values += 8) {
            const uint8_t byte = (uint8_t)(old >> 8 * i);
            Values eight;
            memcpy(&eight, values, sizeof eight);
            const Values sign = eight >> 15;
            eight += ((step ^ sign) - sign) & ~((RANKS[byte] & (int16_t)(corrections >> 56)) == 0);
            memcpy(values, &eight, sizeof eight);
            corrections <<= COUNTS[byte];
        }
    }
}

INLINE bool refine_band(Scan *scan, Bits *bits, uint64_t *nonzero, int16_t *values) {
    const size_t first = scan->first, last = scan->last;
    const uint64_t band = ~0ull << first & ~0ull >> (63 - last), old = *nonzero & band;
    const int16_t step = (int16_t)(1 << scan->shift);
    uint64_t corrections = 0, found = 0;
    size_t passed = 0; /* of the old coefficients */
    if (scan->empty_bands) {
        scan->empty_bands--;
        if (!old) return true;
    } else {
        uint8_t zeros[64 + 8]; /* their places */
        size_t count = 0;
        UNROLLED for (int i = 0; i < 8; i++) {
            const uint8_t byte = (uint8_t)((band ^ old) >> 8 * i);
            const uint64_t places = PLACES[byte] + 0x0808080808080808u * i;
            memcpy(zeros + count, &places, sizeof places);
            count += COUNTS[byte];
        }
        const Symbol *symbols = scan->symbols[0];
        for (size_t zero = 0, at = 0; at < last; zero++) {
            const Symbol symbol = next_symbol(scan, symbols, 0, bits);
            if (UNLIKELY(!symbol.bits)) return false;
            const unsigned raw = (unsigned)bits_before(bits, symbol.bits, symbol.mask);
            consume(bits, symbol.bits);
            if ((zero += symbol.run) >= count) {
                if (symbol.run != END_OF_BAND) return false;
                scan->empty_bands = symbol.mask + raw;
                break;
            }
            at = zeros[zero];
            const size_t more = at - (first + zero + passed);
            corrections |= read_corrections(bits, more) >> passed, passed += more;
            found |= (uint64_t)symbol.mask << at;
            if (values) values[at] = (int16_t)((2 * raw - symbol.mask) * step);
        }
    }
    refill(bits);
    corrections |= read_corrections(bits, __builtin_popcountll(old) - passed) >> passed;
    if (values) correct(values, old, corrections, step);
    *nonzero |= found;
    return true;
}

INLINE bool begin_mcu(Scan *scan, Bits *bits) {
    if (UNLIKELY(!scan->mcus_to_restart)) {
        if (scan->file[-1] != 0xD0 + scan->restarts++ % 8 || !load_segment(scan)) return false;
        *bits = scan->bits;
    }
    return scan->mcus_to_restart--, true;
}

INLINE bool read_interleaved(Scan *scan, Bits *bits, int first, int last) {
    for (int column = 0, end = scan->components[0]->stride / scan->components[0]->across; column < end; column++) {
        if (!begin_mcu(scan, bits)) return false;
        for (int i = 0; i < scan->count; i++) {
            const Blocks *blocks = scan->components[i];
            for (int y = 0; y < blocks->down; y++)
                for (int x = 0; x < blocks->across; x++) {
                    int16_t *values = blocks->values[y * blocks->stride + column * blocks->across + x];
                    if (!read_dc(scan, i, bits, column >= first && column <= last ? values : NULL)) return false;
                }
        }
        if (first_unread(bits) > scan->segment_end) return false;
    }
    return true;
}

/* Blocks `start` to `stop` of a scan with one component, where each is an MCU. */
INLINE bool read_blocks(Scan *scan, Bits *bits, int start, int stop, bool keeps) {
    const Blocks *blocks = scan->components[0];
    for (int index = start; index < stop; index++) {
        if (!begin_mcu(scan, bits)) return false;
        int16_t *values = keeps ? blocks->values[index] : NULL;
        if (keeps && !values) __builtin_unreachable();
        const bool is_flawless = !scan->first    ? read_dc(scan, 0, bits, values)
                                 : scan->refines ? refine_band(scan, bits, blocks->nonzero + index, values)
                                                 : read_band(scan, bits, blocks->nonzero + index, values);
        if (!is_flawless || first_unread(bits) > scan->segment_end) return false;
    }
    return true;
}

INLINE void read_row_body(Scan *scan, int row, int first, int last, bool *is_flawless) {
    const Blocks *blocks = scan->components[0];
    Bits bits = scan->bits;
    if (scan->count > 1 && !read_interleaved(scan, &bits, first, last)) return;
    for (int y = 0; scan->count == 1 && y < smaller(blocks->down, blocks->rows - row * blocks->down); y++) {
        const int edges[] = {0, first * blocks->across, (last + 1) * blocks->across, blocks->columns};
        for (int part = 0; part < 3; part++) {
            const int start = y * blocks->stride + edges[part], stop = y * blocks->stride + smaller(edges[part + 1], edges[3]);
            if (!(part == 1 ? read_blocks(scan, &bits, start, stop, true) : read_blocks(scan, &bits, start, stop, false))) return;
        }
    }
    scan->bits = bits, *is_flawless = true;
}
VECTORISED(read_row, (Scan *scan, int row, int first, int last, bool *is_flawless), (scan, row, first, last, is_flawless))

bool read_scan_row(Scan *scan, int row, int first, int last) {
    bool is_flawless = false;
    read_row(scan, row, first, last, &is_flawless);
    return is_flawless;
}

void take_block(Blocks *blocks, int index, int16_t *out) {
    int16_t *values = blocks->values[index];
    /* Zeros are copied too, in a few fixed amounts, which costs less than a branch for each value. */
    for (uint64_t left = blocks->nonzero[index] | 1, at = 0; left; left >>= 16, at += 16) {
        UNROLLED for (int i = 0; i < 16; i++) out[ZIGZAG[at + i]] = values[at + i];
        memset(values + at, 0, 16 * sizeof *values);
    }
}
