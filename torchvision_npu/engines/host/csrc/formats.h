/* Decoding of PNG and WebP files, into Pillow's layout: one byte a pixel, or four with any alpha in the last.
   Whatever is damaged or unusual gives false, prints nothing, and is left to Pillow. */
#pragma once

#include "picture.h"

typedef struct {
    int left, top, width, height;
} Region;

INLINE bool lies_within(Region region, int width, int height) {
    return region.left >= 0 && region.top >= 0 && region.width > 0 && region.height > 0 &&
           region.left <= width - region.width && region.top <= height - region.height;
}

/* decode_png.c: 8 bits a value, not interlaced. A palette's indices are gray, and gray with alpha is RGBA. */

/* The library's version, or "" if the core was built without it. */
const char *libdeflate_version(void);
/* The bytes that `decode_whole_png` works in, or 0 for another kind of file. Reads only the first PNG_HEAD of `size`. */
#define PNG_HEAD 33
size_t png_room(const uint8_t *data, size_t size);
/* The offsets where the first IDAT chunk's content starts, and the last one's ends. */
bool find_png_stream(const uint8_t *data, size_t size, size_t *start, size_t *end);
/* Checks everything. `out` is dense, at the start of `room`. `data` may be the end of `room`, and is then lost. */
bool decode_whole_png(const uint8_t *data, size_t size, uint8_t *room, size_t room_size, Picture *out);
/* For a file that has passed that. The caller frees `*memory`, even on failure. */
bool decode_png(const uint8_t *data, size_t size, Region region, Picture *out, void **memory);

/* decode_webp.c: stills. */

const char *libwebp_version(void);
/* `out` is RGBX, and has the picture's size. */
bool decode_whole_webp(const uint8_t *data, size_t size, const Picture *out);
/* For a file that has passed that. The caller frees `*memory`, even on failure. */
bool decode_webp(const uint8_t *data, size_t size, Region region, Picture *out, void **memory);

/* unfilter.c. Each row of `in` is a filter's number, then `channels` bytes a pixel. `out` may be narrower.
   They may overlap, if each row of `out` ends before the row of `in` that is UNFILTER_ROWS - 1 above it begins.
   Up to UNFILTER_SLACK bytes after `in` are read. */
enum { UNFILTER_ROWS = 4, UNFILTER_SLACK = 16 };
bool unfilter(const uint8_t *in, size_t stride, int channels, const Picture *out);
