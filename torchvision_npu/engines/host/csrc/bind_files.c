/* Checking and hashing files. */
#include "bindings.h"

#include "bands.h"
#include "jpeg.h"

/* The offset just past the picture, or None. */
static PyObject *core_check_jpeg(PyObject *module, PyObject *args) {
    const uint8_t *data;
    Py_ssize_t size;
    char message[JMSG_LENGTH_MAX];
    PARSE("y#", &data, &size);
    size_t end;
    if (check_jpeg(data, size, &end, message)) return PyLong_FromSize_t(end);
    Py_RETURN_NONE;
}

static PyObject *core_check_scan(PyObject *module, PyObject *args) {
    const uint8_t *data;
    Py_ssize_t size;
    char message[JMSG_LENGTH_MAX];
    PARSE("y#", &data, &size);
    bool flawless;
    UNLOCKED(flawless = check_scan(data, size, message))
    return PyBool_FromLong(flawless);
}

static PyObject *core_digest_blocks(PyObject *module, PyObject *args) {
    const uint8_t *data, *key;
    Py_ssize_t size, key_size;
    PARSE("y#y#", &data, &size, &key, &key_size);
    REQUIRE(key_size == HASH_KEY_SIZE);
    PyObject *digest = PyBytes_FromStringAndSize(NULL, rounded_up_quotient(size, BLOCK_SIZE) * DIGEST_PASSES * sizeof(uint64_t));
    if (!digest) return NULL;
    uint8_t *out = (uint8_t *)PyBytes_AsString(digest);
    UNLOCKED(digest_blocks(data, size, key, out))
    return digest;
}

PyMethodDef file_functions[] = {FUNCTION(check_jpeg), FUNCTION(check_scan), FUNCTION(digest_blocks), {NULL}};
