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

INLINE Symbol symbol_of(const Scan *scan, Code code, uint64_t buffer) {
    const bool ends = scan->first && ends_block(code.symbol);
    const int size = ends ? code.symbol >> 4 : code.symbol & 15, bits = code.length + size;
    if (!code.length || (scan->first && !ends && size > (scan->refines ? 1 : WIDEST_VALUE - scan->shift))) return (Symbol){0};
    const unsigned mask = (1u << size) - 1, raw = buffer >> (64 - bits) & mask;
    if (ends) return (Symbol){(uint8_t)bits, END_OF_BAND, (int16_t)(mask + raw)};
    return (Symbol){(uint8_t)bits, code.symbol >> 4, (int16_t)(signed_value(raw, mask) * (1 << scan->shift))};
}

static __attribute__((noinline, cold)) Symbol find_long_symbol(const Scan *scan, const Lookup *lookup, uint64_t buffer) {
    const Code code = lookup->codes[buffer >> (64 - SCAN_LOOKUP_BITS)];
    return symbol_of(scan, code.length ? code : find_code(scan->tables[lookup - scan->lookups], buffer), buffer);
}

INLINE bool read_symbol(const Scan *scan, const Lookup *lookup, Bits *bits, Symbol *symbol) {
    *symbol = lookup->symbols[bits->buffer >> (64 - SCAN_LOOKUP_BITS)];
    refill(bits);
    if (UNLIKELY(!symbol->bits) && !(*symbol = find_long_symbol(scan, lookup, bits->buffer)).bits) return false;
    return consume(bits, symbol->bits), true;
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
        Lookup *lookup = &scan->lookups[i];
        list_short_codes(scan->tables[i], SCAN_LOOKUP_BITS, lookup->codes);
        for (uint64_t index = 0; index < 1 << SCAN_LOOKUP_BITS;) {
            Symbol symbol = symbol_of(scan, lookup->codes[index], index << (64 - SCAN_LOOKUP_BITS));
            if (symbol.bits > SCAN_LOOKUP_BITS) symbol.bits = 0;
            for (int repeats = symbol.bits ? 1 << (SCAN_LOOKUP_BITS - symbol.bits) : 1; repeats--;) lookup->symbols[index++] = symbol;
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
    Symbol symbol;
    if (!read_symbol(scan, &scan->lookups[component], bits, &symbol)) return false;
    scan->predictions[component] += symbol.value;
    if (values) values[0] = (int16_t)scan->predictions[component];
    return true;
}

INLINE bool read_band(Scan *scan, Bits *bits, uint64_t *nonzero, int16_t *values) {
    if (scan->empty_bands) return scan->empty_bands--, true;
    const Lookup *lookup = scan->lookups;
    uint64_t found = *nonzero;
    for (size_t at = scan->first, last = scan->last; at <= last; at++) {
        Symbol symbol;
        if (!read_symbol(scan, lookup, bits, &symbol)) return false;
        if ((at += symbol.run) > last) {
            if (symbol.run != END_OF_BAND) return false;
            scan->empty_bands = symbol.value;
            break;
        }
        found |= (uint64_t)(symbol.value != 0) << at;
        if (values) values[at] = symbol.value;
    }
    return *nonzero = found, true;
}

/* Shifts `count` more bits into the bottom of `*word`. */
INLINE void read_corrections(Bits *bits, size_t count, uint64_t *word) {
    if (UNLIKELY(count > MOST_AT_ONCE)) {
        *word = *word << MOST_AT_ONCE | bits->buffer >> (64 - MOST_AT_ONCE), count -= MOST_AT_ONCE;
        consume(bits, MOST_AT_ONCE), refill(bits);
    }
    *word = *word << count | bits->buffer >> 1 >> (~count & 63);
    consume(bits, count);
}

/* Each coefficient in `old` has a bit of `corrections`, from the top, which moves it away from zero. */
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
    uint64_t corrections = 0, found = *nonzero;
    size_t passed = first; /* and one for each old coefficient */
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
        const Lookup *lookup = scan->lookups;
        for (size_t zero = 0, at = 0; at < last; zero++) {
            Symbol symbol;
            if (!read_symbol(scan, lookup, bits, &symbol)) return false;
            if ((zero += symbol.run) >= count) {
                if (symbol.run != END_OF_BAND) return false;
                scan->empty_bands = symbol.value;
                break;
            }
            at = zeros[zero];
            read_corrections(bits, at - zero - passed, &corrections), passed = at - zero;
            found |= (uint64_t)(symbol.value != 0) << at;
            if (values) values[at] = symbol.value;
        }
    }
    const size_t total = __builtin_popcountll(old);
    refill(bits), read_corrections(bits, first + total - passed, &corrections);
    if (values) correct(values, old, corrections << (-total & 63), (int16_t)(1 << scan->shift));
    return *nonzero = found, true;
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
