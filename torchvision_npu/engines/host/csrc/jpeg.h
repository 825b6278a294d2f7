/* Region decoding of single-scan baseline JPEG files. */
#pragma once

#include <stdio.h> /* before jpeglib.h, which needs it */

#include <jpeglib.h>

#include "picture.h"

#ifndef JCS_EXTENSIONS
#error "libjpeg-turbo is needed; this is another libjpeg"
#endif

typedef struct {
    int left, top, width, height;
} Region;

/* decode.c. On failure both return false with the cause in `message`, and print nothing. */

/* Whether the tables are valid and the scan runs unbroken up to an end-of-image marker, which ends at `*end`. */
bool check_jpeg(const uint8_t *data, size_t size, size_t *end, char message[JMSG_LENGTH_MAX]);
/* The same, and whether every code of the scan is valid, with none missing and none left over. */
bool check_scan(const uint8_t *data, size_t size, char message[JMSG_LENGTH_MAX]);
/* The whole image into dense rows of `out_size` bytes in all, with 1 (gray), 3 (RGB) or 4 (RGBX) bytes a pixel. */
bool decode_into(const uint8_t *data, size_t size, int pixel_size, uint8_t *out, size_t out_size,
                 char message[JMSG_LENGTH_MAX]);
/* `region` is in pixels of the image shrunk by `shrink` (1, 2, 4 or 8). The caller frees `*memory`, even on failure. */
bool decode_jpeg(const uint8_t *data, size_t size, Region region, int shrink, int depth, Picture *out, void **memory,
                 char message[JMSG_LENGTH_MAX]);

/* huffman.c. Call after jpeg_start_decompress. Coefficients are kept for MCU columns `first` to `last` only. */
void replace_entropy_decoder(j_decompress_ptr jpeg, int first, int last);
/* Reads the whole scan, keeps nothing, and reports any flaw as libjpeg's error. */
void walk_scan(j_decompress_ptr jpeg);
