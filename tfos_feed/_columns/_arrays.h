/* NumPy's arrays, as the loops see them. */

#pragma once

#define PY_SSIZE_T_CLEAN
#define NPY_NO_DEPRECATED_API NPY_1_7_API_VERSION
#define PY_ARRAY_UNIQUE_SYMBOL tfos_numpy
#include <Python.h>
#include <numpy/arrayobject.h>

#define LINE 64
#define AHEAD 4096 /* Memory is asked for so many bytes before it is needed. */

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

/* Long rows come from memory that no cache holds, and are read once: they should not push Spark's buffers out.

A hint about any address is harmless. */
static inline void fetch(uintptr_t from, uintptr_t end) {
    for (; from < end; from += LINE) __builtin_prefetch((const char *)from, 0, 0);
}
