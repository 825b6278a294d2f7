/* The hash is NH, from UMAC (RFC 4418). For a random key, two different blocks agree in one pass with a chance
   of at most 2^-32, whatever they hold. Each pass has a key of its own. */
#include "bands.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/stat.h>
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

uint64_t sum_band(const Entry *entry, int band, const uint8_t *data, size_t size) {
    uint64_t sum = entry->salt + band, words[DIGEST_PASSES];
    for (size_t at = 0; at < size; at += BLOCK_SIZE) {
        hash_next(data + at, size - at, entry->key, CHECKSUM_PASSES, words);
        for (int pass = 0; pass < CHECKSUM_PASSES; pass++) {
            sum = (sum ^ words[pass]) * 0x9E3779B97F4A7C15u;
            sum ^= sum >> 32;
        }
    }
    return sum;
}

/* A link is not followed, and a pipe in an entry's place does not hang its reader. */
#define OPEN_FLAGS (O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC)

static bool transfer(int file, uint8_t *bytes, size_t size, int64_t offset, bool writes) {
    while (size) {
        ssize_t count = writes ? pwrite(file, bytes, size, offset) : pread(file, bytes, size, offset);
        if (count < 0 && errno == EINTR) continue;
        if (count <= 0) return false;
        bytes += count, offset += count, size -= count;
    }
    return true;
}

/* The file is never mapped, since another process may cut it. Its rows pass in runs that stay in the processor's cache. */
typedef struct {
    size_t row, head_size;
    int run_rows;
    uint8_t *head, *run; /* the header and the sums, then a run of rows, in one allocation */
} Buffer;

static Buffer buffer_for(const Entry *entry) {
    enum { RUN_SIZE = 96 << 10 };
    const size_t row = (size_t)entry->width * entry->pixel_size;
    const size_t head_size = HEADER_SIZE + rounded_up_quotient(entry->height, BAND_ROWS) * sizeof(uint64_t);
    const int run_rows = larger(1, (int)(RUN_SIZE / (row * BAND_ROWS))) * BAND_ROWS;
    uint8_t *head = malloc(head_size + run_rows * row);
    return (Buffer){row, head_size, run_rows, head, head ? head + head_size : NULL};
}

INLINE uint8_t *sum_at(const Buffer *buffer, int y) { return buffer->head + HEADER_SIZE + y / BAND_ROWS * sizeof(uint64_t); }

static void copy_rows(const Picture *in, const Picture *out) {
    if (in->depth == 3) load_pixels(in->bytes, (Strides){in->stride, 3, 1}, out);
    else if (out->depth == 3) store_interleaved(in, out->bytes);
    else for (int y = 0; y < out->height; y++) memcpy(bytes_of(out, y), bytes_of(in, y), row_size(out));
}

bool read_entry(const Entry *entry, int left, int top, const Picture *out) {
    const int file = open(entry->path, O_RDONLY | OPEN_FLAGS), bottom = top + out->height;
    if (file < 0) return false;
    const Buffer b = buffer_for(entry);
    const int end = smaller(entry->height, (int)rounded_up_quotient(bottom, BAND_ROWS) * BAND_ROWS);
    bool is_sound = b.head && transfer(file, b.head, b.head_size, 0, false) && !memcmp(b.head, entry->header, HEADER_SIZE);
    for (int first = top - top % BAND_ROWS; is_sound && first < end; first += b.run_rows) {
        const int stop = smaller(first + b.run_rows, end), from = larger(first, top), rows = smaller(stop, bottom) - from;
        is_sound = transfer(file, b.run, (stop - first) * b.row, b.head_size + first * b.row, false);
        for (int y = first; is_sound && y < stop; y += BAND_ROWS) {
            uint64_t sum = sum_band(entry, y / BAND_ROWS, b.run + (y - first) * b.row, smaller(BAND_ROWS, stop - y) * b.row);
            is_sound = !memcmp(&sum, sum_at(&b, y), sizeof sum);
        }
        const Picture run = dense(b.run, entry->width, stop - first, entry->pixel_size);
        const Picture part = part_of(&run, left, from - first, out->width, rows), place = part_of(out, 0, from - top, out->width, rows);
        if (is_sound) copy_rows(&part, &place);
    }
    free(b.head), close(file);
    return is_sound;
}

int write_entry(const Entry *entry, const Picture *in, long long modified) {
    const int file = open(entry->path, O_WRONLY | OPEN_FLAGS);
    if (file < 0) return errno;
    errno = ENOSPC; /* unless a call says otherwise */
    const Buffer b = buffer_for(entry);
    bool is_written = b.head;
    for (int first = 0; is_written && first < in->height; first += b.run_rows) {
        const int rows = smaller(b.run_rows, in->height - first);
        const Picture part = part_of(in, 0, first, in->width, rows), run = dense(b.run, in->width, rows, entry->pixel_size);
        copy_rows(&part, &run);
        for (int y = 0; y < rows; y += BAND_ROWS) {
            uint64_t sum = sum_band(entry, (first + y) / BAND_ROWS, b.run + y * b.row, smaller(BAND_ROWS, rows - y) * b.row);
            memcpy(sum_at(&b, first + y), &sum, sizeof sum);
        }
        is_written = transfer(file, b.run, rows * b.row, b.head_size + first * b.row, true);
    }
    const struct timespec time = {modified / 1000000000, modified % 1000000000}, times[2] = {time, time};
    is_written = is_written && transfer(file, memcpy(b.head, entry->header, HEADER_SIZE), b.head_size, 0, true) && !futimens(file, times);
    const int status = is_written ? 0 : errno;
    free(b.head), close(file);
    return status;
}
