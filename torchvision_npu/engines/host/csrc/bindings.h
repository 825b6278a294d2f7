/* The Python face of the kernels: checks arguments, allocates, and releases the GIL around the work. */
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "program.h"

#define PARSE(...) \
    if (!PyArg_ParseTuple(args, __VA_ARGS__)) return NULL
#define REQUIRE(condition) \
    if (!(condition)) return PyErr_Format(PyExc_ValueError, "%s needs %s", __func__, #condition)
#define UNLOCKED(work) Py_BEGIN_ALLOW_THREADS work; Py_END_ALLOW_THREADS
#define FUNCTION(name) {#name, core_##name, METH_VARARGS, NULL}

/* From Python, (address, size in bytes). */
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
extern PyMethodDef picture_functions[], file_functions[], weight_functions[];

int add_run(PyObject *module);
const Picture *picture_of(PyObject *object); /* or NULL, with an error */
/* A Picture object, which frees `memory` and keeps `owner` alive. Either may be NULL. */
PyObject *wrap(Picture picture, void *memory, PyObject *owner);
