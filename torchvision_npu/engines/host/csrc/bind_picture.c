/* The Picture type. Pictures are immutable, so threads and programs can share them. */
#include "bindings.h"

typedef struct {
    PyObject_HEAD
    Picture picture;
    void *memory;    /* freed with this object, or NULL */
    PyObject *owner; /* keeps borrowed pixels alive, or NULL */
} PictureObject;

PyTypeObject *picture_type;

#define IN (&((PictureObject *)self)->picture)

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

const Picture *picture_of(PyObject *self) {
    if (Py_TYPE(self) == picture_type) return IN;
    PyErr_SetString(PyExc_TypeError, "not a picture");
    return NULL;
}

static int channels_of(const Picture *picture) { return picture->depth == GRAY ? 1 : 3; }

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

#define METHOD(name) {#name, picture_##name, METH_NOARGS, NULL}
static PyMethodDef methods[] = {METHOD(tobytes), METHOD(rgb_bytes), METHOD(histogram), {NULL}};
static PyGetSetDef attributes[] = {{"size", picture_size}, {"channels", picture_channels}, {NULL}};
static PyType_Slot slots[] = {
    {Py_tp_new, picture_new}, {Py_tp_dealloc, picture_dealloc}, {Py_tp_methods, methods}, {Py_tp_getset, attributes}, {0},
};
PyType_Spec picture_spec = {"torchvision_npu._core.Picture", sizeof(PictureObject), 0, Py_TPFLAGS_DEFAULT, slots};
PyMethodDef picture_functions[] = {FUNCTION(borrow), FUNCTION(lent_memory), {NULL}};
