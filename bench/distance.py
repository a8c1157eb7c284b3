"""Times a sum of 64 MiB on links of 1 Gbit/s with a long round trip, beside plain TCP and Gloo."""

import functools
import statistics
import sys
from argparse import Namespace

import launchers
import sums
from command import in_turns, make_parser, print_table, ratio, spread
from hosts import far_hosts
from launchers import HERE, Layout
from trial import Trial

SIZE, LINK, FLOW = 64 * sums.MIB, 1e9, 250e6


def plain_tcp(trial: Trial, options: Namespace, layout: Layout) -> None:
    launchers.unsupervised(trial, layout, [sys.executable, HERE / "tcp_stream.py", SIZE])


def few_of_gloo(trial: Trial, options: Namespace, layout: Layout) -> None:
    """Its sums take many seconds each."""
    trial.variables["SUM_ROUNDS"] = "3"
    sums.gloo(trial, options, layout)


def time_sum(start: sums.Start, options: Namespace, layout: Layout) -> float:
    return sums.time_sums(start, options, layout)[SIZE]


def measure(options: Namespace, round_trip_ms: float, flow: float) -> list[str]:
    starts: dict[str, sums.Start] = {"TCP": plain_tcp, "Gloo": few_of_gloo, "we": sums.own_buffers}
    with far_hosts(options.build, round_trip_ms, LINK, flow) as layout:
        timers = {
            name: functools.partial(time_sum, each, options, layout)
            for name, each in starts.items()
        }
        tcp, gloo, ours = in_turns(timers, options.runs).values()
    filled = 8000 * SIZE / LINK / statistics.median(ours)
    return [
        f"{round_trip_ms:g} ms" + (f", {flow / 1e6:g} Mbit/s for each flow" if flow < LINK else ""),
        *map(spread, (tcp, gloo, ours)),
        ratio(tcp, ours),
        ratio(gloo, ours),
        f"{filled:.0%}",
    ]


def main() -> None:
    parser = make_parser("distance", __doc__, runs=1)
    parser.add_argument("--round-trips", type=float, nargs="+", default=[50, 150], metavar="MS")
    options = parser.parse_args()
    options.sizes = [SIZE]
    heads = ["Round trip", "Plain TCP, ms", "Gloo, ms", "Paceline, ms"]
    print_table(
        [*heads, "Speed, of TCP's", "Of Gloo's", "Of the link's"],
        (measure(options, each, flow) for flow in (LINK, FLOW) for each in options.round_trips),
    )


if __name__ == "__main__":
    main()
