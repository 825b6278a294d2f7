/* Checking and decoding JPEG files. */
#include "bindings.h"
#include "jpeg.h"

PyObject *jpeg_error;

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
    int shrink, depth = RGBX;
    PARSE("y#(iiii)i|i", &data, &size, &region.left, &region.top, &region.width, &region.height, &shrink, &depth);
    REQUIRE(is_shrink(shrink) && is_depth(depth));
    Picture picture;
    void *memory = NULL;
    char message[JMSG_LENGTH_MAX];
    bool decoded;
    UNLOCKED(decoded = decode_jpeg(data, size, region, shrink, depth, &picture, &memory, message))
    if (decoded) return wrap(picture, memory, NULL);
    free(memory);
    return PyErr_Format(jpeg_error, "%s", message);
}

PyMethodDef jpeg_functions[] = {FUNCTION(check_jpeg), FUNCTION(check_scan), FUNCTION(decode_into), FUNCTION(decode_jpeg), {NULL}};
