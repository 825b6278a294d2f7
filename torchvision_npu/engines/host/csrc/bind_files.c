/* Checking and hashing files. A PNG or WebP file is checked by decoding it. */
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

static PyObject *core_find_png_stream(PyObject *module, PyObject *args) {
    const uint8_t *data;
    Py_ssize_t size;
    PARSE("y#", &data, &size);
    size_t start = 0, end = 0;
    find_png_stream(data, size, &start, &end);
    return Py_BuildValue("nn", (Py_ssize_t)start, (Py_ssize_t)end);
}

static PyObject *core_png_room(PyObject *module, PyObject *args) {
    const uint8_t *head;
    Py_ssize_t head_size, size;
    PARSE("y#n", &head, &head_size, &size);
    REQUIRE(head_size >= PNG_HEAD && size >= 0);
    return PyLong_FromSize_t(png_room(head, size));
}

static PyObject *picture_or_none(bool is_decoded, Picture picture, void *memory) {
    if (is_decoded) return wrap(picture, memory, NULL);
    free(memory);
    Py_RETURN_NONE;
}

static PyObject *core_decode_png(PyObject *module, PyObject *args) {
    const uint8_t *data;
    Py_ssize_t size;
    PARSE("y#", &data, &size);
    const size_t room_size = png_room(data, size);
    uint8_t *room = room_size ? malloc(room_size) : NULL;
    Picture picture = {0};
    bool is_decoded;
    UNLOCKED(is_decoded = room && decode_whole_png(data, size, room, room_size, &picture))
    /* A large block that has shrunk is too small for the next file, which then pays for fresh pages. */
    const size_t used = picture.stride * picture.height;
    uint8_t *shrunk = is_decoded && room_size - used > used / 12 ? realloc(room, used) : NULL;
    if (shrunk) picture.bytes = room = shrunk;
    return picture_or_none(is_decoded, picture, room);
}

static PyObject *core_decode_png_in_place(PyObject *module, PyObject *args) {
    Memory room;
    Py_ssize_t size;
    PARSE("O&n", parse_memory, &room, &size);
    REQUIRE(room.address && size >= 0 && (size_t)size <= room.size);
    Picture picture;
    bool is_decoded;
    UNLOCKED(is_decoded = decode_whole_png(room.address + room.size - size, size, room.address, room.size, &picture))
    return PyBool_FromLong(is_decoded);
}

static PyObject *core_decode_webp(PyObject *module, PyObject *args) {
    const uint8_t *data;
    Py_ssize_t size;
    int width, height;
    PARSE("y#ii", &data, &size, &width, &height);
    REQUIRE(is_side(width) && is_side(height));
    const Picture picture = allocate_picture(width, height, RGBX);
    bool is_decoded;
    UNLOCKED(is_decoded = picture.bytes && decode_whole_webp(data, size, &picture))
    return picture_or_none(is_decoded, picture, picture.bytes);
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

PyMethodDef file_functions[] = {
    FUNCTION(check_jpeg), FUNCTION(check_scan), FUNCTION(find_png_stream), FUNCTION(png_room), FUNCTION(decode_png),
    FUNCTION(decode_png_in_place), FUNCTION(decode_webp), FUNCTION(digest_blocks), {NULL},
};
