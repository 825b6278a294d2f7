/* The hash is NH, from UMAC (RFC 4418). For a random key, two different blocks agree in one pass with a chance
   of at most 2^-32, whatever they hold. Each pass has a key of its own. */
#include "bands.h"

#include <errno.h>
#include <unistd.h>

INLINE uint32_t word_at(const uint8_t *bytes, int index) { return pixel_at(bytes, index, 4); }

/* A word's partner is half a block away, so that whole vectors multiply without shuffling. */
INLINE void hash_block(const uint8_t *block, const uint8_t *key, int passes, uint64_t *out) {
    enum { PAIRS = BLOCK_SIZE / 8 };
    uint64_t sums[DIGEST_PASSES] = {0};
    for (int i = 0; i < PAIRS; i++) {
        UNROLLED for (int pass = 0; pass < passes; pass++) {
            const uint8_t *own = key + pass * BLOCK_SIZE;
            uint32_t first = word_at(block, i) + word_at(own, i), second = word_at(block, PAIRS + i) + word_at(own, PAIRS + i);
            sums[pass] += (uint64_t)first * second;
        }
    }
    memcpy(out, sums, passes * sizeof *sums);
}

#if defined(__x86_64__)
#include <immintrin.h>

/* The compiler would unpack every word. Here the even ones multiply where they lie. */
AVX2 INLINE void hash_block_avx2(const uint8_t *block, const uint8_t *key, int passes, uint64_t *out) {
#define LOAD(bytes) _mm256_loadu_si256((const __m256i *)(bytes))
    __m256i sums[DIGEST_PASSES] = {{0}};
    for (int at = 0; at < BLOCK_SIZE / 2; at += 32) {
        UNROLLED for (int pass = 0; pass < passes; pass++) {
            const uint8_t *own = key + pass * BLOCK_SIZE + at;
            __m256i first = _mm256_add_epi32(LOAD(block + at), LOAD(own));
            __m256i second = _mm256_add_epi32(LOAD(block + at + BLOCK_SIZE / 2), LOAD(own + BLOCK_SIZE / 2));
            __m256i odd = _mm256_mul_epu32(_mm256_srli_epi64(first, 32), _mm256_srli_epi64(second, 32));
            sums[pass] = _mm256_add_epi64(sums[pass], _mm256_add_epi64(_mm256_mul_epu32(first, second), odd));
        }
    }
    UNROLLED for (int pass = 0; pass < passes; pass++) {
        __m128i halves = _mm_add_epi64(_mm256_castsi256_si128(sums[pass]), _mm256_extracti128_si256(sums[pass], 1));
        out[pass] = (uint64_t)_mm_cvtsi128_si64(halves) + (uint64_t)_mm_extract_epi64(halves, 1);
    }
}

AVX2 static void hash_with_vectors(const uint8_t *block, const uint8_t *key, int passes, uint64_t *out) {
    if (passes == DIGEST_PASSES) hash_block_avx2(block, key, DIGEST_PASSES, out);
    else hash_block_avx2(block, key, CHECKSUM_PASSES, out);
}
#else
#define hash_with_vectors hash_block /* the compiler finds NEON's widening multiply-add by itself */
#endif

/* Hashes the first block of `size` bytes, padded with zeros if it is short. */
INLINE void hash_next(const uint8_t *data, size_t size, const uint8_t *key, int passes, uint64_t *out) {
    uint8_t padded[BLOCK_SIZE];
    if (size < BLOCK_SIZE) {
        memset(padded + size, 0, BLOCK_SIZE - size);
        data = memcpy(padded, data, size);
    }
    if (vectors_enabled) hash_with_vectors(data, key, passes, out);
    else hash_block(data, key, passes, out);
}

void digest_blocks(const uint8_t *data, size_t size, const uint8_t *key, uint8_t *out) {
    uint64_t words[DIGEST_PASSES];
    for (size_t at = 0; at < size; at += BLOCK_SIZE, out += sizeof words) {
        hash_next(data + at, size - at, key, DIGEST_PASSES, words);
        memcpy(out, words, sizeof words);
    }
}

/* The band's number and the salt tie a sum to its place and its entry. */
static uint64_t sum_band(const Bands *bands, int band, const uint8_t *data, size_t size) {
    uint64_t sum = bands->salt + band, words[DIGEST_PASSES];
    for (size_t at = 0; at < size; at += BLOCK_SIZE) {
        hash_next(data + at, size - at, bands->key, CHECKSUM_PASSES, words);
        for (int pass = 0; pass < CHECKSUM_PASSES; pass++) {
            sum = (sum ^ words[pass]) * 0x9E3779B97F4A7C15u;
            sum ^= sum >> 32;
        }
    }
    return sum;
}

void sum_bands(const Bands *bands, const uint8_t *pixels, uint8_t *sums) {
    const size_t row = (size_t)bands->width * bands->pixel_size;
    for (int y = 0; y < bands->height; y += BAND_ROWS, sums += sizeof(uint64_t)) {
        uint64_t sum = sum_band(bands, y / BAND_ROWS, pixels + y * row, smaller(BAND_ROWS, bands->height - y) * row);
        memcpy(sums, &sum, sizeof sum);
    }
}

static bool read_exactly(int file, uint8_t *out, size_t size, int64_t offset) {
    while (size) {
        ssize_t count = pread(file, out, size, offset);
        if (count < 0 && errno == EINTR) continue;
        if (count <= 0) return false;
        out += count, offset += count, size -= count;
    }
    return true;
}

static void copy_rows(const uint8_t *in, size_t row, int pixel_size, const Picture *out) {
    if (pixel_size == 3) load_pixels(in, (Strides){(ptrdiff_t)row, 3, 1}, out);
    else for (int y = 0; y < out->height; y++) memcpy(bytes_of(out, y), in + y * row, row_size(out));
}

/* The file is never mapped, since another process may cut it. It is read in runs that stay in the processor's cache. */
bool read_bands(const Bands *bands, int file, int64_t offset, const uint8_t *sums, int left, int top, const Picture *out) {
    enum { RUN_SIZE = 96 << 10 };
    const size_t row = (size_t)bands->width * bands->pixel_size;
    const int run_rows = larger(1, (int)(RUN_SIZE / (row * BAND_ROWS))) * BAND_ROWS, bottom = top + out->height;
    const int end = smaller(bands->height, (int)rounded_up_quotient(bottom, BAND_ROWS) * BAND_ROWS);
    uint8_t *run = malloc(run_rows * row);
    bool is_sound = run;
    for (int first = top - top % BAND_ROWS; is_sound && first < end; first += run_rows) {
        const int stop = smaller(first + run_rows, end), from = larger(first, top);
        is_sound = read_exactly(file, run, (stop - first) * row, offset + first * row);
        for (int y = first; is_sound && y < stop; y += BAND_ROWS) {
            uint64_t sum = sum_band(bands, y / BAND_ROWS, run + (y - first) * row, smaller(BAND_ROWS, stop - y) * row);
            is_sound = !memcmp(&sum, sums + y / BAND_ROWS * sizeof sum, sizeof sum);
        }
        const Picture part = part_of(out, 0, from - top, out->width, smaller(stop, bottom) - from);
        if (is_sound) copy_rows(run + (from - first) * row + (size_t)left * bands->pixel_size, row, bands->pixel_size, &part);
    }
    free(run);
    return is_sound;
}
