/* A resize's weights, for a device that multiplies by them. */
#include "bindings.h"

#include "resample.h"

typedef struct {
    int32_t output, input, weight;
} Entry;

/* `taps` starts at output `skipped` before the first that is wanted, and at input `offset`. */
static PyObject *list_weights(const Taps *taps, int skipped, int outputs, int offset) {
    Entry *entries = malloc((size_t)outputs * 2 * taps->pairs * sizeof(Entry));
    if (!entries) return PyErr_NoMemory();
    Py_ssize_t count = 0;
    int start = taps->inputs - 1, stop = 0;
    for (int output = 0; output < outputs; output++) {
        const WeightPair *pairs = taps->weights + (size_t)(skipped + output) * taps->pairs;
        for (int tap = 0; tap < 2 * taps->pairs; tap++) {
            const int weight = pairs[tap / 2].high[tap % 2] * 256 + pairs[tap / 2].low[tap % 2];
            const int input = taps->start[skipped + output] + tap;
            if (!weight) continue;
            entries[count++] = (Entry){output, input, weight * (1 << (WIDE_BITS - taps->bits))};
            start = smaller(start, input), stop = larger(stop, input + 1);
        }
    }
    for (Py_ssize_t i = 0; i < count; i++) entries[i].input -= start;
    PyObject *result = Py_BuildValue("y#iii", (const char *)entries, count * (Py_ssize_t)sizeof(Entry), offset + start,
                                     larger(stop - start, 1), 2 * taps->pairs);
    free(entries);
    return result;
}

/* Gives an `Entry` for each weight other than 0, with WIDE_BITS after the point; the first input that is read, from
   which entries count; how many are; and the most that one output reads. */
static PyObject *core_resize_weights(PyObject *module, PyObject *args) {
    Axis axis;
    int filter, is_torchs, fused, start = 0, stop = 0;
    PARSE("(iddiii)ipp", &axis.in_size, &axis.origin, &axis.extent, &axis.out_size, &axis.first, &axis.count, &filter,
          &is_torchs, &fused);
    REQUIRE(is_axis(&axis) && filter >= 0 && filter < FILTER_COUNT);
    REQUIRE(!is_torchs || filter == BILINEAR || filter == BICUBIC || filter == LANCZOS);
    Taps taps = {0};
    if (!is_torchs) needed_span(&axis, filter, &start, &stop);
    const bool allocated =
        is_torchs ? make_tensor_taps(axis.in_size, axis.out_size, filter, fused, &taps) : make_taps(&axis, filter, false, &taps);
    PyObject *result = allocated ? list_weights(&taps, is_torchs ? axis.first : 0, axis.count, start) : PyErr_NoMemory();
    free_taps(&taps);
    return result;
}

PyMethodDef weight_functions[] = {FUNCTION(resize_weights), {NULL}};
