"""Times a sum between two nodes with no key, with --plain-bulk and encrypted, in turns."""

import functools
import re
import subprocess
from argparse import Namespace

import sums
from command import make_parser
from launchers import Layout
from trial import Trial


def start(keyed: bool, flags: list[str], trial: Trial, options: Namespace, layout: Layout) -> None:
    paceline, folder = options.build / "paceline", trial.folder
    subprocess.run([paceline, "keygen", folder / "key"], check=True, capture_output=True)
    key = ["--key", folder / "key"] if keyed else []
    job = ["--dir", folder / "job", "--listen", "127.0.0.1:0", "--min-nodes", layout.nodes]
    trial.start(paceline, "coord", *job, "--max-restarts", 0, *key, *flags)
    found = trial.wait_for(
        lambda: re.search(r"listening on (\S+)\n", trial.output()), "it listened"
    )
    place = ["--coord", found[1], "--pool", folder / "nodes", *key]
    for _ in range(layout.nodes):
        trial.start(paceline, "node", *place, "--", options.build / "sum-paceline", *options.sizes)


def main() -> None:
    parser = make_parser("keys", __doc__, runs=5)
    parser.add_argument("--sizes", type=int, nargs="+", default=sums.SIZES, metavar="BYTES")
    ways: dict[str, sums.Start] = {
        "No key": functools.partial(start, False, []),
        "`--plain-bulk`": functools.partial(start, True, ["--plain-bulk"]),
        "Encrypted": functools.partial(start, True, []),
    }
    sums.compare(ways, parser.parse_args(), Layout(2, 1), "No key")


if __name__ == "__main__":
    main()
