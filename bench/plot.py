"""Curves over time, as an SVG file."""

import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 900, 320, 64, 884, 40, 280
COLOURS = ["#2160c4", "#d9822b", "#5f6b7a"]

Points = Sequence[tuple[float, float]]


def write_plot(path: Path, curves: Mapping[str, Sequence[float]], kills: Iterable[int]) -> None:
    """Each curve has one value for each second."""
    points = {name: [(at + 0.5, e) for at, e in enumerate(its)] for name, its in curves.items()}
    _write(path, "Samples a second. A worker is killed at each red line.", points, kills, 60)


def write_losses(path: Path, curves: Mapping[str, Points]) -> None:
    _write(path, "Held-out loss, at 50 Mbit/s and 100 ms of round trip.", curves, [], 20)


def _write(
    path: Path, title: str, curves: Mapping[str, Points], kills: Iterable[int], tick: int
) -> None:
    seconds = math.ceil(max(its[-1][0] for its in curves.values()))
    highest = max(value for its in curves.values() for _, value in its)
    grid = 10 ** math.floor(math.log10(highest)) / (2 if str(highest)[0] in "123" else 1)
    lines = math.ceil(highest / grid)

    def x(second: float) -> str:
        return f"{LEFT + (RIGHT - LEFT) * second / seconds:.1f}"

    def y(value: float) -> str:
        return f"{BOTTOM - (BOTTOM - TOP) * value / (lines * grid):.1f}"

    parts = [f'<rect width="{WIDTH}" height="{HEIGHT}" fill="white"/>']
    parts += [f'<text x="8" y="22">{title}</text>']
    for value in (line * grid for line in range(lines + 1)):
        parts += [f'<path d="M{LEFT} {y(value)}H{RIGHT}" stroke="#ddd"/>']
        parts += [f'<text x="{LEFT - 6}" y="{y(value)}" dy="4" text-anchor="end">{value:,g}</text>']
    for second in kills:
        parts += [f'<path d="M{x(second)} {TOP}V{BOTTOM}" stroke="#f0b4b4"/>']
    for second in range(0, seconds, tick):
        parts += [f'<text x="{x(second)}" y="{BOTTOM + 22}" text-anchor="middle">{second} s</text>']
    for index, (name, values) in enumerate(curves.items()):
        points = " ".join(f"{x(at)},{y(value)}" for at, value in values)
        stroke = f'stroke="{COLOURS[index]}" stroke-width="1.6"'
        parts += [f'<polyline points="{points}" fill="none" {stroke}/>']
        place = f'x="{RIGHT - 90 * (len(curves) - index)}" y="22"'
        parts += [f'<text {place} fill="{COLOURS[index]}" font-weight="bold">{name}</text>']
    size = f'viewBox="0 0 {WIDTH} {HEIGHT}" font-family="sans-serif" font-size="13"'
    path.write_text(
        "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size}>', *parts, "</svg>\n"])
    )
