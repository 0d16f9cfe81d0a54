/* The loops that visit every row of values and offsets. _speedups.pyi describes the functions. */

#define PY_SSIZE_T_CLEAN
#define NPY_NO_DEPRECATED_API NPY_1_7_API_VERSION
#include <Python.h>
#include <numpy/arrayobject.h>

#include "_streaming.h"

#define SHORT 16 /* So many bytes are copied with no call. */
#define AHEAD 4096 /* Memory is asked for so many bytes before it is needed. */
#define ROWS_AHEAD 4

PyObject *tfos_fill(PyObject *module, PyObject *arguments);

/* Offsets, lengths or row numbers, of 32 or 64 bits. */
typedef struct {
    void *data;
    npy_intp size;
    int is_wide, is_writeable;
} Numbers;

static int as_numbers(PyObject *given, Numbers *numbers) {
    PyArrayObject *array = (PyArrayObject *)given;
    if (!(PyArray_Check(given) && PyArray_NDIM(array) == 1 && PyArray_ISCARRAY_RO(array) && PyArray_ISSIGNED(array) &&
          PyArray_ITEMSIZE(array) >= 4)) {
        PyErr_SetString(PyExc_ValueError, "No contiguous array of int32 or int64.");
        return 0;
    }
    *numbers = (Numbers){PyArray_DATA(array), PyArray_SIZE(array), PyArray_ITEMSIZE(array) == 8, PyArray_ISWRITEABLE(array)};
    return 1;
}

static inline npy_int64 at(Numbers numbers, npy_intp n) {
    return numbers.is_wide ? ((npy_int64 *)numbers.data)[n] : ((npy_int32 *)numbers.data)[n];
}

static inline void put(Numbers numbers, npy_intp n, npy_int64 value) {
    if (numbers.is_wide) ((npy_int64 *)numbers.data)[n] = value;
    else ((npy_int32 *)numbers.data)[n] = (npy_int32)value;
}

/* Items of one size, one after another. */
typedef struct {
    char *data;
    npy_intp count, width;
    int is_writeable;
} Items;

static int as_items(PyObject *given, Items *items) {
    PyArrayObject *array = (PyArrayObject *)given;
    if (!(PyArray_Check(given) && PyArray_NDIM(array) && PyArray_IS_C_CONTIGUOUS(array) && PyArray_ISNUMBER(array))) {
        PyErr_SetString(PyExc_ValueError, "No contiguous array of numbers.");
        return 0;
    }
    npy_intp width = PyArray_ITEMSIZE(array) * PyArray_MultiplyList(PyArray_DIMS(array) + 1, PyArray_NDIM(array) - 1);
    *items = (Items){PyArray_DATA(array), PyArray_DIM(array, 0), width, PyArray_ISWRITEABLE(array)};
    return 1;
}

static inline int lies_in(npy_int64 start, npy_int64 end, npy_int64 count) {
    return 0 <= start && start <= end && end <= count;
}

static PyObject *misfit(void) { return PyErr_Format(PyExc_ValueError, "The offsets do not lie among the items."); }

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

static PyObject *views(PyObject *module, PyObject *arguments) {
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

static PyObject *texts(PyObject *module, PyObject *arguments) {
    Items bytes;
    Numbers offsets;
    int decode;
    if (!PyArg_ParseTuple(arguments, "O&O&p", as_items, &bytes, as_numbers, &offsets, &decode)) return NULL;
    npy_intp count = offsets.size - 1;
    if (count < 0 || bytes.width != 1) return misfit();
    npy_int64 start = at(offsets, 0), last = at(offsets, count);
    if (!lies_in(start, last, bytes.count)) return misfit();
    int ascii = decode && is_ascii(bytes.data + start, last - start);
    PyObject *result = PyArray_SimpleNew(1, &count, NPY_OBJECT);
    PyObject **places = result ? PyArray_DATA((PyArrayObject *)result) : NULL;
    for (npy_intp n = 0; result && n < count; n++) {
        npy_int64 end = at(offsets, n + 1);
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

/* Some rows of a column: those in a slice, or those with the `numbers`. */
typedef struct {
    Numbers offsets, numbers; /* Either may have no data. */
    Items values;
    Py_ssize_t rows, count, first, step;
} Piece;

static int as_piece(PyObject *pieces, Py_ssize_t n, Piece *piece) {
    PyObject *given = PyList_GET_ITEM(pieces, n), *offsets, *chosen;
    Py_ssize_t stop;
    *piece = (Piece){{NULL}};
    if (!PyArg_ParseTuple(given, "OO&O", &offsets, as_items, &piece->values, &chosen)) return 0;
    if (offsets != Py_None && !as_numbers(offsets, &piece->offsets)) return 0;
    piece->rows = offsets == Py_None ? piece->values.count : piece->offsets.size - 1;
    if (piece->rows < 0) return misfit(), 0;
    if (!PySlice_Check(chosen)) return as_numbers(chosen, &piece->numbers) && (piece->count = piece->numbers.size, 1);
    return !PySlice_GetIndicesEx(chosen, piece->rows, &piece->first, &stop, &piece->step, &piece->count);
}

/* Where the values of the n-th chosen row lie, if they lie among the piece's. */
static inline int find(const Piece *piece, npy_intp n, npy_int64 *start, npy_int64 *end) {
    npy_int64 row = piece->numbers.data ? at(piece->numbers, n) : piece->first + n * piece->step;
    if ((npy_uint64)row >= (npy_uint64)piece->rows) return 0;
    *start = piece->offsets.data ? at(piece->offsets, row) : row;
    *end = piece->offsets.data ? at(piece->offsets, row + 1) : row + 1;
    return lies_in(*start, *end, piece->values.count);
}

static PyObject *measure(PyObject *module, PyObject *arguments) {
    PyObject *pieces;
    Numbers given;
    if (!PyArg_ParseTuple(arguments, "O!O&", &PyList_Type, &pieces, as_numbers, &given)) return NULL;
    const Numbers out = given;
    if (!out.is_writeable || !out.size) return misfit();
    npy_int64 total = 0, most = out.is_wide ? NPY_MAX_INT64 : NPY_MAX_INT32, start, end;
    npy_intp done = 0;
    put(out, 0, 0);
    for (Py_ssize_t number = 0; number < PyList_GET_SIZE(pieces); number++) {
        Piece parsed;
        if (!as_piece(pieces, number, &parsed)) return NULL;
        const Piece piece = parsed;
        if (piece.count >= out.size - done) return misfit();
        for (npy_intp n = 0; n < piece.count; n++) {
            if (!find(&piece, n, &start, &end) || end - start > most - total) return misfit();
            put(out, ++done, total += end - start);
        }
    }
    return done == out.size - 1 ? Py_NewRef(Py_None) : misfit();
}

/* Returns how much room is left after `to`, or -1 if a row does not fit. */
static inline npy_intp copy_rows(const Piece piece, char *to, npy_intp room, Stream *stream) {
    npy_intp width = piece.values.width, have = piece.values.count * width;
    npy_int64 start, end;
    for (npy_intp n = 0; n < piece.count; n++) {
        if (stream && n + ROWS_AHEAD < piece.count && find(&piece, n + ROWS_AHEAD, &start, &end))
            stream_expect(stream, piece.values.data + start * width, Py_MIN(AHEAD, (end - start) * width));
        if (!find(&piece, n, &start, &end) || (end - start) * width > room) return -1;
        npy_intp from = start * width, size = (end - start) * width;
        if (stream) stream_write(stream, piece.values.data + from, size);
        else if (size <= SHORT && room >= SHORT && have - from >= SHORT) memcpy(to, piece.values.data + from, SHORT);
        else memcpy(to, piece.values.data + from, size);
        to += size, room -= size;
    }
    return room;
}

static PyObject *gather(PyObject *module, PyObject *arguments) {
    PyObject *pieces;
    Items out;
    Stream stream;
    int streams;
    if (!PyArg_ParseTuple(arguments, "O!O&p", &PyList_Type, &pieces, as_items, &out, &streams)) return NULL;
    if (!out.is_writeable) return misfit();
    npy_intp size = out.count * out.width, room = size;
    streams = streams && can_stream();
    stream_open(&stream, out.data);
    for (Py_ssize_t number = 0; number < PyList_GET_SIZE(pieces); number++) {
        Piece piece;
        if (!as_piece(pieces, number, &piece)) return NULL;
        if (piece.values.width != out.width) return misfit();
        char *to = out.data + size - room;
        if ((room = streams ? copy_rows(piece, to, room, &stream) : copy_rows(piece, to, room, NULL)) < 0) return misfit();
    }
    if (room) return misfit();
    return streams ? PyLong_FromUnsignedLong(stream_close(&stream)) : Py_NewRef(Py_None);
}

static PyObject *spread(PyObject *module, PyObject *arguments) {
    Items items, out;
    Numbers lengths;
    if (!PyArg_ParseTuple(arguments, "O&O&O&", as_items, &items, as_numbers, &lengths, as_items, &out)) return NULL;
    if (!out.is_writeable || out.count != lengths.size) return misfit();
    for (npy_intp n = 0; n < out.count; n++) {
        npy_int64 length = at(lengths, n);
        if (!lies_in(0, length, items.count) || length * items.width > out.width) return misfit();
        memcpy(out.data + n * out.width, items.data, length * items.width);
        items.data += length * items.width, items.count -= length;
    }
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {
    {"fill", tfos_fill, METH_VARARGS},  {"views", views, METH_VARARGS},   {"texts", texts, METH_VARARGS},
    {"measure", measure, METH_VARARGS}, {"gather", gather, METH_VARARGS}, {"spread", spread, METH_VARARGS},
    {NULL}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_speedups", NULL, -1, methods};

PyMODINIT_FUNC PyInit__speedups(void) { return _import_array() < 0 ? NULL : PyModule_Create(&definition); }
