/* The loops that visit every row. _speedups.pyi describes the functions, and packer.py the steps of `fill`. */

#define PY_SSIZE_T_CLEAN
#define NPY_NO_DEPRECATED_API NPY_1_7_API_VERSION
#include <Python.h>
#include <numpy/arrayobject.h>

enum Action { FLOAT, INT, BYTE, BUFFER, EACH, ITEM, KEY };

#define MOST_STEPS 16

/* Its objects are borrowed from the arguments of `fill`. */
typedef struct {
    int action;
    PyTypeObject *type;
    Py_ssize_t size, place;
    PyObject *key, *attributes;
} Step;

typedef struct {
    Step steps[MOST_STEPS];
    Py_buffer buffer;
    char *next;
} Column;

static inline int copy_float(PyObject *value, char *to) {
    if (!PyFloat_CheckExact(value)) return 0;
    double number = PyFloat_AS_DOUBLE(value);
    memcpy(to, &number, 8);
    return 1;
}

static inline int copy_int(PyObject *value, void *to) {
    if (!PyLong_CheckExact(value)) return 0;
    PyLongObject *whole = (PyLongObject *)value;
    long long number;
    /* A call for each small number would take most of the time. */
#if PY_VERSION_HEX >= 0x030C0000
    if (PyUnstable_Long_IsCompact(whole)) number = PyUnstable_Long_CompactValue(whole);
#else
    if (Py_SIZE(whole) == 1) number = whole->ob_digit[0];
    else if (Py_SIZE(whole) == 0) number = 0;
#endif
    else {
        int overflow;
        number = PyLong_AsLongLongAndOverflow(value, &overflow);
        if (overflow) return 0;
    }
    memcpy(to, &number, 8);
    return 1;
}

static inline int copy_byte(PyObject *value, char *to) {
    unsigned long long number;
    if (!copy_int(value, &number) || number > 255) return 0;
    *to = (char)number;
    return 1;
}

static int has_attributes(PyObject *value, PyObject *attributes) {
    PyObject *name, *expected;
    for (Py_ssize_t at = 0; PyDict_Next(attributes, &at, &name, &expected);) {
        PyObject *found = PyObject_GetAttr(value, name);
        int same = found && PyObject_RichCompareBool(found, expected, Py_EQ) > 0;
        Py_XDECREF(found);
        if (!same) return 0;
    }
    return 1;
}

static char *copy_buffer(PyObject *value, Py_ssize_t size, char *to) {
    Py_buffer view;
    if (PyObject_GetBuffer(value, &view, PyBUF_SIMPLE) < 0) return NULL;
    char *end = view.len == size ? (char *)memcpy(to, view.buf, size) + size : NULL;
    PyBuffer_Release(&view);
    return end;
}

static char *copy_nested(const Step *step, PyObject *value, char *to);

/* These return the end of what they have written, or NULL if the value is not as the step expects. */
static inline char *copy(const Step *step, PyObject *value, char *to) {
    if (step->action == FLOAT) return copy_float(value, to) ? to + 8 : NULL;
    if (step->action == INT) return copy_int(value, to) ? to + 8 : NULL;
    if (step->action == BYTE) return copy_byte(value, to) ? to + 1 : NULL;
    Py_INCREF(value); /* Reading an attribute or a key may run any code. */
    to = copy_nested(step, value, to);
    Py_DECREF(value);
    return to;
}

static char *copy_each(const Step *step, PyObject *list, Py_ssize_t size, char *to) {
    if (PyList_GET_SIZE(list) != size) return NULL;
    PyObject **items = PySequence_Fast_ITEMS(list);
    Py_ssize_t n = 0;
    if (step->action == FLOAT)
        for (; n < size && copy_float(items[n], to); n++) to += 8;
    else if (step->action == INT)
        for (; n < size && copy_int(items[n], to); n++) to += 8;
    else if (step->action == BYTE)
        for (; n < size && copy_byte(items[n], to); n++) to++;
    else
        for (; n < size && to && PyList_GET_SIZE(list) == size; n++) to = copy(step, PyList_GET_ITEM(list, n), to);
    return n == size ? to : NULL;
}

static char *copy_nested(const Step *step, PyObject *value, char *to) {
    if (Py_TYPE(value) != step->type || (step->attributes && !has_attributes(value, step->attributes))) return NULL;
    switch (step->action) {
    case ITEM:
        return Py_SIZE(value) == step->size ? copy(step + 1, PySequence_Fast_GET_ITEM(value, step->place), to) : NULL;
    case KEY:
        value = PyDict_GET_SIZE(value) == step->size ? PyDict_GetItemWithError(value, step->key) : NULL;
        return value ? copy(step + 1, value, to) : NULL;
    case EACH:
        return copy_each(step + 1, value, step->size, to);
    default:
        return copy_buffer(value, step->size, to);
    }
}

/* Checks that the steps can be followed safely, and fill the buffer exactly. */
static int read_column(PyObject *given, Py_ssize_t rows, Column *column) {
    PyObject *steps;
    if (!PyArg_ParseTuple(given, "O!w*", &PyTuple_Type, &steps, &column->buffer)) return 0;
    column->next = column->buffer.buf;
    Py_ssize_t count = PyTuple_GET_SIZE(steps);
    double nbytes = rows;
    int sound = 0 < count && count <= MOST_STEPS;
    for (Py_ssize_t n = 0; sound && n < count; n++) {
        Step *step = column->steps + n;
        if (!PyArg_ParseTuple(PyTuple_GET_ITEM(steps, n), "iO!nOO!", &step->action, &PyType_Type, &step->type,
                              &step->size, &step->key, &PyDict_Type, &step->attributes))
            return 0;
        if (!PyDict_GET_SIZE(step->attributes)) step->attributes = NULL;
        sound = step->size > 0 && (step->action <= BUFFER) == (n == count - 1);
        if (step->action == ITEM) {
            step->place = PyLong_AsSsize_t(step->key);
            sound &= 0 <= step->place && step->place < step->size;
            sound &= step->type == &PyList_Type || PyType_IsSubtype(step->type, &PyTuple_Type);
        } else if (step->action == KEY) {
            sound &= step->type == &PyDict_Type;
        } else {
            nbytes *= step->size;
            if (step->action == EACH) sound &= step->type == &PyList_Type;
            else if (step->action == BYTE) sound &= step->size == 1;
            else if (step->action != BUFFER) sound &= step->size == 8 && (step->action == FLOAT || step->action == INT);
        }
    }
    if (sound && nbytes == column->buffer.len) return 1;
    PyErr_SetString(PyExc_ValueError, "The steps do not describe the column.");
    return 0;
}

static int copy_row(PyObject *row, Column *column, Column *end) {
    for (; column < end; column++) {
        const Step *step = column->steps;
        PyObject *value = row;
        if (step->action == ITEM && step->type == &PyTuple_Type && !step->attributes) { /* The commonest, with no call. */
            if (!PyTuple_CheckExact(row) || PyTuple_GET_SIZE(row) != step->size) return 0;
            value = PyTuple_GET_ITEM(row, step++->place);
        }
        if (!(column->next = copy(step, value, column->next))) return 0;
    }
    return 1;
}

static PyObject *fill_columns(PyObject *rows, Column *columns, Py_ssize_t width, Py_ssize_t count, Py_ssize_t multiple) {
    PyObject *group = PyList_New(multiple), *result = NULL;
    Py_ssize_t filled = 0, taken = 0;
    if (!group) return NULL;
    while (filled + multiple <= count) {
        PyObject *row = PyIter_Next(rows);
        if (!row) break;
        PyList_SetItem(group, taken++, row);
        if (!copy_row(row, columns, columns + width)) {
            if (PyErr_Occurred() && PyErr_ExceptionMatches(PyExc_Exception)) PyErr_Clear();
            break;
        }
        if (taken == multiple) filled += multiple, taken = 0;
    }
    if (!PyErr_Occurred()) result = Py_BuildValue("nN", filled, PyList_GetSlice(group, 0, taken));
    Py_DECREF(group);
    return result;
}

static PyObject *fill(PyObject *module, PyObject *arguments) {
    PyObject *rows, *given, *result = NULL;
    Py_ssize_t count, multiple, read = 0;
    if (!PyArg_ParseTuple(arguments, "OO!nn", &rows, &PyTuple_Type, &given, &count, &multiple)) return NULL;
    if (!PyIter_Check(rows) || multiple < 1) return PyErr_Format(PyExc_ValueError, "No iterator, or no multiple.");
    Py_ssize_t width = PyTuple_GET_SIZE(given);
    Column *columns = PyMem_Calloc(width, sizeof(Column));
    if (!columns) return PyErr_NoMemory();
    while (read < width && read_column(PyTuple_GET_ITEM(given, read), count, columns + read)) read++;
    if (read == width) result = fill_columns(rows, columns, width, count, multiple);
    for (Py_ssize_t n = 0; n < width; n++) PyBuffer_Release(&columns[n].buffer);
    PyMem_Free(columns);
    return result;
}

static PyObject *view_of(PyArrayObject *items, npy_intp *shape, npy_int64 start, npy_int64 end) {
    if (start < 0 || end < start || PyArray_DIM(items, 0) < end)
        return PyErr_Format(PyExc_ValueError, "The offsets do not lie among the items.");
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
    PyObject *given;
    if (!PyArg_ParseTuple(arguments, "O!O", &PyArray_Type, &items, &given)) return NULL;
    if (!PyArray_NDIM(items)) return PyErr_Format(PyExc_ValueError, "The items have no axis.");
    PyArrayObject *offsets = (PyArrayObject *)PyArray_FROMANY(given, NPY_INT64, 1, 1, NPY_ARRAY_IN_ARRAY);
    if (!offsets) return NULL;
    npy_intp count = PyArray_SIZE(offsets) - 1, shape[NPY_MAXDIMS];
    memcpy(shape, PyArray_DIMS(items), PyArray_NDIM(items) * sizeof(npy_intp));
    npy_int64 *ends = PyArray_DATA(offsets);
    PyObject *result = PyArray_SimpleNew(1, &count, NPY_OBJECT); /* Of null pointers. */
    for (npy_intp n = 0; result && n < count; n++) {
        PyObject **place = PyArray_GETPTR1((PyArrayObject *)result, n);
        if (!(*place = view_of(items, shape, ends[n], ends[n + 1]))) Py_CLEAR(result);
    }
    Py_DECREF(offsets);
    return result;
}

static int is_plain(PyArrayObject *array) {
    return PyArray_NDIM(array) && PyArray_IS_C_CONTIGUOUS(array) && PyArray_ISNUMBER(array);
}

static int is_index(PyArrayObject *array) {
    return PyArray_NDIM(array) == 1 && PyArray_ISCARRAY_RO(array) && PyArray_ISSIGNED(array) && PyArray_ITEMSIZE(array) == 8;
}

static PyObject *gather(PyObject *module, PyObject *arguments) {
    PyArrayObject *values, *starts, *offsets, *out;
    PyTypeObject *array = &PyArray_Type;
    if (!PyArg_ParseTuple(arguments, "O!O!O!O!", array, &values, array, &starts, array, &offsets, array, &out)) return NULL;
    if (!(is_plain(values) && is_plain(out) && PyArray_ISWRITEABLE(out) && is_index(starts) && is_index(offsets) &&
          PyArray_SIZE(offsets) == PyArray_SIZE(starts) + 1))
        return PyErr_Format(PyExc_ValueError, "These arrays cannot be gathered.");
    npy_intp count = PyArray_DIM(values, 0), width = count ? PyArray_NBYTES(values) / count : 0;
    npy_intp room = width ? PyArray_NBYTES(out) / width : NPY_MAX_INTP, rows = PyArray_SIZE(starts);
    npy_int64 *from = PyArray_DATA(starts), *to = PyArray_DATA(offsets);
    for (npy_intp n = 0; n < rows; n++) {
        if (from[n] < 0 || to[n] < 0 || to[n + 1] < to[n] || to[n + 1] > room || to[n + 1] - to[n] > count - from[n])
            return PyErr_Format(PyExc_ValueError, "The offsets do not lie among the items.");
        memcpy(PyArray_BYTES(out) + to[n] * width, PyArray_BYTES(values) + from[n] * width, (to[n + 1] - to[n]) * width);
    }
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {
    {"fill", fill, METH_VARARGS}, {"views", views, METH_VARARGS}, {"gather", gather, METH_VARARGS}, {NULL}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_speedups", NULL, -1, methods};

PyMODINIT_FUNC PyInit__speedups(void) { return _import_array() < 0 ? NULL : PyModule_Create(&definition); }
