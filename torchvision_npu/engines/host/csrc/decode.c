/* Drives libjpeg-turbo over just the rows and columns that are needed. */
#include <setjmp.h>
#include <stdlib.h>
#include <string.h>

#include "jpeg.h"

/* Chroma upsampling looks at a neighbour on each side, and takes another route on very narrow images. */
#define MARGIN 2
#define NARROWEST 16

/* A component's blocks are decoded to squares of this side. */
#if JPEG_LIB_VERSION >= 70
#define BLOCK_SIDE(component) (component)->DCT_h_scaled_size
#else
#define BLOCK_SIDE(component) (component)->DCT_scaled_size
#endif

typedef struct {
    struct jpeg_decompress_struct jpeg;
    struct jpeg_error_mgr errors;
    jmp_buf escape;
    char *message;
    Progression *progression; /* NULL for a baseline file */
    size_t end;               /* of a progressive one */
} Decoder;

static void escape(j_common_ptr jpeg) {
    Decoder *decoder = (Decoder *)jpeg;
    jpeg->err->format_message(jpeg, decoder->message);
    longjmp(decoder->escape, 1);
}

/* After a warning libjpeg guesses, and its releases guess differently. Such files are left to Pillow. */
static void escape_on_warning(j_common_ptr jpeg, int level) {
    if (level < 0) escape(jpeg);
}

static void refuse(Decoder *decoder, const char *cause) {
    snprintf(decoder->message, JMSG_LENGTH_MAX, "%s", cause);
    longjmp(decoder->escape, 1);
}

static void start(Decoder *decoder, const uint8_t *data, size_t size, int shrink, int pixel_size) {
    j_decompress_ptr jpeg = &decoder->jpeg;
    jpeg->err = jpeg_std_error(&decoder->errors);
    decoder->errors.error_exit = escape;
    decoder->errors.emit_message = escape_on_warning;
    jpeg_create_decompress(jpeg);
    jpeg_mem_src(jpeg, data, size);
    jpeg_read_header(jpeg, TRUE);
    if (jpeg->progressive_mode && !jpeg->arith_code) decoder->progression = read_progression(jpeg, data, size, &decoder->end);
    if (jpeg->arith_code || jpeg_has_multiple_scans(jpeg) || jpeg->data_precision != 8 ||
        jpeg->Se != DCTSIZE2 - 1)
        refuse(decoder, "neither a progressive nor a single-scan baseline JPEG");
    if (jpeg->num_components == 1 && jpeg->max_h_samp_factor * jpeg->max_v_samp_factor > 1)
        refuse(decoder, "a gray JPEG with sampling factors");
    jpeg->out_color_space = pixel_size == GRAY ? JCS_GRAYSCALE : pixel_size == RGBX ? JCS_EXT_RGBX : JCS_RGB;
    jpeg->scale_num = 1, jpeg->scale_denom = shrink;
    jpeg_start_decompress(jpeg);
}

const uint8_t *marker_after_scan(const uint8_t *at, const uint8_t *end) {
    while ((at = memchr(at, 0xFF, end - at)) && at + 1 < end) {
        bool restart = at[1] >= JPEG_RST0 && at[1] < JPEG_RST0 + 8;
        if (at[1] != 0 && !restart) return at;
        at += 2;
    }
    return NULL;
}

/* The body of a function that does `work` on a started decoder, and returns whether libjpeg let it finish. */
#define RETURN_DECODED(shrink, pixel_size, work)     \
    Decoder decoder = {.message = message};          \
    if (setjmp(decoder.escape)) {                    \
        jpeg_destroy_decompress(&decoder.jpeg);      \
        return false;                                \
    }                                                \
    start(&decoder, data, size, shrink, pixel_size); \
    work;                                            \
    jpeg_destroy_decompress(&decoder.jpeg);          \
    return true

static size_t find_end(Decoder *decoder, const uint8_t *data, size_t size) {
    if (decoder->progression) return decoder->end;
    const uint8_t *marker = marker_after_scan(decoder->jpeg.src->next_input_byte, data + size);
    if (!marker || marker[1] != JPEG_EOI) refuse(decoder, "the JPEG's data is cut short or interrupted");
    return marker + 2 - data;
}

bool check_jpeg(const uint8_t *data, size_t size, size_t *end, char message[JMSG_LENGTH_MAX]) {
    RETURN_DECODED(1, RGBX, *end = find_end(&decoder, data, size));
}

bool check_scan(const uint8_t *data, size_t size, char message[JMSG_LENGTH_MAX]) {
    RETURN_DECODED(1, RGBX, decoder.progression ? refuse(&decoder, "a progressive JPEG") : walk_scan(&decoder.jpeg));
}

static void keep_columns(Decoder *decoder, int first, int last) {
    if (decoder->progression) supply_blocks(&decoder->jpeg, decoder->progression, first, last);
    else replace_entropy_decoder(&decoder->jpeg, first, last);
}

static void read_rows(Decoder *decoder, uint8_t *first, size_t stride, int count) {
    j_decompress_ptr jpeg = &decoder->jpeg;
    JSAMPARRAY rows = jpeg->mem->alloc_large((j_common_ptr)jpeg, JPOOL_IMAGE, count * sizeof(JSAMPROW));
    for (int y = 0; y < count; y++) rows[y] = first + y * stride;
    for (int y = 0; y < count;) {
        int read = (int)jpeg_read_scanlines(jpeg, rows + y, count - y);
        if (!read) refuse(decoder, "the decoder stopped early");
        y += read;
    }
}

static void read_whole(Decoder *decoder, uint8_t *out, size_t out_size) {
    j_decompress_ptr jpeg = &decoder->jpeg;
    size_t stride = (size_t)jpeg->output_width * jpeg->output_components;
    if (out_size != stride * jpeg->output_height) refuse(decoder, "the image has another size");
    keep_columns(decoder, 0, (int)jpeg->MCUs_per_row - 1);
    read_rows(decoder, out, stride, (int)jpeg->output_height);
}

bool decode_into(const uint8_t *data, size_t size, int pixel_size, uint8_t *out, size_t out_size,
                 char message[JMSG_LENGTH_MAX]) {
    RETURN_DECODED(1, pixel_size, read_whole(&decoder, out, out_size));
}

/* In a shrunken picture, chroma may be decoded at a larger scale than brightness. Before 3.0, libjpeg-turbo forgets
   that when it crops, and then upsamples only the first part of each row. */
static void correct_component_widths(j_decompress_ptr jpeg, int mcu_width) {
    for (jpeg_component_info *it = jpeg->comp_info; it < jpeg->comp_info + jpeg->num_components; it++)
        it->downsampled_width = (jpeg->output_width * it->h_samp_factor * BLOCK_SIDE(it) + mcu_width - 1) / mcu_width;
}

static void read_region(Decoder *decoder, Region region, int shrink, Picture *out, void **memory) {
    j_decompress_ptr jpeg = &decoder->jpeg;
    int full_width = (int)jpeg->output_width;
    if (!lies_within(region, full_width, (int)jpeg->output_height)) refuse(decoder, "the region lies outside the image");

    int right = clamp(region.left + region.width + MARGIN, 0, full_width);
    right = right < NARROWEST ? clamp(NARROWEST, 0, full_width) : right;
    JDIMENSION left = clamp(region.left - MARGIN, 0, right > NARROWEST ? right - NARROWEST : 0), width = right - left;
    jpeg_crop_scanline(jpeg, &left, &width);
    int mcu_width = jpeg->max_h_samp_factor * DCTSIZE / shrink;
    correct_component_widths(jpeg, mcu_width);
    keep_columns(decoder, (int)left / mcu_width, (int)(left + width - 1) / mcu_width);

    int depth = jpeg->output_components;
    size_t stride = ((size_t)width * depth + 31) & ~(size_t)31;
    if (!(*memory = malloc(stride * region.height + 32))) refuse(decoder, "out of memory");
    /* On rows aligned to 32 bytes libjpeg-turbo writes past the cache, and the resize is about to read them. */
    Picture decoded = {(uint8_t *)*memory + 4, (int)width, region.height, depth, (ptrdiff_t)stride};
    if (region.top) jpeg_skip_scanlines(jpeg, region.top);
    read_rows(decoder, decoded.bytes, stride, region.height);
    *out = part_of(&decoded, region.left - (int)left, 0, region.width, region.height);
}

bool decode_jpeg(const uint8_t *data, size_t size, Region region, int shrink, int depth, Picture *out, void **memory,
                 char message[JMSG_LENGTH_MAX]) {
    RETURN_DECODED(shrink, depth, read_region(&decoder, region, shrink, out, memory));
}
