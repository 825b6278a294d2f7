/* Decodes, resizes and stores many samples in one call, so that no Python runs between them. */
#include "bindings.h"
#include "jpeg.h"

#include <time.h>

enum { DECODING, RESIZING, STORING, STAGE_COUNT };

typedef struct {
    const uint8_t *file;
    const char *tables;
    Py_ssize_t file_size, tables_size;
    int left, top, shrink; /* the axes start at that corner of the shrunk image */
    Axis x, y;
    int filter, vertical_first, mirror, upside_down;
    Memory out;
    bool done;
} Sample;

static Py_ssize_t item_size_of(const Sample *sample) { return sample->tables ? sample->tables_size / TABLES_SIZE : 1; }

static bool parse_sample(PyObject *object, Sample *s) {
    if (!PyArg_Parse(object, "(y#i(iiO&O&ipp)pz#O&)", &s->file, &s->file_size, &s->shrink, &s->left, &s->top, parse_axis, &s->x,
                     parse_axis, &s->y, &s->filter, &s->vertical_first, &s->mirror, &s->upside_down, &s->tables,
                     &s->tables_size, parse_memory, &s->out))
        return false;
    if (is_shrink(s->shrink) && s->filter >= 0 && s->filter < FILTER_COUNT && is_item_size(item_size_of(s)) && s->out.address &&
        s->left >= 0 && s->left < LONGEST_SIDE && s->top >= 0 && s->top < LONGEST_SIDE &&
        s->out.size == 3 * (size_t)s->x.count * s->y.count * item_size_of(s))
        return true;
    PyErr_SetString(PyExc_ValueError, "not a valid sample");
    return false;
}

/* Returns the seconds since `*mark`, and moves it to now. */
static double lap(double *mark) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    double earlier = *mark;
    *mark = now.tv_sec + now.tv_nsec * 1e-9;
    return *mark - earlier;
}

static bool write_sample(const Sample *s, double seconds[STAGE_COUNT]) {
    int left, right, top, bottom;
    needed_span(&s->x, s->filter, &left, &right), needed_span(&s->y, s->filter, &top, &bottom);
    const Region region = {s->left + left, s->top + top, right - left, bottom - top};
    const Picture resized = allocate_picture(s->x.count, s->y.count, RGBX);
    Picture decoded;
    void *memory = NULL;
    char message[JMSG_LENGTH_MAX];
    double mark = 0;
    lap(&mark);
    bool done = resized.bytes && decode_jpeg(s->file, s->file_size, region, s->shrink, RGBX, &decoded, &memory, message);
    seconds[DECODING] += lap(&mark);
    done = done && resample(&decoded, &s->x, &s->y, s->filter, s->vertical_first, s->mirror, &resized);
    seconds[RESIZING] += lap(&mark);
    if (done) {
        const Picture result = s->upside_down ? upside_down(&resized) : resized;
        store_planes(&result, s->tables, (int)item_size_of(s), s->out.address);
    }
    seconds[STORING] += lap(&mark);
    free(memory), free(resized.bytes);
    return done;
}

/* A tuple, since it has to keep every file alive while the GIL is released. */
static PyObject *core_write_samples(PyObject *module, PyObject *args) {
    PyObject *tuple, *done = NULL;
    PARSE("O!", &PyTuple_Type, &tuple);
    const Py_ssize_t count = PyTuple_Size(tuple);
    Sample *samples = calloc(count + 1, sizeof(Sample));
    if (!samples) return PyErr_NoMemory();
    double seconds[STAGE_COUNT] = {0};
    Py_ssize_t parsed = 0;
    while (parsed < count && parse_sample(PyTuple_GetItem(tuple, parsed), &samples[parsed])) parsed++;
    if (parsed == count && (done = PyList_New(count))) {
        UNLOCKED(for (Py_ssize_t i = 0; i < count; i++) samples[i].done = write_sample(&samples[i], seconds))
        for (Py_ssize_t i = 0; i < count; i++) PyList_SetItem(done, i, PyBool_FromLong(samples[i].done));
    }
    free(samples);
    return done ? Py_BuildValue("N(ddd)", done, seconds[DECODING], seconds[RESIZING], seconds[STORING]) : NULL;
}

PyMethodDef batch_functions[] = {FUNCTION(write_samples), {NULL}};
