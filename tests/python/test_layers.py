"""The direction of imports inside the package."""

import ast
import subprocess
import sys

from harness import ROOT

PACKAGE = ROOT / "python/paceline"

# A subpackage or a module may import only from the rows below its own.
LAYERS = [
    ["transformers", "lightning"],
    ["_trainer", "_lightning"],
    ["_adapters"],
    ["__init__", "__main__", "torch", "paddle"],
    ["_api"],
    ["_guards"],
    ["_engine"],
    ["_ps"],
    ["_data"],
    ["_replica", "_script"],
    ["_frameworks", "_c10d"],
    ["_process"],
    ["_binding"],
    ["_errors"],
]
DEPTHS = {name: depth for depth, row in enumerate(LAYERS) for name in row}
FRAMEWORKS_OF = {part: {"torch"} for part in ("_c10d", "_adapters", "_lightning")}
FRAMEWORKS_OF["_trainer"] = {"torch", "transformers", "accelerate"}


def imports_of(path):
    """Yields dotted names, also of imports inside functions or under TYPE_CHECKING."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def sources():
    for path in PACKAGE.rglob("*.py"):
        yield path, path.relative_to(PACKAGE).with_suffix("").parts[0]


def test_imports_run_only_downwards():
    assert {part for _, part in sources()} == DEPTHS.keys()
    for path, part in sources():
        for name in imports_of(path):
            top, used, *_ = *name.split("."), "__init__"
            if top == "paceline" and used != part:
                assert DEPTHS.get(used, DEPTHS["__init__"]) > DEPTHS[part], f"{path} imports {name}"


def test_only_a_frameworks_own_files_import_it():
    for path, part in sources():
        allowed = FRAMEWORKS_OF.get(part, {path.stem.partition("_")[0]})
        used = {name.partition(".")[0] for name in imports_of(path)}
        assert (
            used & {"torch", "paddle", "transformers", "accelerate", "lightning"} <= allowed
        ), path


def test_pytorchs_plugin_loads_neither_the_library_nor_the_backend():
    script = "import sys, torch; print(*(m for m in sys.modules if m.startswith('paceline.')))"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    light = {"_errors", "_process", "_process.stack", "_c10d", "_c10d.rendezvous"}
    light |= {"_data", "_data.sharded_stream"}
    assert {name.removeprefix("paceline.") for name in loaded} == light
