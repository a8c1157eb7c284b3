"""The check of the folders' layers finds each kind of fault that it is there for."""

import importlib.util
import shutil

from harness import ROOT

spec = importlib.util.spec_from_file_location("structure", ROOT / "tests/structure/check.py")
check = importlib.util.module_from_spec(spec)
spec.loader.exec_module(check)

FAULTS = [
    ("broker/workers/session.c", '#include "broker/sync/step.h"', "which is not below it"),
    ("broker/sync/step.c", '#include "broker/ps/client.h"', "which is not below it"),
    ("coord/policy/balance.c", '#include "broker/event.h"', "which is not below it"),
    ("common/tensor/spec.c", "#include <time.h>", "is pure, but includes <time.h>"),
    ("worker/loop/loop.c", '#include "common/os/clock.h"', "is pure, but includes common/os"),
    ("checkpoint/store/save.c", "void f(void) { fopen(0, 0); }", "is pure, but calls fopen()"),
    ("broker/workers/session.h", "void step_take_results(struct broker *broker);", "declares"),
    ("broker/ps/pull.c", "void f(struct broker *b) { b->head = 0; }", "writes another folder's"),
]


def test_each_fault_is_found_and_nothing_else(tmp_path):
    for top in check.TOP_FOLDERS:
        shutil.copytree(ROOT / top, tmp_path / top)
    for name, line, _ in FAULTS:
        with (tmp_path / name).open("a") as file:
            print(line, file=file)
    problems = check.find_problems(tmp_path, (ROOT / "docs/architecture.md").read_text())
    for name, _, words in FAULTS:
        assert any(problem.startswith(name) and words in problem for problem in problems), name
    assert len(problems) == len(FAULTS)
