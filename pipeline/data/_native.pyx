# cython: language_level=3, boundscheck=False, wraparound=False, cdivision=True, auto_pickle=False
"""The compiled codec: straight between bytes and rows, a batch a call.

It holds no rules of its own about values. It takes what plainly fits, and hands the rest to the Python that
the fallback uses, which converts it or refuses it.
"""

cimport cython
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize, PyBytes_GET_SIZE
from cpython.datetime cimport (
    date_new, datetime_hour, datetime_microsecond, datetime_minute, datetime_new, datetime_second,
    datetime_tzinfo, date_day, date_month, date_year, import_datetime, timedelta_days,
    timedelta_microseconds, timedelta_seconds,
)
from cpython.exc cimport PyErr_Clear
from cpython.float cimport PyFloat_AS_DOUBLE
from cpython.long cimport PyLong_AsLongLongAndOverflow
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from cpython.object cimport PyObject
from cpython.ref cimport Py_INCREF, Py_XDECREF
from cpython.unicode cimport PyUnicode_Compare
from libc.math cimport isnan
from libc.stdint cimport (
    INT32_MAX, INT32_MIN, INT64_MAX, INT64_MIN, int32_t, int64_t, uint8_t, uint32_t, uint64_t,
)
from libc.string cimport memchr, memcmp, memcpy

import datetime as _datetime
from decimal import Decimal as _Decimal
from math import nan as _nan
from types import MemberDescriptorType

from pipeline.data import plan as _plan
from pipeline.data import scalars as _scalars
from pipeline.data.scalars import DecodeError, Misfit, in_order, map_entries, wrong

import_datetime()

include "_bytes.pxi"
include "_texts.pxi"
include "_times.pxi"
include "_structs.pxi"
include "_avro.pxi"
include "_changes.pxi"
include "_packed.pxi"
include "_keys.pxi"
include "_cache.pxi"
include "_writes.pxi"
include "_publishing.pxi"
include "_messages.pxi"
include "_cells.pxi"
include "_kernels.pxi"
include "_columns.pxi"
include "_runs.pxi"
include "_groups.pxi"
include "_counts.pxi"
include "_top.pxi"
