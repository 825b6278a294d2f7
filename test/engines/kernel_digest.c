/* Runs every pixel kernel on seeded random input, and prints a digest for each.
   Builds that differ only in their vector instructions must print the same. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "bands.h"
#include "formats.h"
#include "progressive.h"

static uint64_t state = 88172645463325252u, digest;

static int below(int limit) {
    state ^= state << 13, state ^= state >> 7, state ^= state << 17;
    return (int)((state >> 20) % limit);
}

static int depth;

static Picture random_picture(int width, int height) {
    Picture picture = allocate_picture(width, height, depth);
    for (int i = 0; i < width * height * depth; i++) picture.bytes[i] = (uint8_t)below(256);
    return picture;
}

static void add_bytes(const void *bytes, size_t count) {
    for (size_t i = 0; i < count; i++) digest = (digest ^ ((const uint8_t *)bytes)[i]) * 1099511628211u;
}

static void add_picture(const Picture *picture) {
    for (int i = 0; i < picture->width * picture->height; i++) add_bytes(picture->bytes + depth * i, smaller(depth, 3));
}

static void tensor_resize_case(void) {
    depth = below(2) ? 1 : 3;
    Planes planes[2];
    for (int i = 0; i < 2; i++) {
        const int width = 1 + below(90), height = 1 + below(50);
        planes[i] = (Planes){random_picture(width, 2 * height), 2, width * height * depth};
        planes[i].first.height = height;
    }
    const int forms = below(8), filter = (int[]){NEAREST, BILINEAR, BICUBIC}[below(3)];
    resize_tensor(&planes[0], filter, (Arithmetic){forms & 1, forms & 2, forms & 4}, &planes[1]);
    add_bytes(planes[1].first.bytes, 2 * planes[1].spacing);
    free(planes[0].first.bytes), free(planes[1].first.bytes);
}

static void resize_case(void) {
    int filter = below(FILTER_COUNT), start, stop, spans[2];
    Axis axes[2];
    for (int i = 0; i < 2; i++) {
        int in = 1 + below(120), out = 1 + below(70), first = below(out);
        axes[i] = (Axis){in, 0, in, out, first, 1 + below(out - first)};
        needed_span(&axes[i], filter, &start, &stop);
        spans[i] = stop - start;
    }
    Picture in = random_picture(spans[0], spans[1]), out = random_picture(axes[0].count, axes[1].count);
    int vertical_first = below(2), mirror = below(2);
    resample(&in, &axes[0], &axes[1], filter, vertical_first, mirror, depth == RGBX && filter != NEAREST && below(2), &out);
    add_bytes(out.bytes, row_size(&out) * out.height);
    free(in.bytes), free(out.bytes);
}

static void hash_case(const Picture *in) {
    static uint8_t key[HASH_KEY_SIZE], out[1 << 12];
    for (int i = 0; i < HASH_KEY_SIZE; i++) key[i] = (uint8_t)below(256);
    digest_blocks(in->bytes, row_size(in) * in->height, key, out), add_bytes(out, sizeof out);
    const uint64_t sum = sum_band(&(Entry){.key = key, .salt = 1}, 3, in->bytes, row_size(in) * in->height);
    add_bytes((const uint8_t *)&sum, sizeof sum);
}

static void unfilter_case(void) {
    const int channels = 1 + below(4), width = 1 + below(70), height = 1 + below(30), stride = 1 + width * channels;
    const int values = below(2) ? 256 : 4; /* few make ties */
    uint8_t *in = calloc(1, stride * height + UNFILTER_SLACK);
    for (int i = 0; i < stride * height; i++) in[i] = (uint8_t)below(i % stride ? values : 5);
    const Picture out = allocate_picture(width, height, channels == 1 ? GRAY : RGBX);
    if (!unfilter(in, stride, channels, &out)) abort();
    add_bytes(out.bytes, row_size(&out) * height);
    free(in), free(out.bytes);
}

/* Every string of bits is valid under this table, but for runs that leave the block. */
static void progressive_case(void) {
    static const uint8_t counts[16] = {0, 4}, symbols[] = {0x01, 0x01, 0x11, 0x00};
    static uint8_t file[2000], segment[sizeof file + SCAN_SLACK];
    static Lookup lookup;
    int16_t values[8][64] = {0}, out[8][64] = {0};
    uint64_t nonzero[8] = {0};
    Blocks blocks = {1, 1, 8, 1, 8, values, nonzero};
    for (int shift = 5; shift >= 0; shift--) {
        for (size_t i = 0; i < sizeof file; i++) file[i] = i == sizeof file - 2 ? 0xFF : (uint8_t)(1 + below(200));
        Scan scan = {1, {&blocks}, {{counts, symbols}}, 1, 63, shift, shift < 5, 0, file, file + sizeof file, segment, .lookups = &lookup};
        const bool is_flawless = start_scan(&scan) && read_scan_row(&scan, 0, 0, 7);
        add_bytes(&is_flawless, sizeof is_flawless);
    }
    for (int i = 0; i < 8; i++) take_block(&blocks, i, out[i]);
    add_bytes(out, sizeof out);
}

static const struct {
    const char *name;
    void (*run)(void);
} DECODERS[] = {{"unfilter", unfilter_case}, {"progressive", progressive_case}};

static const char *const NAMES[] = {"resample", "saturate", "hue", "sharpen", "blur", "mirror", "warp",
                                    "transpose", "box_blur", "store", "load", "resize_tensor", "tensor_color",
                                    "alpha", "reduce"};

static void same_size_case(int kind) {
    int width = 3 + below(70), height = 3 + below(40);
    if (kind < 3 || kind == 12 || kind == 13) depth = RGBX;
    Picture in = random_picture(width, height), out = random_picture(width, height);
    float factor = below(300) / 100.0f, pairs[] = {1, 3, 2, 5, 3, 7};
    double matrix[] = {factor, 0.2, -1.5, -0.3, 0.9, 2.25, 0.001, 0.002};
    size_t count = (size_t)smaller(depth, 3) * width * height;
    uint8_t *bytes = malloc(count);
    float *floats = malloc(count * sizeof(float));
    uint64_t sum;
    switch (kind) {
    case 1: saturate(&in, factor, &out), sum_luma(&in, &sum), add_bytes(&sum, sizeof sum); break;
    case 2: turn_hue(&in, below(256), &out); break;
    case 3: sharpen(&in, factor, &out); break;
    case 4: {
        /* The further a kernel is from separable, the more values are summed in torch's order. */
        const float shift = width & 1 ? 0 : factor / 100;
        const float weights[] = {0.05f + shift, 0.15f, 0.05f, 0.1f, 0.3f - shift, 0.1f, 0.05f, 0.15f, 0.05f};
        blur(&in, &(BlurKernel){weights, 3, 3}, &out);
        break;
    }
    case 5: mirror_rows(&in, &out); break;
    case 6: warp(&in, matrix, width & 1, (int[]){NEAREST, BILINEAR, BICUBIC}[below(3)], 0, &out); break;
    case 7: out = dense(out.bytes, height, width, in.depth), transpose(&in, &out); break;
    case 8: box_blur(&in, factor, width & 1 ? factor * 100 : 1.5f, &out); break;
    case 10:
        store_interleaved(&in, bytes);
        load_pixels(bytes, height & 1 || depth == GRAY ? (Strides){count / height, smaller(depth, 3), 1} : (Strides){width, 1, width * height}, &out);
        Picture other = allocate_picture(width, height, GRAY + RGBX - depth);
        add_picture(&out), change_depth(&out, &other), change_depth(&other, &out), free(other.bytes);
        break;
    case 12:
        list_grays(&in, width & 1, floats), add_bytes(floats, count / 3 * sizeof(float));
        mix_with_gray(&in, (Mix){factor, 1 - factor, height & 1 ? -1 : 99.3f, width & 1}, &out), add_picture(&out);
        shift_hue(&in, factor / 3 - 0.5f, &out);
        break;
    case 13: {
        const Picture band = dense(bytes, width, height, GRAY);
        for (int conversion = 0; conversion < CONVERSION_COUNT; conversion++)
            convert_alpha(&in, conversion, &out), add_bytes(out.bytes, row_size(&out) * height);
        composite_on(&in, in.bytes[0] * 0x01030507u | (width & 1 ? rgb(0, 0, 0) : 0), &out), add_bytes(out.bytes, row_size(&out) * height);
        take_band(&in, below(4), &band), add_bytes(bytes, count / 3);
        break;
    }
    case 14: {
        const int across = 1 + below(6), down = 1 + below(6);
        out = dense(out.bytes, (width - 1) / across + 1, (height - 1) / down + 1, depth);
        reduce(&in, across, down, depth == RGBX && width & 1, &out), add_bytes(out.bytes, row_size(&out) * out.height);
        break;
    }
    default:
        store_pixels(&in, width & 1 ? KEEP_SPARE : 77, out.bytes);
        hash_case(&in);
        store_interleaved(&in, bytes), add_bytes(bytes, count);
        const int channels = smaller(depth, 3), area = width * height;
        const Array pixels = {in.bytes, 1, depth, height, width, 1, in.stride, depth};
#define PLANAR(memory, size) (Array){(uint8_t *)(memory), size, channels, height, width, area * (size), width * (size), size}
        store_values(&pixels, NULL, &PLANAR(bytes, 1)), add_bytes(bytes, count);
        float tables[3 * 256];
        for (int i = 0; i < 3 * 256; i++) tables[i] = (float)below(1000);
        for (int size = 1; size <= 4; size *= 2)
            store_values(&pixels, (uint8_t *)tables, &PLANAR(floats, size)), add_bytes(floats, count * size);
        const PieceAxis turned[] = {{width, height * channels, channels, 0}, {height, channels, width * channels, 0}, {channels, 1, 1, 1}};
        scatter(bytes, tables, 4, floats, turned, 3), add_bytes(floats, count * sizeof(float));
        bool are_whole;
        for (int i = 0; i < count; i++) floats[i] = bytes[i] + (i == width * 3 && height & 1) / 2.0f;
        to_levels(floats, count, bytes, &are_whole), add_bytes(&are_whole, 1), add_bytes(bytes, count);
        const Array interleaved = {(uint8_t *)floats, 4, channels, height, width, 4, width * channels * 4, channels * 4};
        scale_bytes(&PLANAR(bytes, 1), 0.7f + factor, width & 1, &PLANAR(floats, 4));
        normalize(&PLANAR(floats, 4), pairs, &PLANAR(floats, 4)), normalize(&interleaved, pairs, &interleaved);
        add_bytes(floats, count * sizeof(float));
    }
    add_picture(&out);
    free(in.bytes), free(out.bytes), free(bytes), free(floats);
}

int main(int count, char **arguments) {
    puts(use_vectors(count > 1 && !strcmp(arguments[1], "vectors")));
    for (int kind = 0; kind < (int)(sizeof NAMES / sizeof *NAMES); kind++) {
        digest = 0;
        for (int round = 0; round < (kind ? 100 : 1000); round++) {
            depth = below(2) ? GRAY : RGBX;
            kind == 11 ? tensor_resize_case() : kind ? same_size_case(kind) : resize_case();
        }
        printf("%s %016llx\n", NAMES[kind], (unsigned long long)digest);
    }
    for (size_t i = 0; i < sizeof DECODERS / sizeof *DECODERS; i++) {
        digest = 0;
        for (int round = 0; round < 500; round++) DECODERS[i].run();
        printf("%s %016llx\n", DECODERS[i].name, (unsigned long long)digest);
    }
    return 0;
}
