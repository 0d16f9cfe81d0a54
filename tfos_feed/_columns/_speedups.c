/* The module, and the loops that copy rows of values and offsets. _speedups.pyi describes the functions. */

#include "_arrays.h"
#include "_streaming.h"

#define SHORT 16 /* So many bytes are copied with no call. */
#define ROWS_AHEAD 4

typedef PyObject *Function(PyObject *module, PyObject *arguments);
Function tfos_fill, tfos_views, tfos_texts, tfos_categories;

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

/* The values of a span, which is an array's number, a start and an end. */
static inline int as_span(PyObject *arrays, Numbers spans, npy_intp n, Items *values) {
    npy_int64 number = at(spans, 3 * n), start = at(spans, 3 * n + 1), end = at(spans, 3 * n + 2);
    if ((npy_uint64)number >= (npy_uint64)PyList_GET_SIZE(arrays)) return misfit(), 0;
    if (!as_items(PyList_GET_ITEM(arrays, number), values)) return 0;
    if (!lies_in(start, end, values->count)) return misfit(), 0;
    values->data += start * values->width, values->count = end - start;
    return 1;
}

static PyObject *collect(PyObject *module, PyObject *arguments) {
    PyObject *arrays;
    Numbers spans;
    Items out, row;
    Stream stream;
    if (!PyArg_ParseTuple(arguments, "O!O&O&", &PyList_Type, &arrays, as_numbers, &spans, as_items, &out)) return NULL;
    if (!out.is_writeable) return misfit();
    int streams = can_stream();
    stream_open(&stream, out.data);
    for (npy_intp n = 0, count = spans.size / 3; n < count; n++) {
        if (!as_span(arrays, spans, Py_MIN(n + ROWS_AHEAD, count - 1), &row)) return NULL;
        stream_expect(&stream, row.data, Py_MIN(AHEAD, row.count * row.width));
        if (!as_span(arrays, spans, n, &row)) return NULL;
        if (row.width != out.width || row.count > out.count) return misfit();
        if (streams) stream_write(&stream, row.data, row.count * row.width);
        else memcpy(out.data, row.data, row.count * row.width);
        out.data += row.count * row.width, out.count -= row.count;
    }
    if (out.count) return misfit();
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
    {"fill", tfos_fill, METH_VARARGS},   {"views", tfos_views, METH_VARARGS},
    {"texts", tfos_texts, METH_VARARGS}, {"categories", tfos_categories, METH_VARARGS},
    {"measure", measure, METH_VARARGS},  {"gather", gather, METH_VARARGS},
    {"collect", collect, METH_VARARGS},  {"spread", spread, METH_VARARGS},
    {NULL}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_speedups", NULL, -1, methods};

PyMODINIT_FUNC PyInit__speedups(void) { return _import_array() < 0 ? NULL : PyModule_Create(&definition); }
