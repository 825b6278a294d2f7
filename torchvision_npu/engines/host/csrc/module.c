/* Gathers the bindings into the module `_core`. */
#include "bindings.h"
#include "jpeg.h"

static PyObject *core_use_vectors(PyObject *module, PyObject *args) {
    int wanted;
    PARSE("p", &wanted);
    return PyUnicode_FromString(use_vectors(wanted));
}

static PyMethodDef functions[] = {FUNCTION(use_vectors), {NULL}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_core", .m_size = -1, .m_methods = functions};

#define TEXT(value) #value
#define VALUE_TEXT(macro) TEXT(macro)

PyMODINIT_FUNC PyInit__core(void) {
    PyObject *module = PyModule_Create(&definition);
    picture_type = (PyTypeObject *)PyType_FromSpec(&picture_spec);
    if (!module || !picture_type || PyObject_SetAttrString(module, "Picture", (PyObject *)picture_type) || add_run(module) ||
        PyModule_AddFunctions(module, picture_functions) || PyModule_AddFunctions(module, weight_functions) ||
        PyModule_AddFunctions(module, file_functions) || PyModule_AddIntConstant(module, "LONGEST_SIDE", LONGEST_SIDE) ||
        PyModule_AddIntConstant(module, "LARGEST_SIGMA", LARGEST_SIGMA) ||
        PyModule_AddStringConstant(module, "VECTORS", use_vectors(true)) ||
        PyModule_AddStringConstant(module, "LIBDEFLATE", libdeflate_version()) ||
        PyModule_AddStringConstant(module, "LIBWEBP", libwebp_version()) ||
        PyModule_AddStringConstant(module, "LIBJPEG_TURBO", VALUE_TEXT(LIBJPEG_TURBO_VERSION))) {
        Py_XDECREF(module);
        return NULL;
    }
    return module;
}
