/* The interpreter. It checks every argument, since only it knows the size of the picture so far. */
#include "program.h"

#include <math.h>
#include <pthread.h>
#include <time.h>

#include "bands.h"
#include "jpeg.h"

struct Machine {
    Picture now, marked;
    Array array; /* in place of `now`, until an operation needs a picture */
    ptrdiff_t source_offset, destination_offset; /* added to the addresses of arrays */
    void *memory, *marked_memory; /* what it has to free */
    size_t memory_size;
    uint8_t tables[TABLES_SIZE]; /* a run of per-value steps waits here, to cost one pass or none */
    bool has_tables;
    Instruction *at, *end;
};

#define OPERATION(name) static int run_##name(Machine *m, const Argument *a)
#define NEEDS(condition) \
    if (!(condition)) return INVALID
#define IN (&m->now)

OPERATION(store);
static int run_to_end(Machine *m);

static int channels_of(const Picture *picture) { return picture->depth == GRAY ? 1 : 3; }
static size_t area_of(const Picture *picture) { return (size_t)picture->width * picture->height; }
static uint32_t color(const Argument *a) { return with_alpha(rgb(a[0].i & 255, a[1].i & 255, a[2].i & 255), a[3].i & 255); }

static int become(Machine *m, Picture picture, void *memory) {
    free(m->memory);
    m->now = picture, m->memory = memory, m->memory_size = area_of(&picture) * picture.depth;
    m->array.bytes = NULL;
    return DONE;
}

/* An address, since torch's headers would tie the build to one release; an item's size; a shape; and strides. */
static bool parse_array(const Argument *a, ptrdiff_t offset, Array *array) {
    *array = (Array){(uint8_t *)(uintptr_t)(a[0].l + offset), a[1].i, a[2].i, a[3].i, a[4].i, a[5].l, a[6].l, a[7].l};
    return array->bytes && is_item_size(array->item_size) && is_side(array->channels) && is_side(array->height) && is_side(array->width);
}

static bool parse_destination(const Machine *m, const Argument *a, int width, int height, Array *out) {
    return parse_array(a, m->destination_offset, out) && out->width == width && out->height == height;
}

/* Whether the next instruction would only copy a result of that size, and where to. */
static bool is_stored_next(const Machine *m, int width, int height, Array *out) {
    const Instruction *next = m->at + 1;
    return next < m->end && OPERATIONS[next->operation].run == run_store && !m->has_tables &&
           parse_destination(m, next->arguments, width, height, out) && out->bytes != m->now.bytes && out->bytes != m->array.bytes;
}

static bool is_dense_picture(const Array *array) { return array->item_size == 1 && is_interleaved(array) && has_dense_rows(array); }

/* Where to make a picture so that it is stored already, or NULL. */
static uint8_t *final_place(const Machine *m, int width, int height, int depth) {
    Array out;
    return is_stored_next(m, width, height, &out) && is_dense_picture(&out) && out.channels == depth ? out.bytes : NULL;
}

/* Ends an operation with a new picture, which `work` fills as `out`. Work that allocates reports to `allocated`. */
#define RETURN_FILLED(width, height, work) RETURN_FILLED_AT_DEPTH(width, height, IN->depth, work)
#define RETURN_FILLED_AT_DEPTH(width, height, depth, work)                                   \
    NEEDS(is_side(width) && is_side(height));                                                \
    uint8_t *direct = final_place(m, width, height, depth);                                  \
    const Picture made = direct ? dense(direct, width, height, depth) : allocate_picture(width, height, depth); \
    const Picture *out = &made;                                                              \
    bool allocated = made.bytes;                                                             \
    if (allocated) work;                                                                     \
    become(m, made, direct ? NULL : made.bytes);                                             \
    return allocated ? DONE : NO_MEMORY
#define RETURN_CHANGED(work) RETURN_FILLED(IN->width, IN->height, work)

/* Reading */

OPERATION(pixels) { return become(m, *a[0].p, NULL); }

OPERATION(array) {
    become(m, (Picture){0}, NULL);
    return parse_array(a, m->source_offset, &m->array) ? DONE : INVALID;
}

static int load_array(Machine *m) {
    const Array in = m->array;
    NEEDS(in.item_size == 1 && (in.channels == 1 || in.channels == 3));
    const Picture out = allocate_picture(in.width, in.height, in.channels == 1 ? GRAY : RGBX);
    if (out.bytes) load_pixels(in.bytes, (Strides){in.row, in.pixel, in.plane}, &out);
    become(m, out, out.bytes);
    return out.bytes ? DONE : NO_MEMORY;
}

OPERATION(offset) { return m->source_offset = a[0].l, m->destination_offset = a[1].l, DONE; }

/* Runs the rest of the program for each image along a leading axis: their number, and both strides. */
OPERATION(repeat) {
    Instruction *const first = m->at + 1;
    const ptrdiff_t source = m->source_offset, destination = m->destination_offset;
    int status = DONE;
    for (long long i = 0; i < a[0].l && status == DONE; i++) {
        m->at = first, m->source_offset = source + i * a[1].l, m->destination_offset = destination + i * a[2].l;
        status = run_to_end(m);
    }
    m->at = m->end - 1;
    return status;
}

static int decode_png_or_webp(Machine *m, const Argument *file, int depth, Region region) {
    Picture picture = {0};
    void *memory = NULL;
    const bool decoded = (file->bytes[0] == 'R' ? decode_webp : decode_png)(file->bytes, file->size, region, &picture, &memory);
    become(m, picture, memory);
    m->memory_size = SIZE_MAX; /* it may hold much besides the region */
    return decoded && picture.depth == depth ? DONE : UNREADABLE;
}

/* The file, depth, shrink, whether the region is all of it, and the region. */
OPERATION(decode) {
    const int depth = a[1].i, shrink = a[2].i;
    const Region region = {a[4].i, a[5].i, a[6].i, a[7].i};
    NEEDS(is_depth(depth) && (shrink == 1 || shrink == 2 || shrink == 4 || shrink == 8));
    if (a[0].size && a[0].bytes[0] != 0xFF && shrink == 1) return decode_png_or_webp(m, a, depth, region);
    char message[JMSG_LENGTH_MAX];
    Array out;
    if (a[3].i && shrink == 1 && is_stored_next(m, region.width, region.height, &out) && is_dense_picture(&out) &&
        (out.channels == depth || (out.channels == 3 && depth == RGBX))) {
        /* Pixels of three bytes make no picture, so their store is skipped. Any other finds them in place. */
        become(m, out.channels == depth ? dense(out.bytes, out.width, out.height, depth) : (Picture){0}, NULL);
        m->at += out.channels != depth;
        return decode_into(a[0].bytes, a[0].size, out.channels, out.bytes, out.row * out.height, message) ? DONE : UNREADABLE;
    }
    Picture picture = {0};
    void *memory = NULL;
    const bool decoded = decode_jpeg(a[0].bytes, a[0].size, region, shrink, depth, &picture, &memory, message);
    become(m, picture, memory);
    return decoded ? DONE : UNREADABLE;
}

/* The path with its final zero, the header, the hash's key, the salt, width, height, and bytes for each pixel. */
static bool parse_entry(const Argument *a, Entry *entry) {
    *entry = (Entry){(const char *)a[0].bytes, a[1].bytes, a[2].bytes, (uint64_t)a[3].l, a[4].i, a[5].i, a[6].i};
    return a[0].size && a[1].size == HEADER_SIZE && a[2].size == HASH_KEY_SIZE && is_side(entry->width) &&
           is_side(entry->height) && (is_depth(entry->pixel_size) || entry->pixel_size == 3);
}

static bool lies_in(const Argument *region, int width, int height) {
    return region[0].i >= 0 && region[1].i >= 0 && region[2].i > 0 && region[3].i > 0 &&
           region[0].i + region[2].i <= width && region[1].i + region[3].i <= height;
}

OPERATION(read_entry) {
    Entry entry;
    NEEDS(parse_entry(a, &entry) && lies_in(a + 7, entry.width, entry.height));
    const Picture picture = allocate_picture(a[9].i, a[10].i, entry.pixel_size == GRAY ? GRAY : RGBX);
    become(m, picture, picture.bytes);
    return !picture.bytes ? NO_MEMORY : read_entry(&entry, a[7].i, a[8].i, &picture) ? DONE : UNREADABLE;
}

/* Several samples from one reading */

OPERATION(mark) {
    NEEDS(!m->marked.bytes);
    m->marked = m->now, m->marked_memory = m->memory, m->memory = NULL;
    return DONE;
}

OPERATION(recall) {
    NEEDS(m->marked.bytes);
    return become(m, m->marked, NULL);
}

/* Geometry */

OPERATION(crop) {
    NEEDS(lies_in(a, IN->width, IN->height));
    m->now = part_of(IN, a[0].i, a[1].i, a[2].i, a[3].i);
    return DONE;
}

OPERATION(vflip) { return m->now = upside_down(IN), DONE; }
OPERATION(hflip) { RETURN_CHANGED(mirror_rows(IN, out)); }
OPERATION(transpose) { RETURN_FILLED(IN->height, IN->width, transpose(IN, out)); }

/* Where the picture starts among the axis's inputs, then an `Axis`. Gives the span of the picture that is needed. */
static bool parse_axis(const Argument *a, int filter, int length, Axis *axis, int *start, int *stop) {
    *axis = (Axis){a[1].i, a[2].f, a[3].f, a[4].i, a[5].i, a[6].i};
    if (!is_axis(axis)) return false;
    needed_span(axis, filter, start, stop);
    *start -= a[0].i, *stop -= a[0].i;
    return *start >= 0 && *stop <= length;
}

/* Both axes, the filter, whether the vertical pass is first, whether to mirror, and whether to premultiply. */
OPERATION(resize) {
    Axis x, y;
    int left, right, top, bottom, filter = a[14].i;
    NEEDS(filter >= 0 && filter < FILTER_COUNT && parse_axis(a, filter, IN->width, &x, &left, &right) &&
          parse_axis(a + 7, filter, IN->height, &y, &top, &bottom));
    NEEDS(!a[17].i || (IN->depth == RGBX && filter != NEAREST));
    const Picture needed = part_of(IN, left, top, right - left, bottom - top);
    RETURN_FILLED(x.count, y.count, allocated = resample(&needed, &x, &y, filter, a[15].i, a[16].i, a[17].i, out));
}

/* A block's width and height, and whether to premultiply. */
OPERATION(reduce) {
    const int across = a[0].i, down = a[1].i;
    NEEDS(across > 0 && down > 0 && across <= LARGEST_BLOCK / down && (!a[2].i || IN->depth == RGBX));
    RETURN_FILLED((IN->width - 1) / across + 1, (IN->height - 1) / down + 1,
                  if ((allocated = reduce(IN, across, down, a[2].i, out)) && a[3].i && IN->depth == 4)
                      clear_spare_of_whole_blocks(IN, across, down, out));
}

/* Left, top, right, bottom, the mode, and the fill's four bytes. */
OPERATION(pad) {
    NEEDS((a[0].i | a[1].i | a[2].i | a[3].i | a[4].i) >= 0 && a[4].i < PAD_MODE_COUNT);
    RETURN_FILLED(IN->width + a[0].i + a[2].i, IN->height + a[1].i + a[3].i, pad(IN, a[0].i, a[1].i, a[4].i, color(a + 5), out));
}

/* Width, height, whether it is a perspective, the filter, the fill's four bytes, and the matrix. */
OPERATION(warp) {
    double matrix[8];
    for (int i = 0; i < 8; i++) matrix[i] = a[8 + i].f;
    NEEDS(a[3].i == NEAREST || a[3].i == BILINEAR || a[3].i == BICUBIC);
    RETURN_FILLED(a[0].i, a[1].i, allocated = warp(IN, matrix, a[2].i, a[3].i, color(a + 4), out));
}

/* Steps that act on each value alone */

static int add_tables(Machine *m, const uint8_t *tables) {
    for (int i = 0; i < TABLES_SIZE; i++) m->tables[i] = tables[m->has_tables ? (i & ~255) + m->tables[i] : i];
    m->has_tables = true;
    return DONE;
}

static int apply_tables(Machine *m) { RETURN_CHANGED((m->has_tables = false, map_values(IN, m->tables, out))); }

#define RETURN_TABLES(work)            \
    uint8_t tables[TABLES_SIZE] = {0}; \
    work;                              \
    return add_tables(m, tables)

/* Like Pillow's, it leaves 0 in the spare byte. */
OPERATION(point) {
    NEEDS(a[0].size == 3 * 256);
    RETURN_TABLES(memcpy(tables, a[0].bytes, a[0].size));
}

OPERATION(adjust_brightness) { RETURN_TABLES(blend_tables(0, 0, (float)a[0].f, tables)); }
OPERATION(autocontrast) { RETURN_TABLES(stretch_tables(IN, tables)); }
OPERATION(equalize) { RETURN_TABLES(equalize_tables(IN, tables)); }

OPERATION(adjust_contrast) {
    uint64_t sum;
    sum_luma(IN, &sum);
    RETURN_TABLES(blend_tables((int)((double)sum / (double)area_of(IN) + 0.5), 255, (float)a[0].f, tables));
}

/* Colour and filters */

OPERATION(channels) {
    NEEDS(a[0].i == 1 || a[0].i == 3);
    if (a[0].i == channels_of(IN)) return DONE;
    const int depth = a[0].i == 1 ? GRAY : RGBX;
    RETURN_FILLED_AT_DEPTH(IN->width, IN->height, depth, change_depth(IN, out));
}

#define RETURN_RECOLORED(work)         \
    if (IN->depth == GRAY) return DONE; \
    RETURN_CHANGED(work)

OPERATION(adjust_saturation) { RETURN_RECOLORED(saturate(IN, (float)a[0].f, out)); }
OPERATION(adjust_hue) { RETURN_RECOLORED(turn_hue(IN, a[0].i & 255, out)); }
OPERATION(adjust_sharpness) { RETURN_CHANGED(sharpen(IN, (float)a[0].f, out)); }

OPERATION(gaussian_blur) {
    const BlurKernel kernel = {(const float *)a[0].bytes, a[1].i, a[2].i};
    NEEDS(kernel.width > 0 && kernel.width / 2 < IN->width && kernel.height > 0 && kernel.height / 2 < IN->height);
    NEEDS(a[0].size == sizeof(float) * kernel.width * kernel.height && is_blur_kernel(&kernel));
    RETURN_CHANGED(allocated = blur(IN, &kernel, out));
}

OPERATION(box_blur) {
    NEEDS(fabs(a[0].f) <= LARGEST_SIGMA && fabs(a[1].f) <= LARGEST_SIGMA);
    RETURN_CHANGED(allocated = box_blur(IN, (float)a[0].f, (float)a[1].f, out));
}

/* Alpha and palettes */

OPERATION(convert) {
    NEEDS(IN->depth == RGBX && a[0].i >= 0 && a[0].i < CONVERSION_COUNT);
    RETURN_CHANGED(convert_alpha(IN, a[0].i, out));
}

OPERATION(alpha_composite) {
    NEEDS(IN->depth == RGBX);
    RETURN_CHANGED(composite_on(IN, color(a), out));
}

OPERATION(set_spare) {
    if (IN->depth == GRAY) return DONE;
    if (m->memory && IN->stride == row_size(IN)) return store_pixels(IN, a[0].i & 255, IN->bytes), DONE;
    RETURN_CHANGED(store_pixels(IN, a[0].i & 255, out->bytes));
}

OPERATION(getchannel) {
    NEEDS(IN->depth == RGBX && a[0].i >= 0 && a[0].i < RGBX);
    RETURN_FILLED_AT_DEPTH(IN->width, IN->height, GRAY, take_band(IN, a[0].i, out));
}

OPERATION(apply_palette) {
    uint32_t colors[256];
    NEEDS(IN->depth == GRAY && a[0].size == sizeof colors);
    memcpy(colors, a[0].bytes, sizeof colors);
    RETURN_FILLED_AT_DEPTH(IN->width, IN->height, RGBX,
                           for (int y = 0; y < IN->height; y++) look_up(bytes_of(IN, y), IN->width, colors, RGBX, bytes_of(out, y)));
}

/* With torch's arithmetic */

OPERATION(mix_with_gray) { RETURN_RECOLORED(mix_with_gray(IN, (Mix){(float)a[0].f, (float)a[1].f, (float)a[2].f, a[3].i}, out)); }

OPERATION(shift_hue) {
    NEEDS(fabs(a[0].f) <= 1);
    RETURN_RECOLORED(shift_hue(IN, (float)a[0].f, out));
}

static bool lie_alike(const Array *in, const Array *out) {
    const bool are_interleaved = is_interleaved(in) && is_interleaved(out) && in->channels <= MOST_INTERLEAVED;
    return in->bytes && in->channels == out->channels && (are_interleaved || (is_planar(in) && is_planar(out)));
}

static Planes planes_of(const Array *array) {
    const int depth = is_planar(array) ? 1 : array->channels;
    return (Planes){{array->bytes, array->width * array->item_size, array->height, depth, array->row}, array->channels / depth, array->plane};
}

/* Width, height, the filter, and an `Arithmetic`. If floats are stored next, they are not rounded. */
OPERATION(resize_tensor) {
    const Array in = m->array;
    const int width = a[0].i, height = a[1].i, filter = a[2].i, single = a[3].i;
    NEEDS(lie_alike(&in, &in) && in.item_size == 1 && (is_planar(&in) || in.channels == 3) && is_side(width) && is_side(height));
    NEEDS((filter == NEAREST || filter == BILINEAR || filter == BICUBIC || (filter == LANCZOS && !single)) && a[5].i >= 0);
    Array out;
    void *memory = NULL;
    if (!(is_stored_next(m, width, height, &out) && lie_alike(&in, &out))) {
        const ptrdiff_t row = width * in.pixel;
        memory = malloc((size_t)in.channels * height * width);
        out = (Array){memory, 1, in.channels, height, width, is_planar(&in) ? row * height : 1, row, in.pixel};
    }
    NEEDS(out.item_size == 1 || (out.item_size == sizeof(float) && single && filter != NEAREST));
    const Planes from = planes_of(&in), to = planes_of(&out);
    const bool allocated = out.bytes && resize_tensor(&from, filter, (Arithmetic){single, a[4].i, a[5].i, out.item_size > 1}, &to);
    become(m, (Picture){0}, memory);
    m->array = out;
    return allocated ? DONE : NO_MEMORY;
}

/* Storing. The first arguments are the destination. */

/* The picture's bytes for that many channels. Of two, the second is alpha. */
static bool view_picture(const Picture *picture, int channels, Array *view) {
    *view = (Array){picture->bytes, 1, channels == 2 ? 2 : picture->depth, picture->height, picture->width,
                    channels == 2 ? 3 : 1, picture->stride, picture->depth};
    return channels <= RGBX && (channels == 1) == (picture->depth == GRAY);
}

/* Then what to put in the spare byte of dense pixels of four bytes, or KEEP_SPARE. */
OPERATION(store) {
    Array in, out;
    int status = DONE;
    NEEDS(parse_array(a, m->destination_offset, &out));
    if (m->array.bytes == out.bytes) return DONE;
    if (m->array.bytes && (status = load_array(m))) return status;
    NEEDS(out.item_size == 1 && out.width == IN->width && out.height == IN->height);
    const bool is_dense = is_dense_picture(&out) && out.channels != 2;
    if (m->has_tables && (is_dense || out.channels == 2) && (status = apply_tables(m))) return status;
    NEEDS(view_picture(IN, out.channels, &in));
    if (!is_dense) store_values(&in, m->has_tables ? m->tables : NULL, &out);
    else if (out.channels == 3) store_interleaved(IN, out.bytes);
    else store_pixels(IN, a[8].i == KEEP_SPARE ? KEEP_SPARE : a[8].i & 255, out.bytes);
    return DONE;
}

/* Then a table for each channel. Those that wait are folded into them. */
OPERATION(look_up) {
    Array in = m->array, out;
    NEEDS(in.bytes ? in.item_size == 1 && in.channels == a[2].i : view_picture(IN, a[2].i, &in));
    NEEDS(parse_destination(m, a, in.width, in.height, &out) && a[8].size == (size_t)256 * out.channels * out.item_size);
    uint64_t folded[TABLES_SIZE];
    for (ptrdiff_t c = 0, size = 256 * out.item_size; m->has_tables && c < out.channels; c++)
        look_up(m->tables + 256 * c * in.plane, 256, a[8].bytes + c * size, out.item_size, (uint8_t *)folded + c * size);
    return store_values(&in, m->has_tables ? (uint8_t *)folded : a[8].bytes, &out), DONE;
}

static bool parse_floats_like_array(const Machine *m, const Argument *a, Array *out) {
    return parse_destination(m, a, m->array.width, m->array.height, out) && out->item_size == sizeof(float) && lie_alike(&m->array, out);
}

/* Then a factor, and whether to divide by it. */
OPERATION(scale_bytes) {
    Array out;
    NEEDS(parse_floats_like_array(m, a, &out) && m->array.item_size == 1);
    return scale_bytes(&m->array, (float)a[8].f, a[9].i, &out), DONE;
}

/* Then each channel's mean and standard deviation. */
OPERATION(normalize) {
    Array out;
    NEEDS(parse_floats_like_array(m, a, &out) && m->array.item_size == sizeof(float) && a[8].size == 2 * sizeof(float) * out.channels);
    return normalize(&m->array, (const float *)a[8].bytes, &out), DONE;
}

/* Then whether multiply-adds are fused. */
OPERATION(store_grays) {
    Array out;
    NEEDS(IN->depth == RGBX && parse_destination(m, a, IN->width, IN->height, &out));
    NEEDS(out.channels == 1 && out.item_size == sizeof(float) && is_planar(&out) && has_dense_rows(&out));
    return list_grays(IN, a[8].i, (float *)out.bytes), DONE;
}

/* The addresses of the levels, the table and the destination, an item's size, and the axes. */
OPERATION(scatter) {
    const size_t count = a[4].size / sizeof(PieceAxis);
    NEEDS(a[0].l && a[2].l && (a[1].l ? is_item_size(a[3].i) : a[3].i == 1) && a[4].size % sizeof(PieceAxis) == 0 && count <= MOST_AXES);
    scatter((uint8_t *)(uintptr_t)a[0].l, (void *)(uintptr_t)a[1].l, a[3].i, (void *)(uintptr_t)a[2].l, (const PieceAxis *)a[4].bytes, (int)count);
    return DONE;
}

/* The addresses of floats and of their levels, and how many. It fails unless all are whole levels. */
OPERATION(to_levels) {
    bool are_whole;
    NEEDS(a[0].l && a[1].l && a[2].l >= 0);
    to_levels((float *)(uintptr_t)a[0].l, a[2].l, (uint8_t *)(uintptr_t)a[1].l, &are_whole);
    return are_whole ? DONE : UNREADABLE;
}

/* The entry, then its time of modification in nanoseconds. */
OPERATION(write_entry) {
    Entry entry;
    NEEDS(parse_entry(a, &entry) && entry.width == IN->width && entry.height == IN->height &&
          (entry.pixel_size == GRAY) == (IN->depth == GRAY));
    return write_entry(&entry, IN, a[7].l);
}

/* Gives the picture to the caller, in memory that holds little else. The program may go on with it. */
OPERATION(picture) {
    NEEDS(!m->at->memory); /* which a `repeat` would lose */
    if (!m->memory || area_of(IN) * IN->depth < m->memory_size - m->memory_size / 8) {
        const Picture copy = allocate_picture(IN->width, IN->height, IN->depth);
        if (!copy.bytes) return NO_MEMORY;
        for (int y = 0; y < copy.height; y++) memcpy(bytes_of(&copy, y), bytes_of(IN, y), row_size(IN));
        become(m, copy, copy.bytes);
    }
    m->at->result = m->now, m->at->memory = m->memory, m->memory = NULL;
    return DONE;
}

#define ENTRY "bbbliii"
#define AXIS "iiffiii"
#define ARRAY "liiiilll"
#define ROW(name, signature, traits) {#name, signature, run_##name, traits}
const Operation OPERATIONS[] = {
    ROW(pixels, "p", READS), ROW(array, ARRAY, READS), ROW(decode, "biiiiiii", READS),
    ROW(read_entry, ENTRY "iiii", READS), ROW(offset, "ll", READS), ROW(repeat, "lll", READS),
    ROW(recall, "", READS), ROW(mark, "", 0),
    ROW(crop, "iiii", TABLES_MAY_WAIT), ROW(vflip, "", TABLES_MAY_WAIT), ROW(hflip, "", TABLES_MAY_WAIT),
    ROW(transpose, "", TABLES_MAY_WAIT), ROW(resize, AXIS AXIS "iiii", 0), ROW(reduce, "iiii", 0),
    ROW(pad, "iiiiiiiii", 0), ROW(warp, "iiiiiiiiffffffff", 0),
    ROW(point, "b", TABLES_MAY_WAIT), ROW(adjust_brightness, "f", TABLES_MAY_WAIT), ROW(autocontrast, "", 0),
    ROW(equalize, "", 0), ROW(adjust_contrast, "f", 0), ROW(channels, "i", 0), ROW(adjust_saturation, "f", 0),
    ROW(adjust_hue, "i", 0), ROW(adjust_sharpness, "f", 0), ROW(box_blur, "ff", 0), ROW(gaussian_blur, "bii", 0),
    ROW(convert, "i", 0), ROW(alpha_composite, "iiii", 0), ROW(set_spare, "i", 0), ROW(getchannel, "i", 0),
    ROW(apply_palette, "b", 0), ROW(mix_with_gray, "fffi", 0), ROW(shift_hue, "f", 0),
    ROW(resize_tensor, "iiiiii", TAKES_ARRAY),
    ROW(store, ARRAY "i", TAKES_ARRAY | TABLES_MAY_WAIT), ROW(look_up, ARRAY "b", TAKES_ARRAY | TABLES_MAY_WAIT),
    ROW(scale_bytes, ARRAY "fi", TAKES_ARRAY), ROW(normalize, ARRAY "b", TAKES_ARRAY),
    ROW(store_grays, ARRAY "i", 0), ROW(write_entry, ENTRY "l", 0), ROW(picture, "", 0),
    ROW(scatter, "lllib", READS), ROW(to_levels, "lll", READS),
    {NULL},
};

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

static int prepare(Machine *m, int traits) {
    if (traits & READS) return m->has_tables = false, DONE;
    if (m->array.bytes) return traits & TAKES_ARRAY ? DONE : load_array(m);
    NEEDS(m->now.bytes);
    return m->has_tables && !(traits & TABLES_MAY_WAIT) ? apply_tables(m) : DONE;
}

static int run_to_end(Machine *m) {
    int status = DONE;
    for (double started = now(), ended; status == DONE && m->at < m->end; m->at++, started = ended) {
        Instruction *instruction = m->at;
        const Operation *operation = &OPERATIONS[instruction->operation];
        status = prepare(m, operation->traits);
        if (status == DONE) status = operation->run(m, instruction->arguments);
        instruction->seconds += (ended = now()) - started;
    }
    return status;
}

static int run_program(const Program *program) {
    Machine m = {.at = program->first, .end = program->end};
    const int status = run_to_end(&m);
    free(m.memory), free(m.marked_memory);
    return status;
}

typedef struct {
    Program *programs;
    size_t count, next;
} Queue;

static void *drain(void *shared) {
    Queue *queue = shared;
    for (size_t i; (i = __atomic_fetch_add(&queue->next, 1, __ATOMIC_RELAXED)) < queue->count;)
        queue->programs[i].status = run_program(&queue->programs[i]);
    return NULL;
}

void run_programs(Program *programs, size_t count, int threads) {
    enum { MOST_HELPERS = 255 };
    pthread_t helpers[MOST_HELPERS];
    Queue queue = {programs, count, 0};
    int started = 0;
    while (started + 1 < threads && (size_t)started + 1 < count && started < MOST_HELPERS &&
           !pthread_create(&helpers[started], NULL, drain, &queue))
        started++;
    drain(&queue);
    while (started) pthread_join(helpers[--started], NULL);
}
