"""Holds the C code to the map of the folders in docs/architecture.md.

    check.py [MAP]

- A file includes only its own folder and lower layers. Of other top folders, it includes only those
  that are below its own.
- Only a folder that the map marks as I/O reaches for a socket, clock, thread or file.
- A header declares only functions of its own folder, so calls run the same way as includes.
- In a daemon, only the folder that declares a piece of state writes it.
"""

import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]
TOP_FOLDERS = {
    "common": 0,
    "gpu": 1,
    "worker": 2,
    "broker": 2,
    "coord": 2,
    "checkpoint": 2,
    "cli": 3,
}
DAEMONS = ("broker", "coord")

PURE_HEADERS = set(
    "ctype errno float immintrin inttypes jansson libgen limits math msgpack stdalign stdarg "
    "stdatomic stdbool stddef stdint stdio stdlib string sys/resource sys/uio utlist xxhash "
    "xxh_x86dispatch".split()
)
# What those headers offer that is I/O all the same.
IMPURE_CALLS = re.compile(
    r"(?<![\w.>])(v?printf|v?dprintf|puts|putchar|perror|f(re|d)?open|popen|tmpfile|remove|rename"
    r"|system|exit|getenv|setenv|mk\w*temp|realpath|s?rand(om)?|readv|writev"
    r"|json_(load|dump)_?f\w*)\("
)
# Containers, which belong to whoever has one.
CONTAINERS = {"pool", "reassembly"}


class Layer(NamedTuple):
    path: str  # A folder, or a module's path without its ending.
    height: int
    does_io: bool


def read_layers(page):
    rows = re.findall(r"^\| `([\w/]+?)(?:/|\.[ch])` \| (\d+) \|( I/O)? +\|", page, re.M)
    return {path: Layer(path, int(height), bool(io)) for path, height, io in rows}


def layer_of(layers, name):
    path = Path(name)
    return layers.get(str(path.with_suffix(""))) or layers.get(str(path.parent))


def without_prose(text):
    text = re.sub(r"__attribute__\(\(.*?\)\) ", "", text)
    return re.sub(r'/\*.*?\*/|(?<!#include )"(?:\\.|[^"\\\n])*"(?!\n)', "", text, flags=re.S)


def is_state_header(name):
    """It has only types, so that one struct can hold the state of every layer."""
    return name.startswith(DAEMONS) and name.endswith("/state.h")


def may_include(layers, name, included):
    own, other = layer_of(layers, name), layer_of(layers, included)
    top, other_top = name.partition("/")[0], included.partition("/")[0]
    if top != other_top:
        return TOP_FOLDERS[other_top] < TOP_FOLDERS[top]
    context = layers.get(f"{top}/context")
    if is_state_header(included):
        return is_state_header(name) or own.height >= context.height
    if is_state_header(name):
        return other.height < context.height
    return other == own or other.height < own.height


def check_includes(layers, name, code):
    pure = not layer_of(layers, name).does_io
    for included in re.findall(r'#include "(\w+/.+?)"', code):
        if layer_of(layers, included) is None or not may_include(layers, name, included):
            yield f"{name} includes {included}, which is not below it"
        elif pure and layer_of(layers, included).does_io and not is_seam(included):
            yield f"{name} is pure, but includes {included}"
    for header in re.findall(r"#include <(.+?)\.h>", code):
        if pure and header not in PURE_HEADERS:
            yield f"{name} is pure, but includes <{header}.h>"
    for call in IMPURE_CALLS.finditer(code) if pure else ():
        yield f"{name} is pure, but calls {call[1]}()"


def is_seam(included):
    """Memory is mapped in one place, and a GPU is reached through a table that tests replace."""
    return included.startswith("common/mem/") or included == "gpu/device.h"


def functions_in(code, ending):
    return re.findall(rf"^(?!static|typedef|#)\w[^;{{}}()=]*?(\w+)\([^;{{}}]*{ending}", code, re.M)


def check_declarations(layers, sources):
    homes = {}
    for name, code in sources.items():
        for function in functions_in(code, r"\)\n\{"):
            homes.setdefault(function, []).append(layer_of(layers, name))
    for name, code in sources.items():
        for function in functions_in(code, r"\);"):
            is_public = name == "worker/paceline.h"
            if is_state_header(name) or not (
                is_public or layer_of(layers, name) in homes.get(function, [layer_of(layers, name)])
            ):
                yield f"{name} declares {function}(), which is not of its folder"


def state_types(headers, daemon):
    """The structs that the daemon's own holds or points to. The rest are arguments and results."""
    bodies = dict(re.findall(r"^struct (\w+) \{(.*?)^\};", "\n".join(headers), re.S | re.M))
    found, waiting = set(), {daemon}
    while waiting := (waiting & bodies.keys()) - found - CONTAINERS:
        found |= waiting
        members = re.sub(r"\(.*?\);", "", "".join(bodies[each] for each in waiting), flags=re.S)
        waiting = set(re.findall(r"struct (\w+)", members))
    return found


def with_constant_members(code, owned_types):
    """A member of a type that has an owner of its own is left to that owner."""

    def member(match):
        indent, declaration = match.groups()
        if "(*" in declaration:
            return match[0]
        if "*" in declaration:
            return indent + re.sub(r"\*(?=\w)", "*const ", declaration)
        kind = re.match(r"struct (\w+)", declaration)
        return (
            match[0]
            if kind and kind[1] in owned_types | CONTAINERS
            else f"{indent}const {declaration}"
        )

    def struct(match):
        if match[1] not in owned_types:
            return match[0]
        return re.sub(r"^( +)(\w[^\n{}]*;)", member, match[0], flags=re.M)

    return re.sub(r"^struct (\w+) \{.*?^\};", struct, code, flags=re.S | re.M)


def check_writers(root, sources, folder):
    """Compiles a folder against headers in which the members of all other folders are constant."""
    top = folder.partition("/")[0]
    headers = {n: c for n, c in sources.items() if n.startswith(top) and n.endswith(".h")}
    owned = state_types([c for n, c in headers.items() if not n.endswith("/internal.h")], top)
    files = [n for n in sources if str(Path(n).parent) == folder and n.endswith(".c")]
    with tempfile.TemporaryDirectory() as shadow:
        for name in headers:
            if str(Path(name).parent) != folder:
                copy = Path(shadow, name)
                copy.parent.mkdir(parents=True, exist_ok=True)
                text = (root / name).read_text()
                copy.write_text(with_constant_members(text, owned))
        flags = ["-fsyntax-only", "-D_GNU_SOURCE", "-fno-caret-diagnostics", "-ferror-limit=0"]
        command = ["clang", *flags, "-I", shadow, "-I.", *files]
        output = subprocess.run(command, cwd=root, capture_output=True, text=True).stderr
    found = re.findall(r"^(\S+:\d+):\d+: (?:fatal )?(?:error|warning): (.*)", output, re.M)
    # A header's own inline functions are its folder's.
    return [f"{at} writes another folder's state: {why}" for at, why in found if shadow not in at]


def find_problems(root, page):
    layers = read_layers(page)
    paths = sorted(path for top in TOP_FOLDERS for path in (root / top).rglob("*.[ch]"))
    sources = {str(path.relative_to(root)): without_prose(path.read_text()) for path in paths}
    if unmapped := [name for name in sources if layer_of(layers, name) is None]:
        return [f"{name} is in no folder of the map" for name in unmapped]
    used = {layer_of(layers, name).path for name in sources}
    problems = [f"the map has {path}, which does not exist" for path in layers.keys() - used]
    for name, code in sources.items():
        problems += check_includes(layers, name, code)
    problems += check_declarations(layers, sources)
    pure = [name for name in sources if not layer_of(layers, name).does_io]
    folders = sorted({str(Path(name).parent) for name in pure if name.startswith(DAEMONS)})
    with ThreadPoolExecutor(2) as pool:
        for found in pool.map(lambda each: check_writers(root, sources, each), folders):
            problems += found
    return problems


if __name__ == "__main__":
    page = Path(sys.argv[1]) if len(sys.argv) > 1 else ROOT / "docs/architecture.md"
    sys.exit("\n".join(find_problems(ROOT, page.read_text())) or None)
