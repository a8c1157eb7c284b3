"""The worker's side of `paceline stack`.

The node sends SIGURG to whoever has locked the file. faulthandler answers from the signal handler,
so it works while the interpreter is stuck in C or waits for its lock.
"""

import contextlib
import faulthandler
import fcntl
import os
import signal


def enable_stack_dumps() -> None:
    path = os.environ.get("PACELINE_STACK")
    if not path or signal.getsignal(signal.SIGURG) is not signal.SIG_DFL:
        return
    with contextlib.suppress(OSError), contextlib.ExitStack() as undo:
        file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        undo.callback(os.close, file)
        # The worker's own children come later, and find the lock taken.
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        faulthandler.register(signal.SIGURG, file, all_threads=True)
        undo.pop_all()
