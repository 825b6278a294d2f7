/* WebP stills through libwebp's own decoder. Pillow goes through the one for animations, which clears and copies
   whole canvases around the same call. */
#include "formats.h"

#ifdef HAVE_LIBWEBP
#include <stdio.h>
#include <webp/decode.h>

/* Chroma upsampling takes a crop's edge for the picture's. */
#define MARGIN 2

enum { IS_ANIMATED = 0x02, HAS_ALPHA = 0x10 };

/* The chunks that libwebp's demultiplexer would hand on. With any more, a picture that is cut short could pass. */
typedef struct {
    const uint8_t *chunks;
    size_t size;
    WebPDecoderConfig config;
} Frame;

const char *libwebp_version(void) {
    static char text[16];
    const int parts = WebPGetDecoderVersion();
    snprintf(text, sizeof text, "%d.%d.%d", parts >> 16, parts >> 8 & 255, parts & 255);
    return text;
}

INLINE bool is_named(const uint8_t *chunk, const char *name) { return !memcmp(chunk, name, 4); }

static bool find_frame(const uint8_t *data, size_t size, Frame *frame) {
    if (size < 20 || !is_named(data, "RIFF") || !is_named(data + 8, "WEBP") || pixel_at(data, 1, 4) > size - 8) return false;
    const uint8_t *end = data + 8 + pixel_at(data, 1, 4), *canvas = NULL, *alpha = NULL;
    for (const uint8_t *at = data + 12; end - at >= 8;) {
        const size_t length = 8 + (((size_t)pixel_at(at, 1, 4) + 1) & ~(size_t)1);
        if (length > (size_t)(end - at)) break;
        if (is_named(at, "VP8 ") || (is_named(at, "VP8L") && !alpha)) {
            frame->chunks = alpha ? alpha : at, frame->size = at + length - frame->chunks;
            const WebPBitstreamFeatures *found = &frame->config.input;
            return WebPInitDecoderConfig(&frame->config) &&
                   WebPGetFeatures(at, length, &frame->config.input) == VP8_STATUS_OK &&
                   (!canvas || (found->width == 1 + (int)pixel_at(canvas + 4, 0, 3) &&
                                found->height == 1 + (int)pixel_at(canvas + 7, 0, 3)));
        }
        if (at == data + 12 && is_named(at, "VP8X") && length == 18 && !(at[8] & IS_ANIMATED)) canvas = at + 8;
        else if (!canvas || alpha) break;
        else if (is_named(at, "ALPH") && canvas[0] & HAS_ALPHA) alpha = at;
        else if (!is_named(at, "ICCP") && !is_named(at, "EXIF") && !is_named(at, "XMP ")) break;
        at += length;
    }
    return false;
}

static bool decode_frame(Frame *frame, const Picture *out) {
    WebPDecBuffer *buffer = &frame->config.output;
    buffer->colorspace = MODE_RGBA, buffer->is_external_memory = 1;
    buffer->u.RGBA = (WebPRGBABuffer){out->bytes, (int)out->stride, (size_t)out->stride * out->height};
    return WebPDecode(frame->chunks, frame->size, &frame->config) == VP8_STATUS_OK;
}

bool decode_whole_webp(const uint8_t *data, size_t size, const Picture *out) {
    Frame frame;
    return find_frame(data, size, &frame) && frame.config.input.width == out->width &&
           frame.config.input.height == out->height && decode_frame(&frame, out);
}

bool decode_webp(const uint8_t *data, size_t size, Region region, Picture *out, void **memory) {
    Frame frame;
    const WebPBitstreamFeatures *whole = &frame.config.input;
    if (!find_frame(data, size, &frame) || !lies_within(region, whole->width, whole->height)) return false;
    WebPDecoderOptions *options = &frame.config.options;
    const int left = larger(region.left - MARGIN, 0) & ~1;
    /* libwebp can lose the rows that a separate alpha plane is predicted from. */
    const int top = is_named(frame.chunks, "ALPH") ? 0 : larger(region.top - MARGIN, 0) & ~1;
    options->use_cropping = 1, options->crop_left = left, options->crop_top = top;
    options->crop_width = smaller(region.left + region.width + MARGIN, whole->width) - left;
    options->crop_height = smaller(region.top + region.height + MARGIN, whole->height) - top;
    const Picture decoded = allocate_picture(options->crop_width, options->crop_height, RGBX);
    if (!(*memory = decoded.bytes)) return false;
    *out = part_of(&decoded, region.left - left, region.top - top, region.width, region.height);
    return decode_frame(&frame, &decoded);
}
#else
const char *libwebp_version(void) { return ""; }
bool decode_whole_webp(const uint8_t *data, size_t size, const Picture *out) { return false; }
bool decode_webp(const uint8_t *data, size_t size, Region region, Picture *out, void **memory) { return false; }
#endif
