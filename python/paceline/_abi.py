"""paceline.h, for ctypes, which releases the GIL in every call."""

import ctypes
import os
from ctypes import (
    POINTER,
    c_bool,
    c_char_p,
    c_double,
    c_int,
    c_int64,
    c_size_t,
    c_uint8,
    c_uint32,
    c_uint64,
    c_void_p,
)
from enum import IntEnum
from typing import Any, ClassVar

OK, END, AGAIN, SAVE_STATE, LOAD_STATE, STOPPED = range(6)
INVALID, NO_MEMORY = -1, -2

Role = IntEnum("Role", "GRADIENT SPARSE_GRADIENT AVERAGE MAXIMUM", start=0)
Kind = IntEnum("Kind", "DICT LIST TUPLE NONE BOOLEAN INTEGER REAL TEXT TENSOR ALIAS", start=0)

# In the order of pace_dtype, by the names that NumPy, PyTorch and Paddle share.
ITEM_SIZES = {
    "float32": 4,
    "float64": 8,
    "float16": 2,
    "bfloat16": 2,
    "int64": 8,
    "int32": 4,
    "int16": 2,
    "int8": 1,
    "uint64": 8,
    "uint32": 4,
    "uint16": 2,
    "uint8": 1,
    "bool": 1,
    "float8_e4m3fn": 1,
    "float8_e5m2": 1,
}
DTYPES = list(ITEM_SIZES)
FLOATS = DTYPES[:4]


class Sized(ctypes.Structure):
    _fields_: ClassVar[Any] = (("size", c_size_t),)

    def __init__(self, **fields: Any) -> None:
        super().__init__(size=ctypes.sizeof(self), **fields)


class Options(Sized):
    _fields_ = (
        ("samples", c_uint64),
        ("batch_size", c_uint32),
        ("micro_batch", c_uint32),
        ("epochs", c_uint64),
        ("steps", c_uint64),
        ("seed", c_uint64),
        ("in_order", c_bool),
        ("drop_last", c_bool),
        ("manual_state", c_bool),
        ("stream", c_bool),
        ("wait_ms", c_uint32),
    )


class Entry(Sized):
    _fields_ = (
        ("parent", c_uint32),
        ("kind", c_int),
        ("key", c_char_p),
        ("index", c_int64),
        ("data", c_void_p),
        ("dtype", c_int),
        ("dimensions", c_uint32),
        ("shape", POINTER(c_uint64)),
        ("target", c_uint32),
        ("reserved", c_uint32),
    )


class Step(Sized):
    _fields_ = (
        ("number", c_uint64),
        ("epoch", c_uint64),
        ("index", c_uint64),
        ("seed", c_uint64),
        ("ends_epoch", c_bool),
        ("replaying", c_bool),
        ("reserved", c_uint8 * 6),
    )


class Batch(Sized):
    _fields_ = (
        ("slot", c_uint32),
        ("count", c_uint32),
        ("indices", POINTER(c_uint64)),
        ("seed", c_uint64),
        ("first_slot", c_uint32),
        ("end_slot", c_uint32),
    )


class Result(Sized):
    _fields_ = (
        ("loss", c_double),
        ("weight", c_double),
        ("discarded", c_bool),
        ("counted", c_bool),
        ("reserved", c_uint8 * 6),
    )


# Each function's result, and then what it takes after the job.
_FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "job_free": (None,),
    "job_error": (c_char_p,),
    "job_name": (c_char_p,),
    "job_total_steps": (c_uint64,),
    "job_is_leader": (c_bool,),
    "job_is_finished": (c_bool,),
    "job_set_lr": (c_int, c_double),
    "job_stop": (c_int,),
    "job_preempt": (None,),
    "job_leave": (c_int, c_bool),
    "job_depart": (c_int,),
    "job_run_dry": (c_int,),
    "segment_add": (c_int, c_char_p, c_int, c_int, c_uint32, c_void_p, POINTER(c_uint32)),
    "state_add": (c_int, POINTER(Entry), c_void_p),
    "state_clear": (c_int,),
    "state_digest": (c_int, POINTER(c_uint64)),
    "incoming_entry": (c_int, c_uint32, POINTER(Entry)),
    "incoming_read": (c_int, c_uint32, c_void_p),
    "incoming_refuse": (c_int, c_char_p),
    "next_step": (c_int, POINTER(Step)),
    "next_batch": (c_int, POINTER(Batch)),
    "peek_batch": (c_int, c_uint64, c_uint32, POINTER(Batch)),
    "backward": (c_int, c_double, c_double),
    "add": (c_int, c_uint32, c_void_p),
    "add_rows": (c_int, c_uint32, c_size_t, c_void_p, c_void_p),
    "step_result": (c_int, POINTER(Result)),
    "read": (c_int, c_uint32, c_void_p, POINTER(c_bool)),
    "read_rows": (c_int, c_uint32, c_size_t, c_void_p, c_void_p, POINTER(c_size_t)),
    "map_begin": (c_int, c_uint32),
    "map_next": (c_int, POINTER(c_uint32)),
    "map_put": (c_int, c_char_p, c_size_t),
    "map_get": (c_int, c_uint32, POINTER(c_void_p), POINTER(c_size_t)),
}


def _load() -> ctypes.CDLL:
    path = os.path.join(os.path.dirname(__file__), "_native", "libpaceline.so")
    try:
        loaded = ctypes.CDLL(path)
    except OSError as error:
        raise ImportError(f"cannot load libpaceline: {error}; install Paceline with pip") from None
    loaded.pace_job_new.argtypes = (POINTER(Options), POINTER(c_void_p))
    for name, (result, *arguments) in _FUNCTIONS.items():
        function = getattr(loaded, f"pace_{name}")
        function.restype = result
        function.argtypes = (c_void_p, *arguments)
    return loaded


lib = _load()


def shape_array(shape: tuple[int, ...]) -> "ctypes.Array[c_uint64]":
    return (c_uint64 * len(shape))(*shape)
