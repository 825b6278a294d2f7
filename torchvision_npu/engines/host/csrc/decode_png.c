/* PNG files through libdeflate, which takes and gives whole buffers. To need no more memory than the picture does,
   all three stages share one, and each writes behind the place where it reads:

       |-- pixels -------------------------------->|
                |-- filtered rows ---------------------->|
                                     |-- zlib's stream ------->|

   A stream that is overtaken even so fails its checksum, and goes to Pillow like a damaged one. */
#include "formats.h"

#ifdef HAVE_LIBDEFLATE
#include <libdeflate.h>

#define LONGEST_SIDE (1 << 20)
#define LONGEST_COPY (1 << 17) /* well over what deflate writes in one go: a stored block */
#define CHUNK_FRAME 12         /* a length and a name before the content, and a checksum after it */

typedef struct {
    int width, height, channels, depth;
    size_t stride; /* of the filtered rows */
} Header;

/* The run of IDAT chunks. */
typedef struct {
    const uint8_t *first, *end;
    size_t size; /* of their contents together */
} Stream;

const char *libdeflate_version(void) { return LIBDEFLATE_VERSION_STRING; }

INLINE size_t number_at(const uint8_t *at) { return __builtin_bswap32(pixel_at(at, 0, 4)); }
INLINE bool is_named(const uint8_t *chunk, const char *name) { return !memcmp(chunk + 4, name, 4); }

static bool read_header(const uint8_t *data, size_t size, Header *header) {
    static const uint8_t CHANNELS[] = {1, 0, 3, 1, 2, 0, 4};
    if (size < PNG_HEAD || memcmp(data, "\x89PNG\r\n\x1a\n\0\0\0\rIHDR", 16)) return false;
    const size_t width = number_at(data + 16), height = number_at(data + 20);
    const int channels = data[25] < sizeof CHANNELS ? CHANNELS[data[25]] : 0;
    if (width - 1 >= LONGEST_SIDE || height - 1 >= LONGEST_SIDE || data[24] != 8 || !channels) return false;
    *header = (Header){(int)width, (int)height, channels, channels == 1 ? GRAY : RGBX, 1 + width * channels};
    /* Deflate shrinks nothing further than this, so a short file cannot ask for much memory. */
    return !(data[26] | data[27] | data[28]) && header->stride * height / 1032 <= size;
}

/* Pillow ignores these chunks' checksums. But libdeflate lets a few flaws pass that zlib does not, so we look. */
static bool find_stream(const uint8_t *data, size_t size, bool checks, Stream *stream) {
    *stream = (Stream){0};
    for (const uint8_t *at = data + PNG_HEAD, *end = data + size; end - at >= 8; at += CHUNK_FRAME + number_at(at)) {
        if (stream->first && !is_named(at, "IDAT")) return stream->end = at, true;
        const size_t length = number_at(at);
        if (CHUNK_FRAME + length > (size_t)(end - at)) break;
        if (is_named(at, "IHDR") || is_named(at, "acTL") || is_named(at, "fcTL") || is_named(at, "fdAT")) break;
        if (!is_named(at, "IDAT")) continue;
        if (checks && libdeflate_crc32(0, at + 4, 4 + length) != number_at(at + 8 + length)) break;
        stream->first = stream->first ? stream->first : at, stream->size += length;
    }
    return false;
}

bool find_png_stream(const uint8_t *data, size_t size, size_t *start, size_t *end) {
    Header header;
    Stream stream;
    if (!read_header(data, size, &header) || !find_stream(data, size, false, &stream)) return false;
    return *start = stream.first + 8 - data, *end = stream.end - 4 - data, true;
}

INLINE bool is_one_chunk(const Stream *stream) { return number_at(stream->first) == stream->size; }

static uint8_t *join_chunks(const Stream *stream, uint8_t *to) {
    size_t joined = 0;
    for (const uint8_t *at = stream->first; at < stream->end;) {
        const size_t length = number_at(at);
        memmove(to + joined, at + 8, length);
        joined += length, at += CHUNK_FRAME + length;
    }
    return to;
}

static enum libdeflate_result inflate(const uint8_t *in, size_t in_size, uint8_t *out, size_t out_size) {
    struct libdeflate_decompressor *inflater = libdeflate_alloc_decompressor();
    if (!inflater) return LIBDEFLATE_BAD_DATA;
    size_t used;
    enum libdeflate_result result = libdeflate_zlib_decompress_ex(inflater, in, in_size, out, out_size, &used, NULL);
    libdeflate_free_decompressor(inflater);
    return result == LIBDEFLATE_SUCCESS && used != in_size ? LIBDEFLATE_BAD_DATA : result;
}

/* Where the filtered rows begin, for the pixels of `width` by `height` to stay behind them. */
static size_t head_start(const Header *header, size_t width, size_t height) {
    const size_t row = width * header->depth;
    return (row > header->stride ? (row - header->stride) * height : 0) + row * smaller(UNFILTER_ROWS, (int)height);
}

size_t png_room(const uint8_t *data, size_t size) {
    Header header;
    if (!read_header(data, size, &header)) return 0;
    const size_t filtered = header.stride * header.height, lead = size / 32 + LONGEST_COPY;
    return head_start(&header, header.width, header.height) + (filtered > size ? filtered : size) +
           (lead < size ? lead : size) + UNFILTER_SLACK;
}

bool decode_whole_png(const uint8_t *data, size_t size, uint8_t *room, size_t room_size, Picture *out) {
    Header header;
    Stream stream;
    if (!read_header(data, size, &header) || room_size < png_room(data, size) || !find_stream(data, size, true, &stream))
        return false;
    uint8_t *filtered = room + head_start(&header, header.width, header.height), *tail = room + room_size - stream.size;
    const uint8_t *in = data + size == room + room_size ? memmove(tail, join_chunks(&stream, (uint8_t *)data), stream.size)
                        : is_one_chunk(&stream)         ? stream.first + 8
                                                        : join_chunks(&stream, tail);
    *out = dense(room, header.width, header.height, header.depth);
    return inflate(in, stream.size, filtered, header.stride * header.height) == LIBDEFLATE_SUCCESS &&
           unfilter(filtered, header.stride, header.channels, out);
}

/* No pixel depends on those below it or to its right. Inflating stops when its output is full, at most one copy
   short. Nothing is checked then, so the stream gets memory of its own. */
bool decode_png(const uint8_t *data, size_t size, Region region, Picture *out, void **memory) {
    Header header;
    Stream stream;
    if (!read_header(data, size, &header) || !lies_within(region, header.width, header.height) ||
        !find_stream(data, size, false, &stream))
        return false;
    const int right = region.left + region.width, bottom = region.top + region.height;
    const size_t start = head_start(&header, right, bottom), whole = header.stride * header.height;
    const size_t enough = header.stride * bottom + LONGEST_COPY, wanted = enough < whole ? enough : whole;
    if (!(*memory = malloc(start + wanted + UNFILTER_SLACK + (is_one_chunk(&stream) ? 0 : stream.size)))) return false;
    uint8_t *filtered = (uint8_t *)*memory + start;
    const uint8_t *in = is_one_chunk(&stream) ? stream.first + 8 : join_chunks(&stream, filtered + wanted);
    const Picture decoded = dense(*memory, right, bottom, header.depth);
    *out = part_of(&decoded, region.left, region.top, region.width, region.height);
    return inflate(in, stream.size, filtered, wanted) == (wanted < whole ? LIBDEFLATE_INSUFFICIENT_SPACE : LIBDEFLATE_SUCCESS) &&
           unfilter(filtered, header.stride, header.channels, &decoded);
}
#else
const char *libdeflate_version(void) { return ""; }
bool find_png_stream(const uint8_t *data, size_t size, size_t *start, size_t *end) { return false; }
size_t png_room(const uint8_t *data, size_t size) { return 0; }
bool decode_whole_png(const uint8_t *data, size_t size, uint8_t *room, size_t room_size, Picture *out) { return false; }
bool decode_png(const uint8_t *data, size_t size, Region region, Picture *out, void **memory) { return false; }
#endif
