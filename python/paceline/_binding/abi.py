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
FOREVER = -1
ANY_RANK = NO_GROUP = 2**32 - 1

# A signal that another thread has taken does not end a wait, so waits are this short.
WAIT_MS = 200

Role = IntEnum("Role", "GRADIENT SPARSE_GRADIENT AVERAGE MAXIMUM CONSTANT", start=0)
Method = IntEnum("Method", "SGD ADAM ADAMW ADAGRAD SPARSE_ADAM", start=0)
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
        ("lr", c_double),
        ("staleness", c_uint64),
    )


class Optimizer(Sized):
    _fields_ = (
        ("method", c_int),
        ("nesterov", c_bool),
        ("maximize", c_bool),
        ("reserved", c_uint8 * 2),
        ("lr", c_double),
        ("weight_decay", c_double),
        ("momentum", c_double),
        ("dampening", c_double),
        ("beta1", c_double),
        ("beta2", c_double),
        ("epsilon", c_double),
        ("lr_decay", c_double),
    )


class Parameter(Sized):
    _fields_ = (
        ("values", c_void_p),
        ("moments", c_void_p * 2),
        ("updates", POINTER(c_int64)),
        ("group", c_uint32),
        ("reserved", c_uint32),
    )


_NEW = POINTER(c_void_p)
_IN_AND_OUT = (c_int, c_void_p, c_void_p, c_size_t, c_int)

# Each function's result, and then what it takes after its job, group or task.
_FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "job_free": (None,),
    "job_error": (c_char_p,),
    "job_name": (c_char_p,),
    "job_total_steps": (c_uint64,),
    "job_is_leader": (c_bool,),
    "job_is_finished": (c_bool,),
    "job_is_async": (c_bool,),
    "job_state_step": (c_uint64,),
    "job_set_lr": (c_int, c_double),
    "job_log": (c_int, c_char_p, c_double),
    "job_stop": (c_int,),
    "job_preempt": (None,),
    "job_leave": (c_int, c_bool),
    "job_secure": (c_int,),
    "job_withhold": (c_int,),
    "job_depart": (c_int,),
    "job_run_dry": (c_int,),
    "job_set_gpu": (c_int, c_int),
    "job_set_stream": (c_int, c_void_p),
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
    "batch_retract": (c_int,),
    "add": (c_int, c_uint32, c_void_p),
    "add_rows": (c_int, c_uint32, c_size_t, c_void_p, c_void_p),
    "step_result": (c_int, POINTER(Result)),
    "read": (c_int, c_uint32, c_void_p, POINTER(c_bool)),
    "read_rows": (c_int, c_uint32, c_size_t, c_void_p, c_void_p, POINTER(c_size_t)),
    "optimizer_set": (c_int, c_uint32, POINTER(Optimizer)),
    "parameter_set": (c_int, c_uint32, POINTER(Parameter)),
    "write": (c_int, c_uint32, c_void_p),
    "write_rows": (c_int, c_uint32, c_size_t, c_void_p, c_void_p),
    "update": (c_int,),
    "map_begin": (c_int, c_uint32),
    "map_next": (c_int, POINTER(c_uint32)),
    "map_put": (c_int, c_char_p, c_size_t),
    "map_get": (c_int, c_uint32, POINTER(c_void_p), POINTER(c_size_t)),
    "group_subset": (c_int, c_void_p, c_uint32, _NEW),
    "group_free": (None,),
    "group_abort": (None, c_char_p),
    "group_error": (c_char_p,),
    "group_rank": (c_uint32,),
    "group_size": (c_uint32,),
    "group_set_wait_ms": (None, c_uint32),
    "group_set_gpu": (c_int, c_int),
    "group_set_stream": (None, c_void_p),
    "allreduce": (*_IN_AND_OUT, c_int, _NEW),
    "reduce": (*_IN_AND_OUT, c_int, c_uint32, _NEW),
    "reduce_scatter": (*_IN_AND_OUT, c_int, _NEW),
    "broadcast": (c_int, c_void_p, c_size_t, c_int, c_uint32, _NEW),
    "allgather": (*_IN_AND_OUT, _NEW),
    "gather": (*_IN_AND_OUT, c_uint32, _NEW),
    "scatter": (*_IN_AND_OUT, c_uint32, _NEW),
    "alltoallv": (c_int, c_void_p, c_void_p, c_void_p, c_void_p, c_int, _NEW),
    "barrier": (c_int, _NEW),
    "send": (c_int, c_void_p, c_size_t, c_int, c_uint32, c_uint32, _NEW),
    "receive": (c_int, c_void_p, c_size_t, c_int, c_uint32, c_uint32, _NEW),
    "task_wait": (c_int, c_int),
    "task_error": (c_char_p,),
    "task_source": (c_uint32,),
    "task_free": (None,),
}


def _load() -> ctypes.CDLL:
    path = os.path.join(os.path.dirname(__file__), "_native", "libpaceline.so")
    try:
        loaded = ctypes.CDLL(path)
    except OSError as error:
        raise ImportError(f"cannot load libpaceline: {error}; install Paceline with pip") from None
    loaded.pace_job_new.argtypes = (POINTER(Options), _NEW)
    loaded.pace_group_new.argtypes = (_NEW,)
    for name, (result, *arguments) in _FUNCTIONS.items():
        function = getattr(loaded, f"pace_{name}")
        function.restype = result
        function.argtypes = (c_void_p, *arguments)
    return loaded


lib = _load()


def shape_array(shape: tuple[int, ...]) -> "ctypes.Array[c_uint64]":
    return (c_uint64 * len(shape))(*shape)
