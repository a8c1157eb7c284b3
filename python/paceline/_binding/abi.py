"""paceline.h for ctypes. python/generate_abi.py writes this file, so do not edit it."""

# fmt: off
# ruff: noqa: E501, I001

from ctypes import POINTER, c_bool, c_char_p, c_double, c_int, c_int64, c_size_t, c_uint32, c_uint64, c_uint8, c_void_p
from enum import IntEnum

from paceline._binding.library import Struct, declare

OK = 0
END = 1
AGAIN = 2
SAVE_STATE = 3
LOAD_STATE = 4
STOPPED = 5
READ_AHEAD = 6
SET_VALUES = 7
NEW_VALUES = 8
INVALID = -1
NO_MEMORY = -2
MISMATCH = -3
DISCONNECTED = -4
FAILED = -5
GPU_FAILED = -6
VERSION = "0.1.0"
ROOT = 0
NO_GROUP = 4294967295
FOREVER = -1
ANY_RANK = 4294967295


class Dtype(IntEnum):
    F32 = 0
    F64 = 1
    F16 = 2
    BF16 = 3
    I64 = 4
    I32 = 5
    I16 = 6
    I8 = 7
    U64 = 8
    U32 = 9
    U16 = 10
    U8 = 11
    BOOL = 12
    F8_E4M3 = 13
    F8_E5M2 = 14
    F8_E4M3FNUZ = 15
    F8_E5M2FNUZ = 16
    F8_E8M0 = 17
    C64 = 18
    C128 = 19


class Options(Struct):
    _fields_ = (
        ("size", c_size_t),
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
        ("shards", c_uint64),
        ("every_rank", c_bool),
        ("merge_slots", c_bool),
        ("reserved", c_uint8 * 6),
        ("first_workers", c_uint64),
        ("first_step", c_uint64),
    )


class FirstStart(Struct):
    _fields_ = (
        ("size", c_size_t),
        ("workers", c_uint64),
        ("step", c_uint64),
        ("is_fixed", c_bool),
        ("has_begun", c_bool),
        ("reserved", c_uint8 * 6),
    )


class Topic(IntEnum):
    SETTING = 0
    SCHEDULE = 1
    DATA = 2


class Role(IntEnum):
    GRADIENT = 0
    SPARSE_GRADIENT = 1
    AVERAGE = 2
    MAXIMUM = 3
    CONSTANT = 4
    TOTAL = 5
    GATHERED = 6


class Kind(IntEnum):
    DICT = 0
    LIST = 1
    TUPLE = 2
    NONE = 3
    BOOLEAN = 4
    INTEGER = 5
    REAL = 6
    TEXT = 7
    TENSOR = 8
    ALIAS = 9


class Entry(Struct):
    _fields_ = (
        ("size", c_size_t),
        ("parent", c_uint32),
        ("kind", c_int),
        ("key", c_char_p),
        ("index", c_int64),
        ("data", c_void_p),
        ("dtype", c_int),
        ("dimensions", c_uint32),
        ("shape", POINTER(c_uint64)),
        ("target", c_uint32),
        ("frozen", c_bool),
        ("may_differ", c_bool),
        ("reserved", c_uint8 * 2),
    )


class Step(Struct):
    _fields_ = (
        ("size", c_size_t),
        ("number", c_uint64),
        ("epoch", c_uint64),
        ("index", c_uint64),
        ("seed", c_uint64),
        ("ends_epoch", c_bool),
        ("replaying", c_bool),
        ("accepts_changes", c_bool),
        ("merged", c_bool),
        ("has_owed", c_bool),
        ("reserved", c_uint8 * 3),
        ("oldest_epoch", c_uint64),
    )


class Batch(Struct):
    _fields_ = (
        ("size", c_size_t),
        ("slot", c_uint32),
        ("count", c_uint32),
        ("indices", POINTER(c_uint64)),
        ("seed", c_uint64),
        ("first_slot", c_uint32),
        ("end_slot", c_uint32),
        ("sends_early", c_bool),
        ("reserved", c_uint8 * 3),
        ("slots", c_uint32),
        ("epoch", c_uint64),
        ("offset", c_uint64),
        ("step", c_uint64),
    )


class Result(Struct):
    _fields_ = (
        ("size", c_size_t),
        ("loss", c_double),
        ("weight", c_double),
        ("discarded", c_bool),
        ("counted", c_bool),
        ("ends_epoch", c_bool),
        ("skipped", c_bool),
        ("reserved", c_uint8 * 4),
        ("lr", c_double),
        ("staleness", c_uint64),
    )


class Table(Struct):
    _fields_ = (
        ("size", c_size_t),
        ("segments", POINTER(c_uint32)),
        ("data", POINTER(c_void_p)),
        ("count", c_uint64),
    )


class Position(Struct):
    _fields_ = (
        ("size", c_size_t),
        ("reader", c_uint32),
        ("part", c_uint32),
        ("offset", c_uint64),
        ("shard", c_uint64),
        ("sample", c_uint64),
        ("stride", c_uint64),
        ("length", c_uint64),
        ("seen", c_uint64),
    )


class Method(IntEnum):
    SGD = 0
    ADAM = 1
    ADAMW = 2
    ADAGRAD = 3
    SPARSE_ADAM = 4


class Optimizer(Struct):
    _fields_ = (
        ("size", c_size_t),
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
    _defaults_ = (("beta1", 0.9), ("beta2", 0.999), ("epsilon", 1e-8),)


class Parameter(Struct):
    _fields_ = (
        ("size", c_size_t),
        ("values", c_void_p),
        ("moments", c_void_p * 2),
        ("updates", POINTER(c_int64)),
        ("group", c_uint32),
        ("reserved", c_uint32),
    )


class Op(IntEnum):
    SUM = 0
    MEAN = 1
    MIN = 2
    MAX = 3
    PRODUCT = 4
    AND = 5
    OR = 6
    XOR = 7


pace_version = declare("pace_version", c_char_p)
pace_ask_first_start = declare("pace_ask_first_start", c_int, POINTER(FirstStart))
pace_job_new = declare("pace_job_new", c_int, POINTER(Options), POINTER(c_void_p))
pace_job_free = declare("pace_job_free", None, c_void_p)
pace_job_error = declare("pace_job_error", c_char_p, c_void_p)
pace_job_name = declare("pace_job_name", c_char_p, c_void_p)
pace_job_total_steps = declare("pace_job_total_steps", c_uint64, c_void_p)
pace_job_slots = declare("pace_job_slots", c_uint32, c_void_p)
pace_job_merges_slots = declare("pace_job_merges_slots", c_bool, c_void_p)
pace_job_describe = declare("pace_job_describe", c_int, c_void_p, c_int, c_char_p, c_char_p)
pace_job_is_leader = declare("pace_job_is_leader", c_bool, c_void_p)
pace_job_is_finished = declare("pace_job_is_finished", c_bool, c_void_p)
pace_job_set_lr = declare("pace_job_set_lr", c_int, c_void_p, c_double)
pace_job_log = declare("pace_job_log", c_int, c_void_p, c_char_p, c_double)
pace_job_stop = declare("pace_job_stop", c_int, c_void_p)
pace_job_pause = declare("pace_job_pause", c_int, c_void_p)
pace_job_fail = declare("pace_job_fail", c_int, c_void_p, c_char_p)
pace_job_must_finish = declare("pace_job_must_finish", c_int, c_void_p)
pace_job_interrupt = declare("pace_job_interrupt", None, c_void_p)
pace_job_preempt = declare("pace_job_preempt", None, c_void_p)
pace_gpu = declare("pace_gpu", c_int)
pace_job_set_gpu = declare("pace_job_set_gpu", c_int, c_void_p, c_int)
pace_job_set_stream = declare("pace_job_set_stream", c_int, c_void_p, c_void_p)
pace_segment_add = declare("pace_segment_add", c_int, c_void_p, c_char_p, c_int, c_int, c_uint32, c_void_p, POINTER(c_uint32))
pace_segment_freeze = declare("pace_segment_freeze", c_int, c_void_p, c_uint32)
pace_job_thaw = declare("pace_job_thaw", c_int, c_void_p)
pace_state_add = declare("pace_state_add", c_int, c_void_p, POINTER(Entry), POINTER(c_uint32))
pace_state_add_tensor = declare("pace_state_add_tensor", c_int, c_void_p, c_char_p, c_int, c_uint32, c_void_p, c_void_p)
pace_state_clear = declare("pace_state_clear", c_int, c_void_p)
pace_job_state_step = declare("pace_job_state_step", c_uint64, c_void_p)
pace_state_digest = declare("pace_state_digest", c_int, c_void_p, POINTER(c_uint64))
pace_incoming_entry = declare("pace_incoming_entry", c_int, c_void_p, c_uint32, POINTER(Entry))
pace_incoming_read = declare("pace_incoming_read", c_int, c_void_p, c_uint32, c_void_p)
pace_incoming_refuse = declare("pace_incoming_refuse", c_int, c_void_p, c_char_p)
pace_next_step = declare("pace_next_step", c_int, c_void_p, POINTER(Step))
pace_next_batch = declare("pace_next_batch", c_int, c_void_p, POINTER(Batch))
pace_peek_batch = declare("pace_peek_batch", c_int, c_void_p, c_uint64, c_uint32, POINTER(Batch))
pace_peek_pass = declare("pace_peek_pass", c_int, c_void_p, c_uint64, c_uint32, POINTER(Batch))
pace_backward = declare("pace_backward", c_int, c_void_p, c_double, c_double)
pace_add = declare("pace_add", c_int, c_void_p, c_uint32, c_void_p)
pace_add_rows = declare("pace_add_rows", c_int, c_void_p, c_uint32, c_size_t, c_void_p, c_void_p)
pace_add_bytes = declare("pace_add_bytes", c_int, c_void_p, c_uint32, c_void_p, c_size_t)
pace_batch_retract = declare("pace_batch_retract", c_int, c_void_p)
pace_step_result = declare("pace_step_result", c_int, c_void_p, POINTER(Result))
pace_read = declare("pace_read", c_int, c_void_p, c_uint32, c_void_p, POINTER(c_bool))
pace_read_rows = declare("pace_read_rows", c_int, c_void_p, c_uint32, c_size_t, POINTER(c_uint64), c_void_p, POINTER(c_size_t))
pace_read_bytes = declare("pace_read_bytes", c_int, c_void_p, c_uint32, POINTER(c_uint32), POINTER(c_void_p), POINTER(c_size_t))
pace_job_leave = declare("pace_job_leave", c_int, c_void_p, c_bool)
pace_job_secure = declare("pace_job_secure", c_int, c_void_p)
pace_job_withhold = declare("pace_job_withhold", c_int, c_void_p)
pace_job_depart = declare("pace_job_depart", c_int, c_void_p)
pace_job_expect_overflows = declare("pace_job_expect_overflows", c_int, c_void_p)
pace_backward_on_gpu = declare("pace_backward_on_gpu", c_int, c_void_p, c_void_p, c_double)
pace_add_table = declare("pace_add_table", c_int, c_void_p, POINTER(Table))
pace_read_table = declare("pace_read_table", c_int, c_void_p, POINTER(Table))
pace_table_checksums = declare("pace_table_checksums", c_int, c_void_p, POINTER(Table), POINTER(c_uint64))
pace_buffers_keep = declare("pace_buffers_keep", c_int, c_void_p, POINTER(Table))
pace_buffers_add_changes = declare("pace_buffers_add_changes", c_int, c_void_p, POINTER(Table))
pace_buffers_restore = declare("pace_buffers_restore", c_int, c_void_p, POINTER(Table))
pace_job_lend = declare("pace_job_lend", c_int, c_void_p, c_size_t, POINTER(c_void_p))
pace_buffer_give_back = declare("pace_buffer_give_back", None, c_void_p)
pace_job_position = declare("pace_job_position", c_uint64, c_void_p)
pace_job_run_dry = declare("pace_job_run_dry", c_int, c_void_p)
pace_job_mark_size = declare("pace_job_mark_size", c_size_t, c_void_p)
pace_job_set_mark = declare("pace_job_set_mark", c_int, c_void_p, c_void_p)
pace_job_read_mark = declare("pace_job_read_mark", c_int, c_void_p, c_uint32, c_void_p)
pace_job_refuse = declare("pace_job_refuse", c_int, c_void_p, c_char_p)
pace_reader_locate = declare("pace_reader_locate", c_int, c_void_p, c_uint64, c_uint32, c_uint64, POINTER(Position))
pace_reader_shard = declare("pace_reader_shard", c_int, c_void_p, c_uint64, c_uint32, c_uint32, POINTER(Position))
pace_shard_report = declare("pace_shard_report", c_int, c_void_p, c_uint64, c_uint64, c_bool)
pace_reader_wanted = declare("pace_reader_wanted", c_int, c_void_p, POINTER(Position))
pace_job_is_async = declare("pace_job_is_async", c_bool, c_void_p)
pace_optimizer_set = declare("pace_optimizer_set", c_int, c_void_p, c_uint32, POINTER(Optimizer))
pace_parameter_set = declare("pace_parameter_set", c_int, c_void_p, c_uint32, POINTER(Parameter))
pace_write = declare("pace_write", c_int, c_void_p, c_uint32, c_void_p)
pace_write_rows = declare("pace_write_rows", c_int, c_void_p, c_uint32, c_size_t, c_void_p, c_void_p)
pace_update = declare("pace_update", c_int, c_void_p)
pace_lr_polynomial = declare("pace_lr_polynomial", c_double, c_uint64, c_uint64, c_double, c_double, c_double)
pace_lr_cosine = declare("pace_lr_cosine", c_double, c_uint64, c_uint64, c_double, c_double)
pace_lr_piecewise = declare("pace_lr_piecewise", c_double, c_uint64, c_size_t, c_void_p, c_void_p)
pace_lr_warmup = declare("pace_lr_warmup", c_double, c_uint64, c_uint64, c_double)
pace_job_local_steps = declare("pace_job_local_steps", c_uint32, c_void_p)
pace_merge = declare("pace_merge", c_int, c_void_p)
pace_job_note_edit = declare("pace_job_note_edit", c_int, c_void_p)
pace_map_begin = declare("pace_map_begin", c_int, c_void_p, c_uint32)
pace_map_begin_named = declare("pace_map_begin_named", c_int, c_void_p, c_char_p, c_uint32, c_bool)
pace_map_next = declare("pace_map_next", c_int, c_void_p, POINTER(c_uint32))
pace_map_put = declare("pace_map_put", c_int, c_void_p, c_void_p, c_size_t)
pace_map_get = declare("pace_map_get", c_int, c_void_p, c_uint32, POINTER(c_void_p), POINTER(c_size_t))
pace_object_put = declare("pace_object_put", c_int, c_void_p, c_uint64, c_void_p, c_size_t, POINTER(c_uint64))
pace_object_get = declare("pace_object_get", c_int, c_void_p, c_void_p, POINTER(c_void_p), POINTER(c_size_t))
pace_group_new = declare("pace_group_new", c_int, POINTER(c_void_p))
pace_group_subset = declare("pace_group_subset", c_int, c_void_p, c_void_p, c_uint32, POINTER(c_void_p))
pace_group_free = declare("pace_group_free", None, c_void_p)
pace_group_abort = declare("pace_group_abort", None, c_void_p, c_char_p)
pace_group_error = declare("pace_group_error", c_char_p, c_void_p)
pace_group_rank = declare("pace_group_rank", c_uint32, c_void_p)
pace_group_size = declare("pace_group_size", c_uint32, c_void_p)
pace_group_set_wait_ms = declare("pace_group_set_wait_ms", None, c_void_p, c_uint32)
pace_group_set_gpu = declare("pace_group_set_gpu", c_int, c_void_p, c_int)
pace_group_set_stream = declare("pace_group_set_stream", None, c_void_p, c_void_p)
pace_allreduce = declare("pace_allreduce", c_int, c_void_p, c_void_p, c_void_p, c_size_t, c_int, c_int, POINTER(c_void_p))
pace_reduce = declare("pace_reduce", c_int, c_void_p, c_void_p, c_void_p, c_size_t, c_int, c_int, c_uint32, POINTER(c_void_p))
pace_reduce_scatter = declare("pace_reduce_scatter", c_int, c_void_p, c_void_p, c_void_p, c_size_t, c_int, c_int, POINTER(c_void_p))
pace_broadcast = declare("pace_broadcast", c_int, c_void_p, c_void_p, c_size_t, c_int, c_uint32, POINTER(c_void_p))
pace_allgather = declare("pace_allgather", c_int, c_void_p, c_void_p, c_void_p, c_size_t, c_int, POINTER(c_void_p))
pace_gather = declare("pace_gather", c_int, c_void_p, c_void_p, c_void_p, c_size_t, c_int, c_uint32, POINTER(c_void_p))
pace_scatter = declare("pace_scatter", c_int, c_void_p, c_void_p, c_void_p, c_size_t, c_int, c_uint32, POINTER(c_void_p))
pace_alltoall = declare("pace_alltoall", c_int, c_void_p, c_void_p, c_void_p, c_size_t, c_int, POINTER(c_void_p))
pace_alltoallv = declare("pace_alltoallv", c_int, c_void_p, c_void_p, c_void_p, c_void_p, c_void_p, c_int, POINTER(c_void_p))
pace_barrier = declare("pace_barrier", c_int, c_void_p, POINTER(c_void_p))
pace_send = declare("pace_send", c_int, c_void_p, c_void_p, c_size_t, c_int, c_uint32, c_uint32, POINTER(c_void_p))
pace_receive = declare("pace_receive", c_int, c_void_p, c_void_p, c_size_t, c_int, c_uint32, c_uint32, POINTER(c_void_p))
pace_task_wait = declare("pace_task_wait", c_int, c_void_p, c_int)
pace_task_error = declare("pace_task_error", c_char_p, c_void_p)
pace_task_data = declare("pace_task_data", c_void_p, c_void_p)
pace_task_source = declare("pace_task_source", c_uint32, c_void_p)
pace_task_free = declare("pace_task_free", None, c_void_p)
pace_buffer_new = declare("pace_buffer_new", c_int, c_void_p, c_size_t, POINTER(c_void_p))
pace_buffer_data = declare("pace_buffer_data", c_void_p, c_void_p)
pace_buffer_free = declare("pace_buffer_free", None, c_void_p)
