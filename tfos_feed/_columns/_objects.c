/* The objects that `batches` promises, from values and offsets. _speedups.pyi describes the functions. */

#define NO_IMPORT_ARRAY
#include "_arrays.h"
#include "_words.h"

#define REPEATS 4 /* How often a category comes on average, at least. */

static PyObject *view_of(PyArrayObject *items, npy_intp *shape, npy_int64 start, npy_int64 end) {
    if (!lies_in(start, end, PyArray_DIM(items, 0))) return misfit();
    shape[0] = end - start;
    Py_INCREF(PyArray_DESCR(items));
    PyObject *view = PyArray_NewFromDescr(&PyArray_Type, PyArray_DESCR(items), PyArray_NDIM(items), shape,
                                          PyArray_STRIDES(items), PyArray_GETPTR1(items, start),
                                          PyArray_FLAGS(items) & NPY_ARRAY_WRITEABLE, NULL);
    if (!view) return NULL;
    Py_INCREF(items);
    if (PyArray_SetBaseObject((PyArrayObject *)view, (PyObject *)items) < 0) Py_CLEAR(view);
    return view;
}

PyObject *tfos_views(PyObject *module, PyObject *arguments) {
    PyArrayObject *items;
    Numbers offsets;
    if (!PyArg_ParseTuple(arguments, "O!O&", &PyArray_Type, &items, as_numbers, &offsets)) return NULL;
    if (!PyArray_NDIM(items)) return misfit();
    npy_intp count = offsets.size - 1, shape[NPY_MAXDIMS];
    memcpy(shape, PyArray_DIMS(items), PyArray_NDIM(items) * sizeof(npy_intp));
    PyObject *result = PyArray_SimpleNew(1, &count, NPY_OBJECT); /* Of null pointers. */
    for (npy_intp n = 0; result && n < count; n++) {
        PyObject **place = PyArray_GETPTR1((PyArrayObject *)result, n);
        if (!(*place = view_of(items, shape, at(offsets, n), at(offsets, n + 1)))) Py_CLEAR(result);
    }
    return result;
}

static inline PyObject *ascii_of(const char *data, Py_ssize_t size) {
    if (size < 2) return PyUnicode_FromStringAndSize(data, size); /* Python has these already. */
    PyObject *text = PyUnicode_New(size, 127);
    if (text) memcpy(PyUnicode_1BYTE_DATA(text), data, size);
    return text;
}

static int is_ascii(const char *data, npy_intp size) {
    unsigned char bits = 0;
    for (npy_intp n = 0; n < size; n++) bits |= data[n];
    return bits < 128;
}

PyObject *tfos_texts(PyObject *module, PyObject *arguments) {
    Items bytes;
    Numbers offsets;
    int decode;
    npy_intp count, first;
    if (!PyArg_ParseTuple(arguments, "O&O&pnn", as_items, &bytes, as_numbers, &offsets, &decode, &count, &first))
        return NULL;
    if (first < 0 || !lies_in(0, count, offsets.size - 1 - first) || bytes.width != 1) return misfit();
    npy_int64 start = at(offsets, first), last = at(offsets, first + count);
    if (!lies_in(start, last, bytes.count)) return misfit();
    int ascii = decode && is_ascii(bytes.data + start, last - start);
    PyObject *result = PyArray_SimpleNew(1, &count, NPY_OBJECT);
    PyObject **places = result ? PyArray_DATA((PyArrayObject *)result) : NULL;
    for (npy_intp n = 0; result && n < count; n++) {
        npy_int64 end = at(offsets, first + n + 1);
        uintptr_t ahead = (uintptr_t)bytes.data + start + AHEAD;
        if (!decode && end > start) fetch(ahead, ahead + Py_MIN(AHEAD, end - start));
        if (!lies_in(start, end, last)) misfit();
        else if (ascii) places[n] = ascii_of(bytes.data + start, end - start);
        else if (decode) places[n] = PyUnicode_DecodeUTF8(bytes.data + start, end - start, NULL);
        else places[n] = PyBytes_FromStringAndSize(bytes.data + start, end - start);
        if (!places[n]) Py_CLEAR(result);
        start = end;
    }
    return result;
}

/* Whether the values are few and short. If so, `numbers` has each one's number among the words. */
static int are_words(Items bytes, Numbers offsets, Words *words, uint16_t *numbers) {
    npy_intp count = offsets.size - 1;
    npy_int64 start = at(offsets, 0);
    words_open(words);
    for (npy_intp n = 0; n < count; n++) {
        npy_int64 end = at(offsets, n + 1);
        if (!lies_in(start, end, bytes.count)) return 0;
        int number = number_of(words, bytes.data + start, end - start, bytes.count - start);
        if (number < 0 || number >= count / REPEATS) return 0;
        numbers[n] = number, start = end;
    }
    return 1;
}

static PyObject *strings_of(const Words *words, const uint16_t *numbers, npy_intp count) {
    PyObject *result = PyArray_SimpleNew(1, &count, NPY_OBJECT), *made[MOST_WORDS] = {NULL};
    PyObject **places = result ? PyArray_DATA((PyArrayObject *)result) : NULL;
    for (int n = 0; result && n < words->count; n++)
        if (!(made[n] = PyUnicode_DecodeUTF8((const char *)words->words[n].bytes, words->words[n].size, NULL)))
            Py_CLEAR(result);
    for (npy_intp n = 0; result && n < count; n++) places[n] = Py_NewRef(made[numbers[n]]);
    for (int n = 0; n < words->count; n++) Py_XDECREF(made[n]);
    return result;
}

PyObject *tfos_categories(PyObject *module, PyObject *arguments) {
    Items bytes;
    Numbers offsets;
    if (!PyArg_ParseTuple(arguments, "O&O&", as_items, &bytes, as_numbers, &offsets)) return NULL;
    if (!offsets.size || bytes.width != 1) return misfit();
    Words *words = PyMem_Malloc(sizeof(Words));
    uint16_t *numbers = PyMem_New(uint16_t, offsets.size);
    PyObject *result = !words || !numbers                         ? PyErr_NoMemory()
                       : are_words(bytes, offsets, words, numbers) ? strings_of(words, numbers, offsets.size - 1)
                                                                   : Py_NewRef(Py_None);
    PyMem_Free(words), PyMem_Free(numbers);
    return result;
}
