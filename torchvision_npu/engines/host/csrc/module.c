/* The Python face of the kernels: checks arguments, allocates, and releases the GIL around the work.
   Pictures are immutable, so threads and views can share them. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <float.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "jpeg.h"

#define LONGEST_SIDE (1 << 20)
#define TABLES_SIZE (3 * 256)

typedef struct {
    PyObject_HEAD
    Picture picture;
    void *memory;    /* freed with this object, or NULL */
    PyObject *owner; /* keeps borrowed pixels alive, or NULL */
} PictureObject;

static PyTypeObject *picture_type;
static PyObject *jpeg_error;

#define IN (&((PictureObject *)self)->picture)
#define PARSE(...) \
    if (!PyArg_ParseTuple(args, __VA_ARGS__)) return NULL
#define REQUIRE(condition) \
    if (!(condition)) return PyErr_Format(PyExc_ValueError, "%s needs %s", __func__, #condition)
#define UNLOCKED(work) Py_BEGIN_ALLOW_THREADS work; Py_END_ALLOW_THREADS

/* Returns a new picture, after `work` has filled `out`. Work that allocates reports to `allocated`. */
#define RETURN_FILLED(width, height, work)                    \
    PyObject *result = new_picture(width, height);            \
    if (!result) return NULL;                                 \
    const Picture *out = &((PictureObject *)result)->picture; \
    bool allocated = true;                                    \
    UNLOCKED(work)                                            \
    if (allocated) return result;                             \
    Py_DECREF(result);                                        \
    return PyErr_NoMemory()

static bool is_side(long long length) { return length >= 1 && length <= LONGEST_SIDE; }
static bool is_item_size(Py_ssize_t size) { return size == 1 || size == 2 || size == 4 || size == 8; }

static PyObject *wrap(Picture picture, void *memory, PyObject *owner) {
    PictureObject *object = (PictureObject *)PyType_GenericAlloc(picture_type, 0);
    if (!object) {
        free(memory);
        return NULL;
    }
    Py_XINCREF(owner);
    object->picture = picture, object->memory = memory, object->owner = owner;
    return (PyObject *)object;
}

static PyObject *new_picture(long long width, long long height) {
    REQUIRE(is_side(width) && is_side(height));
    Picture picture = allocate_picture((int)width, (int)height, RGBX);
    return picture.bytes ? wrap(picture, picture.bytes, NULL) : PyErr_NoMemory();
}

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
    int width, height;
    PARSE("Sii", &data, &width, &height);
    REQUIRE(is_side(width) && is_side(height) && PyBytes_Size(data) == (Py_ssize_t)width * height * 4);
    return wrap(dense(PyBytes_AsString(data), width, height, RGBX), NULL, data);
}

/* The start of Arrow's C data interface, through which Pillow lends its pixels. */
typedef struct ArrowArray {
    int64_t length, null_count, offset, n_buffers, n_children;
    const void **buffers;
    struct ArrowArray **children;
} ArrowArray;

/* A view that the caller must copy before the image can change. */
static PyObject *core_borrow(PyObject *module, PyObject *args) {
    PyObject *capsule;
    int width, height;
    PARSE("Oii", &capsule, &width, &height);
    const ArrowArray *array = PyCapsule_GetPointer(capsule, "arrow_array");
    if (!array) return NULL;
    REQUIRE(is_side(width) && is_side(height) && array->n_children == 1 && array->offset == 0);
    const ArrowArray *bytes = array->children[0];
    REQUIRE(bytes->length == (int64_t)width * height * 4 && bytes->offset == 0 && bytes->n_buffers == 2);
    return wrap(dense((void *)bytes->buffers[1], width, height, RGBX), NULL, capsule);
}

static PyObject *core_lent_memory(PyObject *module, PyObject *args) {
    PyObject *capsule;
    PARSE("O", &capsule);
    const ArrowArray *array = PyCapsule_GetPointer(capsule, "arrow_array");
    if (!array) return NULL;
    const ArrowArray *bytes = array->n_children == 1 ? array->children[0] : array;
    REQUIRE(array->offset == 0 && bytes->offset == 0 && bytes->n_buffers == 2);
    return Py_BuildValue("KL", (unsigned long long)(uintptr_t)bytes->buffers[1], (long long)bytes->length);
}

static PyObject *picture_size(PyObject *self, void *unused) { return Py_BuildValue("ii", IN->width, IN->height); }

static PyObject *picture_tobytes(PyObject *self, PyObject *unused) {
    size_t size = row_size(IN);
    PyObject *result = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)(size * IN->height));
    for (int y = 0; result && y < IN->height; y++) memcpy(PyBytes_AsString(result) + y * size, bytes_of(IN, y), size);
    return result;
}

static PyObject *picture_rgb_bytes(PyObject *self, PyObject *unused) {
    PyObject *result = PyBytes_FromStringAndSize(NULL, 3 * (Py_ssize_t)IN->width * IN->height);
    uint8_t *out = result ? (uint8_t *)PyBytes_AsString(result) : NULL;
    if (out) UNLOCKED(store_interleaved(IN, out))
    return result;
}

static PyObject *picture_crop(PyObject *self, PyObject *args) {
    int left, top, width, height;
    PARSE("iiii", &left, &top, &width, &height);
    REQUIRE(left >= 0 && top >= 0 && width > 0 && height > 0 && left <= IN->width - width && top <= IN->height - height);
    return view(self, part_of(IN, left, top, width, height));
}

static PyObject *picture_upside_down(PyObject *self, PyObject *unused) {
    return view(self, (Picture){bytes_of(IN, IN->height - 1), IN->width, IN->height, IN->depth, -IN->stride});
}

static PyObject *picture_mirror(PyObject *self, PyObject *unused) {
    RETURN_FILLED(IN->width, IN->height, mirror_rows(IN, out));
}

static PyObject *picture_transpose(PyObject *self, PyObject *unused) {
    RETURN_FILLED(IN->height, IN->width, transpose(IN, out));
}

/* An extent that was rounded to single precision, as Pillow's is, can end just past the image. */
static int parse_axis(PyObject *object, void *address) {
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
    REQUIRE(size == TABLES_SIZE);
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
    PyObject *list = PyList_New(TABLES_SIZE);
    for (int i = 0; list && i < TABLES_SIZE; i++) {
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

static PyObject *picture_saturate(PyObject *self, PyObject *args) {
    float factor;
    PARSE("f", &factor);
    RETURN_FILLED(IN->width, IN->height, saturate(IN, factor, out));
}

static PyObject *picture_turn_hue(PyObject *self, PyObject *args) {
    uint8_t shift;
    PARSE("b", &shift);
    RETURN_FILLED(IN->width, IN->height, turn_hue(IN, shift, out));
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
    RETURN_FILLED(width, height, warp(IN, m, perspective, filter, rgb(r, g, b), out));
}

/* Tensors come as (address, size in bytes), because torch's headers would tie the build to one release. */
typedef struct {
    uint8_t *address;
    size_t size;
} Memory;

static int parse_memory(PyObject *object, void *address) {
    unsigned long long start, size;
    if (!PyArg_Parse(object, "(KK)", &start, &size)) return 0;
    *(Memory *)address = (Memory){(uint8_t *)(uintptr_t)start, (size_t)size};
    return 1;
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
    REQUIRE(out.address && out.size == 3 * (size_t)IN->width * IN->height);
    UNLOCKED(store_interleaved(IN, out.address))
    Py_RETURN_NONE;
}

static PyObject *picture_store_planes(PyObject *self, PyObject *args) {
    Memory out;
    const char *tables;
    Py_ssize_t tables_size;
    PARSE("O&z#", parse_memory, &out, &tables, &tables_size);
    Py_ssize_t item_size = tables ? tables_size / TABLES_SIZE : 1;
    REQUIRE(is_item_size(item_size) && out.address && out.size == 3 * (size_t)IN->width * IN->height * item_size);
    UNLOCKED(store_planes(IN, tables, (int)item_size, out.address))
    Py_RETURN_NONE;
}

static PyObject *core_look_up(PyObject *module, PyObject *args) {
    Memory in, out;
    const char *tables;
    Py_ssize_t plane, tables_size;
    PARSE("O&ny#O&", parse_memory, &in, &plane, &tables, &tables_size, parse_memory, &out);
    Py_ssize_t item_size = tables_size / TABLES_SIZE;
    REQUIRE(is_item_size(item_size) && in.address && out.address && plane > 0 && in.size % plane == 0 &&
            out.size == in.size * item_size);
    UNLOCKED(for (size_t i = 0; i < in.size / plane; i++)
                 look_up(in.address + i * plane, plane, tables + i % 3 * 256 * item_size, (int)item_size,
                         out.address + i * plane * item_size))
    Py_RETURN_NONE;
}

static PyObject *core_normalize(PyObject *module, PyObject *args) {
    Memory in, out;
    const float *pairs; /* each channel's mean and standard deviation */
    Py_ssize_t plane, pairs_size;
    PARSE("O&ny#O&", parse_memory, &in, &plane, &pairs, &pairs_size, parse_memory, &out);
    size_t channels = pairs_size / (2 * sizeof(float)), count = in.size / sizeof(float);
    REQUIRE(channels > 0 && in.address && out.address && plane > 0 && count % plane == 0 && out.size == in.size);
    if (plane == 1 && channels <= MOST_INTERLEAVED) {
        UNLOCKED(normalize_interleaved((float *)in.address, count, pairs, (int)channels, (float *)out.address))
        Py_RETURN_NONE;
    }
    UNLOCKED(for (size_t i = 0; i < count / plane; i++)
                 normalize((float *)in.address + i * plane, plane, pairs[i % channels * 2], pairs[i % channels * 2 + 1],
                           (float *)out.address + i * plane))
    Py_RETURN_NONE;
}

static PyObject *core_check_jpeg(PyObject *module, PyObject *args) {
    const uint8_t *data;
    Py_ssize_t size;
    char message[JMSG_LENGTH_MAX];
    PARSE("y#", &data, &size);
    size_t end;
    if (check_jpeg(data, size, &end, message)) return PyLong_FromSize_t(end);
    return PyErr_Format(jpeg_error, "%s", message);
}

static PyObject *core_check_scan(PyObject *module, PyObject *args) {
    const uint8_t *data;
    Py_ssize_t size;
    char message[JMSG_LENGTH_MAX];
    PARSE("y#", &data, &size);
    bool flawless;
    UNLOCKED(flawless = check_scan(data, size, message))
    if (flawless) Py_RETURN_NONE;
    return PyErr_Format(jpeg_error, "%s", message);
}

static PyObject *core_decode_into(PyObject *module, PyObject *args) {
    const uint8_t *data;
    Py_ssize_t size;
    int pixel_size;
    Memory out;
    char message[JMSG_LENGTH_MAX];
    PARSE("y#iO&", &data, &size, &pixel_size, parse_memory, &out);
    REQUIRE((pixel_size == GRAY || pixel_size == 3 || pixel_size == RGBX) && out.address);
    bool decoded;
    UNLOCKED(decoded = decode_into(data, size, pixel_size, out.address, out.size, message))
    if (decoded) Py_RETURN_NONE;
    return PyErr_Format(jpeg_error, "%s", message);
}

static PyObject *core_decode_jpeg(PyObject *module, PyObject *args) {
    const uint8_t *data;
    Py_ssize_t size;
    Region region;
    int shrink;
    PARSE("y#(iiii)i", &data, &size, &region.left, &region.top, &region.width, &region.height, &shrink);
    REQUIRE(shrink == 1 || shrink == 2 || shrink == 4 || shrink == 8);
    Picture picture;
    void *memory = NULL;
    char message[JMSG_LENGTH_MAX];
    bool decoded;
    UNLOCKED(decoded = decode_jpeg(data, size, region, shrink, &picture, &memory, message))
    if (decoded) return wrap(picture, memory, NULL);
    free(memory);
    return PyErr_Format(jpeg_error, "%s", message);
}

static PyObject *core_use_vectors(PyObject *module, PyObject *args) {
    int wanted;
    PARSE("p", &wanted);
    return PyUnicode_FromString(use_vectors(wanted));
}

#define METHOD(name, flags) {#name, picture_##name, flags, NULL}
static PyMethodDef picture_methods[] = {
    METHOD(rgb_bytes, METH_NOARGS),
    METHOD(tobytes, METH_NOARGS),        METHOD(crop, METH_VARARGS),
    METHOD(upside_down, METH_NOARGS),    METHOD(mirror, METH_NOARGS),
    METHOD(resample, METH_VARARGS),      METHOD(map_values, METH_VARARGS),
    METHOD(stretch_tables, METH_NOARGS), METHOD(equalize_tables, METH_NOARGS),
    METHOD(mean_luma, METH_NOARGS),      METHOD(saturate, METH_VARARGS),
    METHOD(turn_hue, METH_VARARGS),      METHOD(sharpen, METH_VARARGS),
    METHOD(blur, METH_VARARGS),          METHOD(pad, METH_VARARGS),
    METHOD(warp, METH_VARARGS),          METHOD(store_interleaved, METH_VARARGS),
    METHOD(store_planes, METH_VARARGS),  METHOD(store_pixels, METH_VARARGS),
    METHOD(transpose, METH_NOARGS),      METHOD(box_blur, METH_VARARGS),
    METHOD(histogram, METH_NOARGS),      {NULL}};
static PyGetSetDef picture_properties[] = {{"size", picture_size, NULL, NULL, NULL}, {NULL}};
static PyType_Slot picture_slots[] = {{Py_tp_new, picture_new},
                                      {Py_tp_dealloc, picture_dealloc},
                                      {Py_tp_methods, picture_methods},
                                      {Py_tp_getset, picture_properties},
                                      {0, NULL}};
static PyType_Spec picture_spec = {"torchvision_npu.engines.host._core.Picture", sizeof(PictureObject), 0,
                                   Py_TPFLAGS_DEFAULT, picture_slots};

#define FUNCTION(name) {#name, core_##name, METH_VARARGS, NULL}
static PyMethodDef functions[] = {FUNCTION(check_jpeg),   FUNCTION(decode_jpeg), FUNCTION(needed_span),
                                  FUNCTION(blend_tables), FUNCTION(look_up),     FUNCTION(normalize),
                                  FUNCTION(use_vectors),  FUNCTION(borrow),      FUNCTION(lent_memory),
                                  FUNCTION(check_scan),   FUNCTION(decode_into), {NULL}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_core", .m_size = -1, .m_methods = functions};

#define TEXT(value) #value
#define VALUE_TEXT(macro) TEXT(macro)

PyMODINIT_FUNC PyInit__core(void) {
    PyObject *module = PyModule_Create(&definition);
    picture_type = (PyTypeObject *)PyType_FromSpec(&picture_spec);
    jpeg_error = PyErr_NewException("torchvision_npu.engines.host._core.JpegError", NULL, NULL);
    if (!module || !picture_type || !jpeg_error || PyObject_SetAttrString(module, "Picture", (PyObject *)picture_type) ||
        PyObject_SetAttrString(module, "JpegError", jpeg_error) ||
        PyModule_AddIntConstant(module, "LONGEST_SIDE", LONGEST_SIDE) ||
        PyModule_AddIntConstant(module, "LARGEST_SIGMA", LARGEST_SIGMA) ||
        PyModule_AddStringConstant(module, "VECTORS", use_vectors(true)) ||
        PyModule_AddStringConstant(module, "LIBJPEG_TURBO", VALUE_TEXT(LIBJPEG_TURBO_VERSION))) {
        Py_XDECREF(module);
        return NULL;
    }
    return module;
}
