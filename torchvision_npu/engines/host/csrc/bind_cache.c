/* Hashing files, and checking and reading the cache's entries. */
#include "bindings.h"

#include "bands.h"

static int parse_bands(PyObject *object, void *address) {
    Bands *bands = address;
    Py_ssize_t key_size;
    unsigned long long salt;
    if (!PyArg_Parse(object, "(iiiy#K)", &bands->width, &bands->height, &bands->pixel_size, &bands->key, &key_size, &salt))
        return 0;
    bands->salt = salt;
    if (is_side(bands->width) && is_side(bands->height) && (is_depth(bands->pixel_size) || bands->pixel_size == 3) &&
        key_size == HASH_KEY_SIZE)
        return 1;
    PyErr_SetString(PyExc_ValueError, "not an entry's size, pixel size, key and salt");
    return 0;
}

static Py_ssize_t size_of_sums(const Bands *bands) { return rounded_up_quotient(bands->height, BAND_ROWS) * sizeof(uint64_t); }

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

static PyObject *core_sum_bands(PyObject *module, PyObject *args) {
    Bands bands;
    Memory pixels;
    PARSE("O&O&", parse_bands, &bands, parse_memory, &pixels);
    REQUIRE(pixels.address && pixels.size == (size_t)bands.width * bands.height * bands.pixel_size);
    PyObject *sums = PyBytes_FromStringAndSize(NULL, size_of_sums(&bands));
    if (!sums) return NULL;
    uint8_t *out = (uint8_t *)PyBytes_AsString(sums);
    UNLOCKED(sum_bands(&bands, pixels.address, out))
    return sums;
}

static PyObject *core_read_bands(PyObject *module, PyObject *args) {
    Bands bands;
    int file, left, top, width, height;
    long long offset;
    const uint8_t *sums;
    Py_ssize_t sums_size;
    PARSE("O&iLy#(iiii)", parse_bands, &bands, &file, &offset, &sums, &sums_size, &left, &top, &width, &height);
    REQUIRE(offset >= 0 && offset <= INT32_MAX && sums_size == size_of_sums(&bands) && is_side(width) && is_side(height));
    REQUIRE(left >= 0 && top >= 0 && left <= bands.width - width && top <= bands.height - height);
    Picture picture = allocate_picture(width, height, bands.pixel_size == GRAY ? GRAY : RGBX);
    if (!picture.bytes) return PyErr_NoMemory();
    bool is_sound;
    UNLOCKED(is_sound = read_bands(&bands, file, offset, sums, left, top, &picture))
    if (is_sound) return wrap(picture, picture.bytes, NULL);
    free(picture.bytes);
    Py_RETURN_NONE;
}

PyMethodDef cache_functions[] = {FUNCTION(digest_blocks), FUNCTION(sum_bands), FUNCTION(read_bands), {NULL}};
