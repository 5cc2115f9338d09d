// The Python binding. It sees tensors only as buffers, so it does not depend on torch's ABI.
#include <Python.h>
#include <stdlib.h>
#include <string.h>

#include "call.h"

static const char CAPSULE[] = "gemma3n.kernels.call";

typedef struct {
    Call call;
    const Kernel *kernel;
    Py_buffer buffers[MAX_ARGUMENTS];  // held until the prepared call is dropped
} Prepared;

static PyObject *instruction_sets(PyObject *module, PyObject *unused) {
    PyObject *names = PyList_New(0);
    for (size_t i = 0; names && i < sizeof INSTRUCTION_SETS / sizeof *INSTRUCTION_SETS; i++) {
        if (!kernels_for(INSTRUCTION_SETS[i])) continue;
        PyObject *name = PyUnicode_FromString(INSTRUCTION_SETS[i]);
        if (!name || PyList_Append(names, name)) Py_CLEAR(names);
        Py_XDECREF(name);
    }
    return names;
}

static PyObject *use_openmp(PyObject *module, PyObject *address) {
    openmp_parallel = (OpenMPEntry)PyLong_AsVoidPtr(address);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static int has_type(const Py_buffer *buffer, char type) {
    const char *format = buffer->format + (buffer->format[0] == '=');
    if (!format[0] || format[1]) return 0;
    if (type == 'f' || type == 'b') return format[0] == (type == 'f' ? 'f' : 'B');
    return strchr("ilq", format[0]) && buffer->itemsize == (type == 'i' ? 4 : 8);
}

// Takes one argument by the signature's word for it. Returns 0 with an exception set if it does not fit.
static int bind(Prepared *prepared, int index, const char *word, size_t length, PyObject *argument) {
    Call *call = &prepared->call;
    if (word[0] == '#') {
        call->number[index] = PyFloat_AsDouble(argument);
        return !PyErr_Occurred();
    }
    if (word[1] == '?' && argument == Py_None) return 1;
    Py_buffer *buffer = &prepared->buffers[index];
    int flags = PyBUF_C_CONTIGUOUS | PyBUF_FORMAT | (word[0] < 'a' ? PyBUF_WRITABLE : 0);
    if (PyObject_GetBuffer(argument, buffer, flags)) return 0;
    call->data[index] = buffer->buf;
    int fits = has_type(buffer, word[0] | 0x20) && (size_t)buffer->ndim == length - 2;
    for (int axis = 0; fits && axis < buffer->ndim; axis++) {
        int64_t *size = &SIZE(word[2 + axis]);
        if (*size < 0) *size = buffer->shape[axis];
        fits = *size == buffer->shape[axis];
    }
    if (!fits) {
        const Kernel *kernel = prepared->kernel;
        PyErr_Format(PyExc_ValueError, "%s(%s): argument %d has the wrong type or shape", kernel->name,
                     kernel->signature, index);
    }
    return fits;
}

static void release(PyObject *capsule) {
    Prepared *prepared = PyCapsule_GetPointer(capsule, CAPSULE);
    for (int i = 0; i < MAX_ARGUMENTS; i++) PyBuffer_Release(&prepared->buffers[i]);
    free(prepared);
}

// prepare(instruction_set, kernel, arguments: tuple) -> a call for run()
static PyObject *prepare(PyObject *module, PyObject *args) {
    const char *instruction_set, *name;
    PyObject *arguments;
    if (!PyArg_ParseTuple(args, "ssO!", &instruction_set, &name, &PyTuple_Type, &arguments)) return NULL;
    const Kernel *kernel = kernels_for(instruction_set);
    while (kernel && kernel->name && strcmp(kernel->name, name)) kernel++;
    if (!kernel || !kernel->name) return PyErr_Format(PyExc_ValueError, "no %s kernel %s", instruction_set, name);

    Prepared *prepared = calloc(1, sizeof *prepared);
    if (!prepared) return PyErr_NoMemory();
    PyObject *capsule = PyCapsule_New(prepared, CAPSULE, release);
    if (!capsule) return free(prepared), NULL;
    prepared->kernel = kernel;
    memset(prepared->call.size, -1, sizeof prepared->call.size);
    const char *word = kernel->signature;
    int index = 0;
    for (; *word && index < PyTuple_Size(arguments); index++) {
        size_t length = strcspn(word, " ");
        if (!bind(prepared, index, word, length, PyTuple_GetItem(arguments, index))) break;
        word += length + (word[length] == ' ');
    }
    if (!*word && index == PyTuple_Size(arguments)) return capsule;
    if (!PyErr_Occurred()) PyErr_Format(PyExc_TypeError, "%s takes (%s)", name, kernel->signature);
    Py_DecRef(capsule);
    return NULL;
}

// run(calls: tuple, threads)
static PyObject *run(PyObject *module, PyObject *args) {
    PyObject *capsules;
    int threads;
    if (!PyArg_ParseTuple(args, "O!i", &PyTuple_Type, &capsules, &threads)) return NULL;
    Py_ssize_t count = PyTuple_Size(capsules), done = 0;
    Prepared **calls = malloc((count + 1) * sizeof *calls);
    if (!calls) return PyErr_NoMemory();
    for (Py_ssize_t i = 0; i < count; i++) {
        if (!(calls[i] = PyCapsule_GetPointer(PyTuple_GetItem(capsules, i), CAPSULE))) return free(calls), NULL;
        calls[i]->call.threads = threads;
    }
    const char *error = NULL;
    Py_BEGIN_ALLOW_THREADS
    while (done < count && !(error = calls[done]->kernel->run(&calls[done]->call))) done++;
    Py_END_ALLOW_THREADS
    if (error) {
        PyObject *kind = error == OUT_OF_MEMORY ? PyExc_MemoryError : PyExc_ValueError;
        PyErr_Format(kind, "%s: %s", calls[done]->kernel->name, error);
    }
    free(calls);
    return error ? NULL : Py_NewRef(Py_None);
}

static PyMethodDef methods[] = {
    {"instruction_sets", instruction_sets, METH_NOARGS, "The instruction sets that this CPU runs, fastest first."},
    {"use_openmp", use_openmp, METH_O, "Takes the address of GOMP_parallel."},
    {"prepare", prepare, METH_VARARGS, "Checks and holds the arguments of one kernel call."},
    {"run", run, METH_VARARGS, "Runs prepared calls in order."},
    {NULL},
};

PyMODINIT_FUNC PyInit__native(void) {
    static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_native", NULL, -1, methods};
    return PyModule_Create(&definition);
}
