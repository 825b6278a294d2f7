/* run(programs, threads): the one entry through which pixels are read, changed and stored. */
#include "bindings.h"

#define LARGEST_WHOLE (1 << 28)

static bool parse_argument(PyObject *object, char kind, Argument *argument) {
    switch (kind) {
    case 'f': argument->f = PyFloat_AsDouble(object); return argument->f != -1 || !PyErr_Occurred();
    case 'p': return (argument->p = picture_of(object));
    case 'b':
        if (object == Py_None) return argument->bytes = NULL, argument->size = 0, true;
        argument->size = PyBytes_Size(object);
        return (argument->bytes = (const uint8_t *)PyBytes_AsString(object));
    }
    const long long whole = PyLong_AsLongLong(object);
    if (kind == 'l') argument->l = whole;
    else argument->i = (int)(whole < -LARGEST_WHOLE ? -LARGEST_WHOLE : whole > LARGEST_WHOLE ? LARGEST_WHOLE : whole);
    return whole != -1 || !PyErr_Occurred();
}

static PyObject *numbers; /* of the operations, by name */

/* The arguments go to `*next`, which moves past them. */
static bool parse_instruction(PyObject *tuple, Instruction *instruction, Argument **next) {
    PyObject *name = PyTuple_GetItem(tuple, 0), *number = name ? PyDict_GetItem(numbers, name) : NULL;
    const char *signature = number ? OPERATIONS[instruction->operation = (int)PyLong_AsLong(number)].signature : NULL;
    if (!signature || (Py_ssize_t)strlen(signature) != PyTuple_Size(tuple) - 1)
        return PyErr_Format(PyExc_ValueError, "not an instruction: %R", name ? name : tuple);
    instruction->arguments = *next;
    for (int i = 0; signature[i]; i++)
        if (!parse_argument(PyTuple_GetItem(tuple, i + 1), signature[i], (*next)++)) return false;
    return true;
}

/* Counts the instructions and their arguments. All are in tuples, which keep them alive without the GIL. */
static bool measure(PyObject *programs, size_t *instructions, size_t *arguments) {
    for (Py_ssize_t i = 0; i < PyTuple_Size(programs); i++) {
        PyObject *program = PyTuple_GetItem(programs, i);
        for (Py_ssize_t k = 0, length = PyTuple_Size(program); k < length; k++, ++*instructions)
            *arguments += PyTuple_Size(PyTuple_GetItem(program, k));
    }
    return !PyErr_Occurred();
}

/* A program's pictures, or the status of its failed read or write. */
static PyObject *outcome_of(Program *program) {
    if (program->status == NO_MEMORY) return PyErr_NoMemory();
    if (program->status == INVALID) return PyErr_Format(PyExc_ValueError, "an instruction does not fit its picture");
    if (program->status) return PyLong_FromLong(program->status);
    PyObject *pictures = PyList_New(0);
    for (Instruction *each = program->first; pictures && each < program->end; each++) {
        if (!each->memory) continue;
        PyObject *picture = wrap(each->result, each->memory, NULL);
        each->memory = NULL;
        if (!picture || PyList_Append(pictures, picture)) Py_CLEAR(pictures);
        Py_XDECREF(picture);
    }
    return pictures;
}

static PyObject *seconds_of(const Instruction *instructions, size_t count) {
    double totals[64] = {0};
    for (size_t i = 0; i < count; i++) totals[instructions[i].operation] += instructions[i].seconds;
    PyObject *seconds = PyDict_New();
    for (int i = 0; seconds && OPERATIONS[i].name; i++) {
        if (!totals[i]) continue;
        PyObject *total = PyFloat_FromDouble(totals[i]);
        if (!total || PyDict_SetItemString(seconds, OPERATIONS[i].name, total)) Py_CLEAR(seconds);
        Py_XDECREF(total);
    }
    return seconds;
}

static PyObject *core_run(PyObject *module, PyObject *args) {
    PyObject *given, *outcomes = NULL, *result = NULL;
    int threads = 1;
    size_t instruction_count = 0, argument_count = 0;
    PARSE("O!|i", &PyTuple_Type, &given, &threads);
    if (!measure(given, &instruction_count, &argument_count)) return NULL;
    const Py_ssize_t count = PyTuple_Size(given);
    Program *programs = calloc(count + 1, sizeof *programs);
    Instruction *instructions = calloc(instruction_count + 1, sizeof *instructions), *next = instructions;
    Argument *arguments = malloc((argument_count + 1) * sizeof *arguments), *next_argument = arguments;
    bool is_parsed = (programs && instructions && arguments) || PyErr_NoMemory();
    for (Py_ssize_t i = 0; is_parsed && i < count; i++) {
        PyObject *program = PyTuple_GetItem(given, i);
        programs[i] = (Program){next, next + PyTuple_Size(program), DONE};
        for (Py_ssize_t k = 0; is_parsed && next < programs[i].end; k++)
            is_parsed = parse_instruction(PyTuple_GetItem(program, k), next++, &next_argument);
    }
    if (is_parsed) {
        UNLOCKED(run_programs(programs, count, threads))
        outcomes = PyList_New(count);
    }
    for (Py_ssize_t i = 0; outcomes && i < count; i++) {
        PyObject *outcome = outcome_of(&programs[i]);
        if (!outcome || PyList_SetItem(outcomes, i, outcome)) Py_CLEAR(outcomes);
    }
    if (outcomes) result = Py_BuildValue("NN", outcomes, seconds_of(instructions, instruction_count));
    for (Instruction *each = instructions; each < next; each++) free(each->memory);
    free(programs), free(instructions), free(arguments);
    return result;
}

static PyMethodDef functions[] = {FUNCTION(run), {NULL}};

int add_run(PyObject *module) {
    numbers = PyDict_New();
    for (int i = 0; numbers && OPERATIONS[i].name; i++)
        if (PyDict_SetItemString(numbers, OPERATIONS[i].name, PyLong_FromLong(i))) return -1;
    return numbers ? PyModule_AddFunctions(module, functions) : -1;
}
