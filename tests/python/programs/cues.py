"""How a test steers these programs: as tests/programs/script.h says."""

import json
import os
import signal
import time
from pathlib import Path

WORKER = os.environ.get("PACELINE_WORKER", "solo")


def setting(name, otherwise=None):
    return os.environ.get(f"TEST_{name.upper()}", otherwise)


def path(name):
    return Path(setting("dir", "/nonexistent")) / name


def cue(name, number):
    """True once for each worker that the setting names at this step."""
    workers, _, at = setting(name, ":").rpartition(":")
    named = at == str(number) and (workers == "*" or WORKER in workers.split(","))
    if not named or path(f"{name}-{WORKER}").exists():
        return False
    path(f"{name}-{WORKER}").touch()
    return True


def die_on_cue(name, number):
    if cue(name, number):
        path("died-at").write_text(str(time.time()))
        os.kill(os.getpid(), signal.SIGKILL)


def note(name, text):
    with path(name).open("a") as file:
        print(text, file=file)


def await_file(name):
    while not path(name).exists():
        time.sleep(0.01)


def hold_on_cue(step):
    if str(step) in setting("hold_at", "").split(","):
        path(f"held-{WORKER}-{step}").touch()
        await_file(f"release-{step}")


def dawdle():
    if path("slow").exists():
        time.sleep(0.03)


def write_final(**values):
    path(f"final-{WORKER}").write_text(json.dumps(values))
