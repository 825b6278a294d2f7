/* The interpreter. It checks every argument, since only it knows the size of the picture so far. */
#include "program.h"

#include <float.h>
#include <math.h>
#include <pthread.h>
#include <time.h>

#include "bands.h"
#include "jpeg.h"

struct Machine {
    Picture now, marked;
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

OPERATION(store_pixels);
OPERATION(store_interleaved);
OPERATION(store_with_alpha);

static int channels_of(const Picture *picture) { return picture->depth == GRAY ? 1 : 3; }
static size_t area_of(const Picture *picture) { return (size_t)picture->width * picture->height; }
static uint8_t *address(const Argument *a) { return (uint8_t *)(uintptr_t)a->l; }
static bool holds(const Argument *memory, size_t size) { return memory[0].l && (size_t)memory[1].l == size; }
static uint32_t color(const Argument *a) { return rgb(a[0].i & 255, a[1].i & 255, a[2].i & 255); }
static uint32_t color_with_alpha(const Argument *a) { return color(a) ^ (uint32_t)(~a[3].i & 255) << 24; }

static int become(Machine *m, Picture picture, void *memory) {
    free(m->memory);
    m->now = picture, m->memory = memory, m->memory_size = area_of(&picture) * picture.depth;
    return DONE;
}

/* The next instruction's memory, if it is such a store and would only copy. */
static uint8_t *destination(const Machine *m, int (*store)(Machine *, const Argument *), size_t size) {
    const Instruction *next = m->at + 1;
    const bool fits = next < m->end && OPERATIONS[next->operation].run == store && holds(next->arguments, size);
    return fits && !m->has_tables && address(next->arguments) != m->now.bytes ? address(next->arguments) : NULL;
}

/* Ends an operation with a new picture, which `work` fills as `out`. Work that allocates reports to `allocated`. */
#define RETURN_FILLED(width, height, work) RETURN_FILLED_AT_DEPTH(width, height, IN->depth, work)
#define RETURN_FILLED_AT_DEPTH(width, height, depth, work)                                   \
    NEEDS(is_side(width) && is_side(height));                                                \
    uint8_t *direct = destination(m, run_store_pixels, (size_t)(width) * (height) * (depth)); \
    if (!direct && (depth) == RGBX) direct = destination(m, run_store_with_alpha, (size_t)(width) * (height) * RGBX); \
    const Picture made = direct ? dense(direct, width, height, depth) : allocate_picture(width, height, depth); \
    const Picture *out = &made;                                                              \
    bool allocated = made.bytes;                                                             \
    if (allocated) work;                                                                     \
    become(m, made, direct ? NULL : made.bytes);                                             \
    return allocated ? DONE : NO_MEMORY
#define RETURN_CHANGED(work) RETURN_FILLED(IN->width, IN->height, work)

/* Reading */

OPERATION(pixels) { return become(m, *a[0].p, NULL); }

/* The address of the first value, since strides may be negative; height, width, channels; and their strides. */
OPERATION(array) {
    NEEDS(a[0].l && (a[3].i == 1 || a[3].i == 3));
    const int depth = a[3].i == 1 ? GRAY : RGBX;
    RETURN_FILLED_AT_DEPTH(a[2].i, a[1].i, depth, load_pixels(address(a), (Strides){a[4].l, a[5].l, a[6].l}, out));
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
    const size_t area = (size_t)region.width * region.height;
    int pixel_size = depth;
    uint8_t *direct = destination(m, run_store_pixels, area * depth);
    if (!direct) direct = destination(m, run_store_interleaved, area * (pixel_size = depth == GRAY ? 1 : 3));
    if (direct && a[3].i && shrink == 1) {
        m->at++;
        become(m, (Picture){0}, NULL);
        return decode_into(a[0].bytes, a[0].size, pixel_size, direct, area * pixel_size, message) ? DONE : UNREADABLE;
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
    m->has_tables = false;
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

/* Where the picture starts among the axis's inputs, then an `Axis`. Gives the span of the picture that is needed.
   An extent that was rounded to single precision, as Pillow's is, can end just past the image. */
static bool parse_axis(const Argument *a, int filter, int length, Axis *axis, int *start, int *stop) {
    *axis = (Axis){a[1].i, a[2].f, a[3].f, a[4].i, a[5].i, a[6].i};
    if (!(is_side(axis->in_size) && is_side(axis->out_size) && axis->origin >= 0 && axis->extent > 0 &&
          axis->origin + axis->extent * (1 - FLT_EPSILON) <= axis->in_size && axis->first >= 0 && axis->count > 0 &&
          axis->first <= axis->out_size - axis->count))
        return false;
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
    RETURN_FILLED((IN->width - 1) / across + 1, (IN->height - 1) / down + 1, allocated = reduce(IN, across, down, a[2].i, out));
}

/* Left, top, right, bottom, the mode, and the fill with its alpha. */
OPERATION(pad) {
    NEEDS((a[0].i | a[1].i | a[2].i | a[3].i | a[4].i) >= 0 && a[4].i < PAD_MODE_COUNT);
    RETURN_FILLED(IN->width + a[0].i + a[2].i, IN->height + a[1].i + a[3].i, pad(IN, a[0].i, a[1].i, a[4].i, color_with_alpha(a + 5), out));
}

/* Width, height, whether it is a perspective, the filter, the fill, and the matrix. */
OPERATION(warp) {
    double matrix[8];
    for (int i = 0; i < 8; i++) matrix[i] = a[7 + i].f;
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

#define RETURN_TABLES(work)      \
    uint8_t tables[TABLES_SIZE]; \
    work;                        \
    return add_tables(m, tables)

OPERATION(point) { return a[0].size == TABLES_SIZE ? add_tables(m, a[0].bytes) : INVALID; }
OPERATION(blend) { RETURN_TABLES(blend_tables(a[0].i & 255, (float)a[1].f, tables)); }
OPERATION(autocontrast) { RETURN_TABLES(stretch_tables(IN, tables)); }
OPERATION(equalize) { RETURN_TABLES(equalize_tables(IN, tables)); }

OPERATION(adjust_contrast) {
    uint64_t sum;
    sum_luma(IN, &sum);
    RETURN_TABLES(blend_tables((int)((double)sum / (double)area_of(IN) + 0.5), (float)a[0].f, tables));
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

/* These two have torch's results. */
OPERATION(mix_with_gray) { RETURN_RECOLORED(mix_with_gray(IN, (Mix){(float)a[0].f, (float)a[1].f, (float)a[2].f, a[3].i}, out)); }
OPERATION(shift_hue) {
    NEEDS(fabs(a[0].f) <= 1);
    RETURN_RECOLORED(shift_hue(IN, (float)a[0].f, out));
}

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
    RETURN_CHANGED(composite_on(IN, color_with_alpha(a), out));
}

OPERATION(paste) {
    NEEDS(IN->depth == RGBX);
    RETURN_CHANGED(paste_on(IN, color_with_alpha(a), out));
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

/* Storing. Memory comes as an address and a size, because torch's headers would tie the build to one release. */

OPERATION(store_pixels) {
    NEEDS(holds(a, area_of(IN) * IN->depth));
    return store_pixels(IN, address(a)), DONE;
}

/* Four bytes for each pixel, or gray and alpha. */
OPERATION(store_with_alpha) {
    const int pixel_size = holds(a, area_of(IN) * RGBX) ? RGBX : 2;
    NEEDS(IN->depth == RGBX && holds(a, area_of(IN) * pixel_size));
    return store_with_alpha(IN, pixel_size, address(a)), DONE;
}

OPERATION(store_interleaved) {
    NEEDS(holds(a, area_of(IN) * channels_of(IN)));
    return store_interleaved(IN, address(a)), DONE;
}

/* Through a table for each channel, if any. Those that wait are folded into them. */
OPERATION(store_planes) {
    const size_t entries = channels_of(IN) * 256, item_size = a[2].size ? a[2].size / entries : 1;
    NEEDS(is_item_size(item_size) && holds(a, area_of(IN) * channels_of(IN) * item_size));
    uint64_t folded[TABLES_SIZE];
    const void *tables = !m->has_tables ? (a[2].size ? a[2].bytes : NULL) : a[2].size ? (void *)folded : m->tables;
    for (size_t at = 0; tables == folded && at < entries; at += 256)
        look_up(m->tables + at, 256, a[2].bytes + at * item_size, (int)item_size, (uint8_t *)folded + at * item_size);
    return store_planes(IN, tables, (int)item_size, address(a)), DONE;
}

OPERATION(store_grays) {
    NEEDS(IN->depth == RGBX && holds(a, area_of(IN) * sizeof(float)));
    return list_grays(IN, a[2].i, (float *)address(a)), DONE;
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
#define ROW(name, signature, reads_values) {#name, signature, run_##name, reads_values}
enum { READS = 5 }; /* the first rows need no picture */
const Operation OPERATIONS[] = {
    ROW(pixels, "p", true), ROW(array, "liiilll", true), ROW(decode, "biiiiiii", true),
    ROW(read_entry, ENTRY "iiii", true), ROW(recall, "", false), ROW(mark, "", true),
    ROW(crop, "iiii", false), ROW(vflip, "", false), ROW(hflip, "", false), ROW(transpose, "", false),
    ROW(resize, AXIS AXIS "iiii", true), ROW(pad, "iiiiiiiii", true), ROW(warp, "iiiiiiiffffffff", true),
    ROW(point, "b", false), ROW(blend, "if", false), ROW(autocontrast, "", true), ROW(equalize, "", true),
    ROW(adjust_contrast, "f", true), ROW(channels, "i", true), ROW(adjust_saturation, "f", true),
    ROW(adjust_hue, "i", true), ROW(adjust_sharpness, "f", true), ROW(mix_with_gray, "fffi", true),
    ROW(shift_hue, "f", true), ROW(gaussian_blur, "bii", true), ROW(box_blur, "ff", true),
    ROW(reduce, "iii", true), ROW(convert, "i", true), ROW(alpha_composite, "iiii", true), ROW(paste, "iiii", true),
    ROW(getchannel, "i", true), ROW(apply_palette, "b", true), ROW(store_with_alpha, "ll", true),
    ROW(store_pixels, "ll", true), ROW(store_interleaved, "ll", true), ROW(store_planes, "llb", false),
    ROW(store_grays, "lli", true), ROW(write_entry, ENTRY "l", true), ROW(picture, "", true),
    {NULL},
};

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

static int run_program(const Program *program) {
    Machine m = {.at = program->first, .end = program->end};
    int status = DONE;
    for (double started = now(), ended; status == DONE && m.at < m.end; m.at++, started = ended) {
        Instruction *instruction = m.at;
        const Operation *operation = &OPERATIONS[instruction->operation];
        if (instruction->operation >= READS && !m.now.bytes) status = INVALID;
        else if (m.has_tables && operation->reads_values) status = apply_tables(&m);
        if (status == DONE) status = operation->run(&m, instruction->arguments);
        instruction->seconds = (ended = now()) - started;
    }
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
