/* Kernels that go from one tensor's memory to another's. */
#include "bindings.h"

static PyObject *core_look_up(PyObject *module, PyObject *args) {
    Memory in, out;
    const char *tables;
    Py_ssize_t plane, tables_size, channels = 3;
    PARSE("O&ny#O&|n", parse_memory, &in, &plane, &tables, &tables_size, parse_memory, &out, &channels);
    REQUIRE(channels == 1 || channels == 3);
    Py_ssize_t item_size = tables_size / (channels * 256);
    REQUIRE(is_item_size(item_size) && in.address && out.address && plane > 0 && in.size % plane == 0 &&
            out.size == in.size * item_size);
    UNLOCKED(for (size_t i = 0; i < in.size / plane; i++)
                 look_up(in.address + i * plane, plane, tables + i % channels * 256 * item_size, (int)item_size,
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

static PyObject *core_scale_bytes(PyObject *module, PyObject *args) {
    Memory in, out;
    float factor;
    int divides;
    PARSE("O&fpO&", parse_memory, &in, &factor, &divides, parse_memory, &out);
    REQUIRE(in.address && out.address && out.size == in.size * sizeof(float));
    UNLOCKED(scale_bytes(in.address, in.size, factor, divides, (float *)out.address))
    Py_RETURN_NONE;
}

/* (memory, (count, height, width, channels), (spacing, row stride)), with each row's values side by side. */
static int parse_planes(PyObject *object, void *address) {
    Planes *planes = address;
    Picture *first = &planes->first;
    Memory memory;
    if (!PyArg_Parse(object, "(O&(niii)(nn))", parse_memory, &memory, &planes->count, &first->height, &first->width,
                     &first->depth, &planes->spacing, &first->stride))
        return 0;
    first->bytes = memory.address;
    if (is_side(first->width) && is_side(first->height) && (first->depth == 1 || first->depth == 3) && planes->count > 0 &&
        planes->spacing >= 0 && first->stride >= 0 && memory.address &&
        (planes->count - 1.0) * planes->spacing + (first->height - 1.0) * first->stride + row_size(first) <= memory.size)
        return 1;
    PyErr_Format(PyExc_ValueError, "not valid planes: %R", object);
    return 0;
}

static PyObject *core_resize_tensor(PyObject *module, PyObject *args) {
    Planes in, out;
    int filter, single, fused, group, unrounded = false;
    PARSE("O&i(ppi)O&|p", parse_planes, &in, &filter, &single, &fused, &group, parse_planes, &out, &unrounded);
    REQUIRE((filter == NEAREST || filter == BILINEAR || filter == BICUBIC || (filter == LANCZOS && !single)) && group >= 0);
    REQUIRE(in.count == out.count && in.first.depth == out.first.depth && out.first.stride >= row_size(&out.first));
    REQUIRE(!unrounded || (single && filter != NEAREST &&
                           ((uintptr_t)out.first.bytes | out.first.width | out.first.stride | out.spacing) % sizeof(float) == 0));
    bool allocated;
    UNLOCKED(allocated = resize_tensor(&in, filter, (Arithmetic){single, fused, group, unrounded}, &out))
    if (allocated) Py_RETURN_NONE;
    return PyErr_NoMemory();
}

PyMethodDef tensor_functions[] = {FUNCTION(look_up), FUNCTION(normalize), FUNCTION(scale_bytes), FUNCTION(resize_tensor), {NULL}};
