/* The Picture type. Pictures are immutable, so threads and views can share them. */
#include "bindings.h"

#include <float.h>
#include <math.h>

typedef struct {
    PyObject_HEAD
    Picture picture;
    void *memory;    /* freed with this object, or NULL */
    PyObject *owner; /* keeps borrowed pixels alive, or NULL */
} PictureObject;

PyTypeObject *picture_type;

#define IN (&((PictureObject *)self)->picture)

/* Returns a new picture, after `work` has filled `out`. Work that allocates reports to `allocated`. */
#define RETURN_FILLED(width, height, work) RETURN_FILLED_AT_DEPTH(width, height, IN->depth, work)
#define RETURN_FILLED_AT_DEPTH(width, height, depth, work)    \
    PyObject *result = new_picture(width, height, depth);     \
    if (!result) return NULL;                                 \
    const Picture *out = &((PictureObject *)result)->picture; \
    bool allocated = true;                                    \
    UNLOCKED(work)                                            \
    if (allocated) return result;                             \
    Py_DECREF(result);                                        \
    return PyErr_NoMemory()

PyObject *wrap(Picture picture, void *memory, PyObject *owner) {
    PictureObject *object = (PictureObject *)PyType_GenericAlloc(picture_type, 0);
    if (!object) {
        free(memory);
        return NULL;
    }
    Py_XINCREF(owner);
    object->picture = picture, object->memory = memory, object->owner = owner;
    return (PyObject *)object;
}

static PyObject *new_picture(long long width, long long height, int depth) {
    REQUIRE(is_side(width) && is_side(height));
    Picture picture = allocate_picture((int)width, (int)height, depth);
    return picture.bytes ? wrap(picture, picture.bytes, NULL) : PyErr_NoMemory();
}

static int channels_of(const Picture *picture) { return picture->depth == GRAY ? 1 : 3; }

static PyObject *view(PyObject *self, Picture picture) {
    PyObject *owner = ((PictureObject *)self)->owner;
    return wrap(picture, NULL, owner ? owner : self);
}

static void picture_dealloc(PyObject *self) {
    free(((PictureObject *)self)->memory);
    Py_XDECREF(((PictureObject *)self)->owner);
    PyObject_Free(self);
    Py_DECREF(picture_type);
}

static PyObject *picture_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    PyObject *data;
    int width, height, depth = RGBX;
    PARSE("Sii|i", &data, &width, &height, &depth);
    REQUIRE(is_side(width) && is_side(height) && is_depth(depth) && PyBytes_Size(data) == (Py_ssize_t)width * height * depth);
    return wrap(dense(PyBytes_AsString(data), width, height, depth), NULL, data);
}

/* The start of Arrow's C data interface, through which Pillow lends its pixels. */
typedef struct ArrowArray {
    int64_t length, null_count, offset, n_buffers, n_children;
    const void **buffers;
    struct ArrowArray **children;
} ArrowArray;

static int parse_lent(PyObject *capsule, void *address) {
    const ArrowArray *array = PyCapsule_GetPointer(capsule, "arrow_array");
    if (!array) return 0;
    const ArrowArray *bytes = array->n_children == 1 ? array->children[0] : array;
    if (array->offset == 0 && bytes->offset == 0 && bytes->n_buffers == 2) {
        *(Memory *)address = (Memory){(uint8_t *)bytes->buffers[1], (size_t)bytes->length};
        return 1;
    }
    PyErr_SetString(PyExc_ValueError, "not an array of pixels");
    return 0;
}

/* A view that the caller must copy before the image can change. */
static PyObject *core_borrow(PyObject *module, PyObject *args) {
    Memory lent;
    int width, height, depth = RGBX;
    PARSE("O&ii|i", parse_lent, &lent, &width, &height, &depth);
    REQUIRE(is_side(width) && is_side(height) && is_depth(depth) && lent.size == (size_t)width * height * depth);
    return wrap(dense(lent.address, width, height, depth), NULL, PyTuple_GetItem(args, 0));
}

static PyObject *core_lent_memory(PyObject *module, PyObject *args) {
    Memory lent;
    PARSE("O&", parse_lent, &lent);
    return Py_BuildValue("KK", (unsigned long long)(uintptr_t)lent.address, (unsigned long long)lent.size);
}

/* Strides may be negative, so the memory comes as the address of its first value alone. */
static PyObject *core_load(PyObject *module, PyObject *args) {
    unsigned long long address;
    int height, width, channels;
    Strides strides;
    PARSE("K(iii)(nnn)", &address, &height, &width, &channels, &strides.down, &strides.across, &strides.channel);
    REQUIRE(address && (channels == 1 || channels == 3));
    RETURN_FILLED_AT_DEPTH(width, height, channels == 1 ? GRAY : RGBX, load_pixels((uint8_t *)(uintptr_t)address, strides, out));
}

static PyObject *picture_channels(PyObject *self, void *unused) { return PyLong_FromLong(channels_of(IN)); }
static PyObject *picture_size(PyObject *self, void *unused) { return Py_BuildValue("ii", IN->width, IN->height); }

static PyObject *picture_tobytes(PyObject *self, PyObject *unused) {
    size_t size = row_size(IN);
    PyObject *result = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)(size * IN->height));
    for (int y = 0; result && y < IN->height; y++) memcpy(PyBytes_AsString(result) + y * size, bytes_of(IN, y), size);
    return result;
}

static PyObject *picture_rgb_bytes(PyObject *self, PyObject *unused) {
    PyObject *result = PyBytes_FromStringAndSize(NULL, channels_of(IN) * (Py_ssize_t)IN->width * IN->height);
    uint8_t *out = result ? (uint8_t *)PyBytes_AsString(result) : NULL;
    if (out) { UNLOCKED(store_interleaved(IN, out)) }
    return result;
}

static PyObject *picture_crop(PyObject *self, PyObject *args) {
    int left, top, width, height;
    PARSE("iiii", &left, &top, &width, &height);
    REQUIRE(left >= 0 && top >= 0 && width > 0 && height > 0 && left <= IN->width - width && top <= IN->height - height);
    return view(self, part_of(IN, left, top, width, height));
}

static PyObject *picture_upside_down(PyObject *self, PyObject *unused) { return view(self, upside_down(IN)); }

static PyObject *picture_mirror(PyObject *self, PyObject *unused) {
    RETURN_FILLED(IN->width, IN->height, mirror_rows(IN, out));
}

static PyObject *picture_transpose(PyObject *self, PyObject *unused) {
    RETURN_FILLED(IN->height, IN->width, transpose(IN, out));
}

/* An extent that was rounded to single precision, as Pillow's is, can end just past the image. */
int parse_axis(PyObject *object, void *address) {
    Axis *a = address;
    if (!PyArg_Parse(object, "(iddiii)", &a->in_size, &a->origin, &a->extent, &a->out_size, &a->first, &a->count)) return 0;
    if (is_side(a->in_size) && is_side(a->out_size) && a->origin >= 0 && a->extent > 0 &&
        a->origin + a->extent * (1 - FLT_EPSILON) <= a->in_size &&
        a->first >= 0 && a->count > 0 && a->first <= a->out_size - a->count)
        return 1;
    PyErr_Format(PyExc_ValueError, "not a valid axis: %R", object);
    return 0;
}

static PyObject *core_needed_span(PyObject *module, PyObject *args) {
    Axis axis;
    int filter, start, stop;
    PARSE("O&i", parse_axis, &axis, &filter);
    REQUIRE(filter >= 0 && filter < FILTER_COUNT);
    needed_span(&axis, filter, &start, &stop);
    return Py_BuildValue("ii", start, stop - start);
}

static PyObject *picture_resample(PyObject *self, PyObject *args) {
    Axis x, y;
    int filter, vertical_first, mirror, left, right, top, bottom;
    PARSE("O&O&ipp", parse_axis, &x, parse_axis, &y, &filter, &vertical_first, &mirror);
    REQUIRE(filter >= 0 && filter < FILTER_COUNT);
    needed_span(&x, filter, &left, &right), needed_span(&y, filter, &top, &bottom);
    REQUIRE(IN->width == right - left && IN->height == bottom - top);
    RETURN_FILLED(x.count, y.count, allocated = resample(IN, &x, &y, filter, vertical_first, mirror, out));
}

static PyObject *picture_map_values(PyObject *self, PyObject *args) {
    const uint8_t *tables;
    Py_ssize_t size;
    PARSE("y#", &tables, &size);
    REQUIRE(size == TABLES_SIZE || size == channels_of(IN) * 256);
    RETURN_FILLED(IN->width, IN->height, map_values(IN, tables, out));
}

static PyObject *core_blend_tables(PyObject *module, PyObject *args) {
    uint8_t base, tables[TABLES_SIZE];
    float factor;
    PARSE("bf", &base, &factor);
    blend_tables(base, factor, tables);
    return PyBytes_FromStringAndSize((char *)tables, TABLES_SIZE);
}

static PyObject *tables_from(PyObject *self, void (*compute)(const Picture *, uint8_t *)) {
    uint8_t tables[TABLES_SIZE];
    UNLOCKED(compute(IN, tables))
    return PyBytes_FromStringAndSize((char *)tables, TABLES_SIZE);
}

static PyObject *picture_stretch_tables(PyObject *self, PyObject *unused) { return tables_from(self, stretch_tables); }
static PyObject *picture_equalize_tables(PyObject *self, PyObject *unused) { return tables_from(self, equalize_tables); }

static PyObject *picture_histogram(PyObject *self, PyObject *unused) {
    int64_t counts[3][256];
    UNLOCKED(count_values(IN, counts))
    PyObject *list = PyList_New(channels_of(IN) * 256);
    for (int i = 0; list && i < channels_of(IN) * 256; i++) {
        PyObject *count = PyLong_FromLongLong(counts[i / 256][i % 256]);
        if (!count || PyList_SetItem(list, i, count)) Py_CLEAR(list);
    }
    return list;
}

static PyObject *picture_mean_luma(PyObject *self, PyObject *unused) {
    uint64_t sum;
    UNLOCKED(sum_luma(IN, &sum))
    return PyFloat_FromDouble((double)sum / ((double)IN->width * IN->height));
}

static PyObject *picture_with_channels(PyObject *self, PyObject *args) {
    int channels;
    PARSE("i", &channels);
    REQUIRE(channels == 1 || channels == 3);
    if (channels == channels_of(IN)) return view(self, *IN);
    RETURN_FILLED_AT_DEPTH(IN->width, IN->height, channels == 1 ? GRAY : RGBX, change_depth(IN, out));
}

static PyObject *picture_saturate(PyObject *self, PyObject *args) {
    float factor;
    PARSE("f", &factor);
    if (IN->depth == GRAY) return view(self, *IN);
    RETURN_FILLED(IN->width, IN->height, saturate(IN, factor, out));
}

static PyObject *picture_turn_hue(PyObject *self, PyObject *args) {
    uint8_t shift;
    PARSE("b", &shift);
    if (IN->depth == GRAY) return view(self, *IN);
    RETURN_FILLED(IN->width, IN->height, turn_hue(IN, shift, out));
}

static PyObject *picture_store_grays(PyObject *self, PyObject *args) {
    Memory out;
    int fused;
    PARSE("O&p", parse_memory, &out, &fused);
    REQUIRE(IN->depth == RGBX && out.address && out.size == sizeof(float) * IN->width * IN->height);
    UNLOCKED(list_grays(IN, fused, (float *)out.address))
    Py_RETURN_NONE;
}

static PyObject *picture_mix_with_gray(PyObject *self, PyObject *args) {
    float weight, gray_weight, gray;
    int fused;
    PARSE("fffp", &weight, &gray_weight, &gray, &fused);
    REQUIRE(IN->depth == RGBX);
    RETURN_FILLED(IN->width, IN->height, mix_with_gray(IN, (Mix){weight, gray_weight, gray, fused}, out));
}

static PyObject *picture_shift_hue(PyObject *self, PyObject *args) {
    float shift;
    PARSE("f", &shift);
    REQUIRE(IN->depth == RGBX && fabsf(shift) <= 1);
    RETURN_FILLED(IN->width, IN->height, shift_hue(IN, shift, out));
}

static PyObject *picture_sharpen(PyObject *self, PyObject *args) {
    float factor;
    PARSE("f", &factor);
    RETURN_FILLED(IN->width, IN->height, sharpen(IN, factor, out));
}

static PyObject *picture_blur(PyObject *self, PyObject *args) {
    const float *across, *down;
    Py_ssize_t across_size, down_size;
    PARSE("y#y#", &across, &across_size, &down, &down_size);
    Py_ssize_t x_radius = across_size / 4 - 1, y_radius = down_size / 4 - 1;
    REQUIRE(x_radius >= 0 && x_radius < IN->width && y_radius >= 0 && y_radius < IN->height);
    RETURN_FILLED(IN->width, IN->height, allocated = blur(IN, across, (int)x_radius, down, (int)y_radius, out));
}

static PyObject *picture_box_blur(PyObject *self, PyObject *args) {
    float x_sigma, y_sigma;
    PARSE("ff", &x_sigma, &y_sigma);
    REQUIRE(fabsf(x_sigma) <= LARGEST_SIGMA && fabsf(y_sigma) <= LARGEST_SIGMA);
    RETURN_FILLED(IN->width, IN->height, allocated = box_blur(IN, x_sigma, y_sigma, out));
}

static PyObject *picture_pad(PyObject *self, PyObject *args) {
    int left, top, right, bottom, mode;
    uint8_t r, g, b;
    PARSE("(iiii)i(bbb)", &left, &top, &right, &bottom, &mode, &r, &g, &b);
    REQUIRE(left >= 0 && top >= 0 && right >= 0 && bottom >= 0 && mode >= 0 && mode < PAD_MODE_COUNT);
    RETURN_FILLED((long long)IN->width + left + right, (long long)IN->height + top + bottom,
                  pad(IN, left, top, mode, rgb(r, g, b), out));
}

static PyObject *picture_warp(PyObject *self, PyObject *args) {
    int width, height, perspective, filter;
    double m[8];
    uint8_t r, g, b;
    PARSE("ii(dddddddd)pi(bbb)", &width, &height, m, m + 1, m + 2, m + 3, m + 4, m + 5, m + 6, m + 7, &perspective,
          &filter, &r, &g, &b);
    REQUIRE(filter == NEAREST || filter == BILINEAR || filter == BICUBIC);
    RETURN_FILLED(width, height, allocated = warp(IN, m, perspective, filter, rgb(r, g, b), out));
}

static PyObject *picture_store_pixels(PyObject *self, PyObject *args) {
    Memory out;
    PARSE("O&", parse_memory, &out);
    REQUIRE(out.address && out.size == (size_t)row_size(IN) * IN->height);
    UNLOCKED(store_pixels(IN, out.address))
    Py_RETURN_NONE;
}

static PyObject *picture_store_interleaved(PyObject *self, PyObject *args) {
    Memory out;
    PARSE("O&", parse_memory, &out);
    REQUIRE(out.address && out.size == channels_of(IN) * (size_t)IN->width * IN->height);
    UNLOCKED(store_interleaved(IN, out.address))
    Py_RETURN_NONE;
}

static PyObject *picture_store_planes(PyObject *self, PyObject *args) {
    Memory out;
    const char *tables;
    Py_ssize_t tables_size;
    PARSE("O&z#", parse_memory, &out, &tables, &tables_size);
    Py_ssize_t item_size = tables ? tables_size / (channels_of(IN) * 256) : 1;
    REQUIRE(is_item_size(item_size) && out.address && out.size == channels_of(IN) * (size_t)IN->width * IN->height * item_size);
    UNLOCKED(store_planes(IN, tables, (int)item_size, out.address))
    Py_RETURN_NONE;
}

#define METHOD(name, flags) {#name, picture_##name, flags, NULL}
static PyMethodDef picture_methods[] = {
    METHOD(tobytes, METH_NOARGS),            METHOD(crop, METH_VARARGS),
    METHOD(upside_down, METH_NOARGS),        METHOD(mirror, METH_NOARGS),
    METHOD(transpose, METH_NOARGS),          METHOD(resample, METH_VARARGS),
    METHOD(map_values, METH_VARARGS),        METHOD(histogram, METH_NOARGS),
    METHOD(stretch_tables, METH_NOARGS),     METHOD(equalize_tables, METH_NOARGS),
    METHOD(mean_luma, METH_NOARGS),          METHOD(with_channels, METH_VARARGS),
    METHOD(saturate, METH_VARARGS),          METHOD(turn_hue, METH_VARARGS),
    METHOD(sharpen, METH_VARARGS),           METHOD(blur, METH_VARARGS),
    METHOD(box_blur, METH_VARARGS),          METHOD(pad, METH_VARARGS),
    METHOD(warp, METH_VARARGS),              METHOD(store_pixels, METH_VARARGS),
    METHOD(store_interleaved, METH_VARARGS), METHOD(store_planes, METH_VARARGS),
    METHOD(rgb_bytes, METH_NOARGS),          METHOD(store_grays, METH_VARARGS),
    METHOD(mix_with_gray, METH_VARARGS),     METHOD(shift_hue, METH_VARARGS),
    {NULL}};
static PyGetSetDef picture_properties[] = {
    {"size", picture_size, NULL, NULL, NULL}, {"channels", picture_channels, NULL, NULL, NULL}, {NULL}};
static PyType_Slot picture_slots[] = {{Py_tp_new, picture_new},
                                      {Py_tp_dealloc, picture_dealloc},
                                      {Py_tp_methods, picture_methods},
                                      {Py_tp_getset, picture_properties},
                                      {0, NULL}};
PyType_Spec picture_spec = {"torchvision_npu.engines.host._core.Picture", sizeof(PictureObject), 0, Py_TPFLAGS_DEFAULT, picture_slots};

PyMethodDef picture_functions[] = {FUNCTION(load),        FUNCTION(borrow),       FUNCTION(lent_memory),
                                   FUNCTION(needed_span), FUNCTION(blend_tables), {NULL}};
