"""Becomes the `paceline` program that is inside the package."""

import os
import signal
import sys
from typing import NoReturn


def main() -> NoReturn:
    # Python ignores these, and a program inherits that.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    program = os.path.join(os.path.dirname(__file__), "_native", "paceline")
    os.execv(program, ["paceline", *sys.argv[1:]])


if __name__ == "__main__":
    main()
