"""Times a sum between two nodes with no key, with --plain-bulk and encrypted, in turns."""

import argparse
import contextlib
import subprocess
import sys
import tempfile
from pathlib import Path

from sums import KIB, MIB, Timings, size_name, summary

SIZES = [KIB, 64 * KIB, MIB, 16 * MIB, 128 * MIB]
WAYS = {"No key": (False, []), "`--plain-bulk`": (True, ["--plain-bulk"]), "Encrypted": (True, [])}


def start(stack: contextlib.ExitStack, *words: object) -> subprocess.Popen[str]:
    process = subprocess.Popen(
        [str(word) for word in words], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )
    stack.enter_context(process)
    stack.callback(process.kill)
    return process


def time_sums(build: Path, keyed: bool, flags: list[str], sizes: list[int]) -> Timings:
    paceline = build / "paceline"
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        subprocess.run([paceline, "keygen", f"{folder}/key"], check=True, capture_output=True)
        key = ["--key", f"{folder}/key"] if keyed else []
        job = ["--dir", f"{folder}/job", "--listen", "127.0.0.1:0", "--min-nodes", "2"]
        coord = start(stack, paceline, "coord", *job, "--max-restarts", 0, *key, *flags)
        greeting = coord.stderr.readline() if coord.stderr else ""
        if "listening on " not in greeting:
            sys.exit(f"the coordinator did not start: {greeting}")
        address = greeting.split("listening on ")[1].split()[0]
        place = ["--coord", address, "--pool", f"{folder}/nodes", *key]
        program = [build / "sum-paceline", *sizes]
        nodes = [start(stack, paceline, "node", *place, "--", *program) for _ in range(2)]
        outputs = [node.communicate(timeout=900) for node in nodes]
        rows = [line.split() for out, _ in outputs for line in out.splitlines()]
        if any(node.returncode for node in nodes) or len(rows) != len(sizes):
            sys.exit("the sums failed:\n" + "".join(out + err for out, err in outputs))
    return {int(size): float(milliseconds) for size, milliseconds in rows}


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/bench keys", description=__doc__)
    parser.add_argument("--build", type=Path, required=True, help=argparse.SUPPRESS)
    parser.add_argument("--sizes", type=int, nargs="+", default=SIZES, metavar="BYTES")
    parser.add_argument("--runs", type=int, default=5, metavar="N")
    options = parser.parse_args()
    runs: dict[str, list[Timings]] = {way: [] for way in WAYS}
    for _ in range(options.runs):
        for way, (keyed, flags) in WAYS.items():
            runs[way].append(time_sums(options.build, keyed, flags, options.sizes))
    print(f"Median of {options.runs} runs' medians, and their range. Every result is checked.\n")
    print("| Size |", *(f"{way}, ms |" for way in WAYS), "Encrypted speed, of `--plain-bulk`'s |")
    print("|---" * (len(WAYS) + 2) + "|")
    for size in options.sizes:
        medians, texts = zip(*(summary(runs[way], size) for way in WAYS), strict=True)
        print(f"| {size_name(size)} | {' | '.join(texts)} | {medians[1] / medians[2]:.2f}x |")


if __name__ == "__main__":
    main()
