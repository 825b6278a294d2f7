/* Region decoding of progressive and of single-scan baseline JPEG files. */
#pragma once

#include <stdio.h> /* before jpeglib.h, which needs it */

#include <jpeglib.h>

#include "formats.h"

#ifndef JCS_EXTENSIONS
#error "libjpeg-turbo is needed; this is another libjpeg"
#endif

/* The first members of libjpeg's private `struct jpeg_entropy_decoder`, the same in every release.
   The engine compares a decode with Pillow's before it trusts this. */
typedef struct {
    void (*start_pass)(j_decompress_ptr);
    boolean (*decode_mcu)(j_decompress_ptr, JBLOCKROW *);
} EntropyMethods;

/* decode.c. On failure both return false with the cause in `message`, and print nothing. */

/* Whether the tables are valid and the scans run unbroken up to an end-of-image marker, which ends at `*end`. */
bool check_jpeg(const uint8_t *data, size_t size, size_t *end, char message[JMSG_LENGTH_MAX]);
/* Whether it is baseline too, and every code of the scan is valid, with none missing and none left over. */
bool check_scan(const uint8_t *data, size_t size, char message[JMSG_LENGTH_MAX]);
/* The whole image into dense rows of `out_size` bytes in all, with 1 (gray), 3 (RGB) or 4 (RGBX) bytes a pixel. */
bool decode_into(const uint8_t *data, size_t size, int pixel_size, uint8_t *out, size_t out_size,
                 char message[JMSG_LENGTH_MAX]);
/* `region` is in pixels of the image shrunk by `shrink` (1, 2, 4 or 8). The caller frees `*memory`, even on failure. */
bool decode_jpeg(const uint8_t *data, size_t size, Region region, int shrink, int depth, Picture *out, void **memory,
                 char message[JMSG_LENGTH_MAX]);
/* The first marker from `at` on that is not a restart, or NULL. */
const uint8_t *marker_after_scan(const uint8_t *at, const uint8_t *end);

/* decode_progressive.c. Flaws are reported as libjpeg's errors. */
typedef struct Progression Progression;
/* Call after jpeg_read_header. Checks every scan's header, and leaves libjpeg with that of a baseline file. */
Progression *read_progression(j_decompress_ptr jpeg, const uint8_t *data, size_t size, size_t *end);
/* As `replace_entropy_decoder`. */
void supply_blocks(j_decompress_ptr jpeg, Progression *progression, int first, int last);

/* huffman.c. Call after jpeg_start_decompress. Coefficients are kept for MCU columns `first` to `last` only. */
void replace_entropy_decoder(j_decompress_ptr jpeg, int first, int last);
/* Reads the whole scan, keeps nothing, and reports any flaw as libjpeg's error. */
void walk_scan(j_decompress_ptr jpeg);
