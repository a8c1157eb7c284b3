"""Removes each of the protocol's rules in turn, and sees the simulator fail.

    check.py BUILD [RULE...]

A RULE is a number or letter of mutants.py, a scenario's name, or `scenarios` for all of those.
A mutant is the simulator linked with edited copies of a few files, in a temporary folder. The
sources and the build stay as they are.
"""

import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from mutants import BY_SCENARIO, BY_SEEDS

ROOT = Path(__file__).resolve().parents[2]
SEEDS, FIRST_SEEDS = 3000, {"A": 1_000_001, "L": 2_000_001}
SCENARIO_SEEDS = 5


class Mutant(NamedTuple):
    rule: str  # Or the scenario.
    title: str
    edits: list[tuple[str, str, str]]
    arguments: list[object]  # For the simulator.
    cpu_seconds: int


def list_mutants():
    for title, edits in BY_SEEDS.items():
        yield Mutant(title[0], f"rule {title}", edits, [FIRST_SEEDS.get(title[0], 1), SEEDS], 1800)
    for scenario, mutants in BY_SCENARIO.items():
        for title, edits in mutants.items():
            yield Mutant(scenario, f"{scenario}: {title}", edits, [scenario, 1, SCENARIO_SEEDS], 20)


def edit(text, old, new):
    edited, count = re.subn(r"\s+".join(map(re.escape, old.split())), lambda _: new, text)
    assert count == 1, f"the code has changed: {count} places match `{old}`"
    return edited


def compile_mutant(build, folder, edits):
    """Returns the objects. The linker takes them in place of those in the libraries."""
    commands = json.loads((build / "compile_commands.json").read_text())
    objects = []
    for name in dict.fromkeys(name for name, _, _ in edits):
        text = (ROOT / name).read_text()
        for _, old, new in (one for one in edits if one[0] == name):
            text = edit(text, old, new)
        source = folder / name.replace("/", "-")
        source.write_text(text)
        command = next(entry["command"] for entry in commands if entry["file"] == str(ROOT / name))
        words = shlex.split(command)
        objects.append(source.with_suffix(".o"))
        flags = words[: words.index("-o")]
        subprocess.run([*flags, "-w", "-c", source, "-o", objects[-1]], check=True)
    return objects


def link_mutant(build, folder, objects):
    steps = subprocess.check_output(["ninja", "-t", "commands", "simulator"], cwd=build, text=True)
    words = [word for word in shlex.split(steps.splitlines()[-1]) if word not in (":", "&&")]
    at = words.index("-o")
    words[at : at + 2] = [*objects, "-o", folder / "mutant"]
    subprocess.run(words, cwd=build, check=True)
    return folder / "mutant"


def is_caught(build, mutant):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        program = link_mutant(build, folder, compile_mutant(build, folder, mutant.edits))
        # A mutant can spin while the simulator's clock stands still.
        command = ["prlimit", f"--cpu={mutant.cpu_seconds}", program, *map(str, mutant.arguments)]
        run = subprocess.run(command, capture_output=True, text=True)
    # A crash is not the simulator's finding, and nor is a scenario that has missed its moment.
    found = re.search(r"[\d.]+  (.*)\nFAILED. Replay it with: simulator .*?(\d+)$", run.stdout)
    caught = found is not None and not found[1].startswith("the scenario never reached")
    verdict = f"seed {found[2]}: {found[1]}" if found else f"exit {run.returncode}"
    print(f"{mutant.title}\n    {'' if caught else 'NOT CAUGHT: '}{verdict}", flush=True)
    return caught


def main(build, *rules):
    mutants = list(list_mutants())
    # Every edit must still fit, also those that only the long tests run.
    for mutant in mutants:
        for name, old, new in mutant.edits:
            edit((ROOT / name).read_text(), old, new)
    wanted = {one for rule in rules for one in (BY_SCENARIO if rule == "scenarios" else [rule])}
    if unknown := wanted - {mutant.rule for mutant in mutants}:
        sys.exit(f"no mutant is for {', '.join(sorted(unknown))}")
    chosen = [mutant for mutant in mutants if not wanted or mutant.rule in wanted]
    with ThreadPoolExecutor(min(2, len(os.sched_getaffinity(0)))) as pool:
        caught = list(pool.map(lambda mutant: is_caught(Path(build).resolve(), mutant), chosen))
    return 0 if all(caught) else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
