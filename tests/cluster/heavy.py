"""heavy.py LIBRARY STATE_BYTES GRADIENT_BYTES SLOT_MS: a worker with a state of any size.

Each process begins with random bytes of its own, so only a transfer makes two states equal.
After its first step it writes a digest of the state, which no step changes.
"""

import hashlib
import os
import sys
import time
from ctypes import CDLL, byref, c_char_p, c_double, c_uint64, c_void_p, create_string_buffer
from pathlib import Path
from struct import pack

OK, END = 0, 1
GRADIENT, F32, U8 = 0, 0, 11
SLOTS = 4
# The sizes of pace_options, pace_step and pace_batch.
OPTIONS, STEP, BATCH = 56, 48, 40


def sized(size, layout="", *fields):
    return create_string_buffer(pack(f"N{layout}", size, *fields), size)


def main(library, state_bytes, gradient_bytes, slot_ms):
    pace = CDLL(library)
    pace.pace_job_error.restype = pace.pace_job_name.restype = c_char_p
    state = create_string_buffer(os.urandom(state_bytes), state_bytes)
    gradient = create_string_buffer(gradient_bytes)
    job, step, batch = c_void_p(), sized(STEP), sized(BATCH)
    pace.pace_job_new(sized(OPTIONS, "QIIQQ", SLOTS, SLOTS, 1, 0, 10**6), byref(job))
    floats = byref(c_uint64(gradient_bytes // 4))
    pace.pace_segment_add(job, b"gradient", GRADIENT, F32, 1, floats, None)
    pace.pace_state_add_tensor(job, b"model/bytes", U8, 1, byref(c_uint64(state_bytes)), state)
    digest = Path(os.environ["TEST_DIR"], f"digest-{pace.pace_job_name(job).decode()}")
    while (status := pace.pace_next_step(job, step)) == OK:
        while pace.pace_next_batch(job, batch) == OK:
            time.sleep(slot_ms / 1000)
            pace.pace_backward(job, c_double(1), c_double(1))
            pace.pace_add(job, 0, gradient)
        if not digest.exists():
            digest.write_text(hashlib.sha256(state).hexdigest())
    if status != END:
        sys.exit(pace.pace_job_error(job).decode())
    pace.pace_job_free(job)


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
