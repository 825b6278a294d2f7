/* Colour adjustments with Pillow's results. */
#include <stdlib.h>
#include <string.h>

#include "picture.h"

__attribute__((optimize("no-tree-vectorize"))) /* emulated gathers are slower than plain loads */
void map_values(const Picture *in, const uint8_t *tables, const Picture *out) {
    if (in->depth == GRAY) {
        for (int y = 0; y < in->height; y++) look_up(bytes_of(in, y), in->width, tables, 1, bytes_of(out, y));
        return;
    }
    uint32_t placed[RGBX][256];
    for (int byte = 0; byte < RGBX; byte++)
        for (int i = 0; i < 256; i++) placed[byte][i] = (uint32_t)tables[256 * byte + i] << 8 * byte;
    FOR_EACH_PIXEL(placed[0][red(pixel)] | placed[1][green(pixel)] | placed[2][blue(pixel)] | placed[3][alpha(pixel)])
}

void blend_tables(int base, int spare_base, float factor, uint8_t *tables) {
    for (int i = 0; i < 256; i++) {
        tables[i] = tables[256 + i] = tables[512 + i] = (uint8_t)blend(base, i, factor);
        tables[768 + i] = (uint8_t)blend(spare_base, i, factor);
    }
}

void count_values(const Picture *in, int64_t counts[3][256]) {
    memset(counts, 0, 3 * sizeof *counts);
    if (in->depth == GRAY) {
        for (int y = 0; y < in->height; y++)
            for (int x = 0; x < in->width; x++) counts[0][bytes_of(in, y)[x]]++;
        memcpy(counts[1], counts[0], sizeof *counts), memcpy(counts[2], counts[0], sizeof *counts);
        return;
    }
    for (int y = 0; y < in->height; y++) {
        const uint32_t *row = row_of(in, y);
        for (int x = 0, end = in->width; x < end; x++) {
            uint32_t pixel = row[x];
            counts[0][red(pixel)]++, counts[1][green(pixel)]++, counts[2][blue(pixel)]++;
        }
    }
}

static int first_present(const int64_t *counts, int value, int step) {
    while (!counts[value]) value += step;
    return value;
}

void stretch_tables(const Picture *in, uint8_t *tables) {
    int64_t counts[3][256];
    count_values(in, counts);
    for (int c = 0; c < 3; c++, tables += 256) {
        int darkest = first_present(counts[c], 0, 1), range = first_present(counts[c], 255, -1) - darkest;
        double scale = range ? 255.0 / range : 1, offset = range ? -darkest * scale : 0;
        for (int i = 0; i < 256; i++) {
            volatile double scaled = i * scale; /* Pillow does this in Python, which never fuses a multiply and an add */
            tables[i] = (uint8_t)clamp((int)(scaled + offset), 0, 255);
        }
    }
}

void equalize_tables(const Picture *in, uint8_t *tables) {
    int64_t counts[3][256];
    count_values(in, counts);
    for (int c = 0; c < 3; c++, tables += 256) {
        int64_t per_level = ((int64_t)in->width * in->height - counts[c][first_present(counts[c], 255, -1)]) / 255;
        int64_t darker = per_level / 2;
        for (int i = 0; i < 256; darker += counts[c][i++]) {
            int64_t level = per_level ? darker / per_level : i;
            tables[i] = level > 255 ? 255 : (uint8_t)level;
        }
    }
}

INLINE void sum_luma_body(const Picture *in, uint64_t *sum) {
    uint64_t total = 0;
    for (int y = 0; y < in->height; y++) {
        uint32_t row_total = 0; /* holds 2^24 pixels, and rows are far shorter */
        if (in->depth == GRAY) for (int x = 0; x < in->width; x++) row_total += bytes_of(in, y)[x];
        else for (int x = 0; x < in->width; x++) row_total += luma(row_of(in, y)[x]);
        total += row_total;
    }
    *sum = total;
}
VECTORISED(sum_luma, (const Picture *in, uint64_t *sum), (in, sum))

INLINE void change_depth_body(const Picture *in, const Picture *out) {
    for (int y = 0; y < in->height; y++) {
        const uint8_t *restrict from = bytes_of(in, y);
        uint8_t *restrict to = bytes_of(out, y);
        const ptrdiff_t end = in->width;
        if (in->depth == GRAY) for (ptrdiff_t x = 0; x < end; x++) ((uint32_t *)to)[x] = from[x] * 0x010101u | rgb(0, 0, 0);
        else for (ptrdiff_t x = 0; x < end; x++) to[x] = (uint8_t)luma(((const uint32_t *)from)[x]);
    }
}
VECTORISED(change_depth, (const Picture *in, const Picture *out), (in, out))

INLINE uint32_t saturated(uint32_t pixel, float factor) {
    int gray = luma(pixel);
    const uint32_t color = rgb(blend(gray, red(pixel), factor), blend(gray, green(pixel), factor), blend(gray, blue(pixel), factor));
    return with_alpha(color, blend(255, alpha(pixel), factor));
}

INLINE void saturate_body(const Picture *in, float factor, const Picture *out) {
    if (factor == 0) {
        FOR_EACH_PIXEL(rgb(luma(pixel), luma(pixel), luma(pixel)))
    } else {
        FOR_EACH_PIXEL(saturated(pixel, factor))
    }
}
VECTORISED(saturate, (const Picture *in, float factor, const Picture *out), (in, factor, out))

INLINE int faded(int value, int depth, int distance) {
    return value - (int)((unsigned)(depth * clamp(distance, 0, 255) + 255 * 255 / 2) / (255 * 255));
}

/* A round trip through Pillow's 8-bit HSV. Where it uses single and where double precision decides
   a few of the 2^24 colours, and the tests try them all. */
INLINE uint32_t hue_turned(uint32_t pixel, int shift) {
    int r = red(pixel), g = green(pixel), b = blue(pixel);
    int value = r > g ? r : g, least = r < g ? r : g;
    value = value > b ? value : b, least = least < b ? least : b;
    float chroma = (float)value - (float)least;
    float divisor = chroma > 1 ? chroma : 1, brightness = (float)value > 1 ? (float)value : 1;
    int ahead = pick(r == value, b, pick(g == value, r, g)), behind = pick(r == value, g, pick(g == value, b, r));
    int sector = pick(r == value, 0, pick(g == value, 2, 4));
    float sixths = (float)((double)sector + (float)(value - ahead) / divisor - (float)(value - behind) / divisor);
    double turn = sixths / 6.0 + 1.0;
    int hue = ((int)((float)(turn - (int)turn) * 255.0) + shift) & 255;
    int saturation = (int)(chroma / brightness * 255.0);

    /* On a wheel of 6 * 255 steps, a channel fades with the distance from its own colour. */
    int position = hue * 6, depth = value * saturation;
    return rgb(faded(value, depth, 510 - abs(position - 765)), faded(value, depth, abs(position - 510) - 255),
               faded(value, depth, abs(position - 1020) - 255));
}

INLINE void turn_hue_body(const Picture *in, int shift, const Picture *out) { FOR_EACH_PIXEL(hue_turned(pixel, shift)) }
VECTORISED(turn_hue, (const Picture *in, int shift, const Picture *out), (in, shift, out))
