/* The Python face of the kernels: checks arguments, allocates, and releases the GIL around the work. */
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "picture.h"

#define LONGEST_SIDE (1 << 20)
#define TABLES_SIZE (3 * 256)

#define PARSE(...) \
    if (!PyArg_ParseTuple(args, __VA_ARGS__)) return NULL
#define REQUIRE(condition) \
    if (!(condition)) return PyErr_Format(PyExc_ValueError, "%s needs %s", __func__, #condition)
#define UNLOCKED(work) Py_BEGIN_ALLOW_THREADS work; Py_END_ALLOW_THREADS
#define FUNCTION(name) {#name, core_##name, METH_VARARGS, NULL}

INLINE bool is_side(long long length) { return length >= 1 && length <= LONGEST_SIDE; }
INLINE bool is_item_size(Py_ssize_t size) { return size == 1 || size == 2 || size == 4 || size == 8; }
INLINE bool is_shrink(int shrink) { return shrink == 1 || shrink == 2 || shrink == 4 || shrink == 8; }
INLINE bool is_depth(int depth) { return depth == GRAY || depth == RGBX; }

/* Tensors come as (address, size in bytes), because torch's headers would tie the build to one release. */
typedef struct {
    uint8_t *address;
    size_t size;
} Memory;

static inline int parse_memory(PyObject *object, void *address) {
    unsigned long long start, size;
    if (!PyArg_Parse(object, "(KK)", &start, &size)) return 0;
    *(Memory *)address = (Memory){(uint8_t *)(uintptr_t)start, (size_t)size};
    return 1;
}

extern PyType_Spec picture_spec;
extern PyTypeObject *picture_type;
extern PyObject *jpeg_error;
extern PyMethodDef picture_functions[], tensor_functions[], jpeg_functions[], cache_functions[], batch_functions[];

int parse_axis(PyObject *object, void *address);

/* A Picture object, which frees `memory` and keeps `owner` alive. Either may be NULL. */
PyObject *wrap(Picture picture, void *memory, PyObject *owner);
