"""Translates paceline.h into ctypes declarations. Run it after a change to the header:

    build/venv/bin/python python/generate_abi.py

The result is committed, so that installing and type-checking the package need no C parser.
tests/python/test_binding.py fails while it is out of date.
"""

import argparse
import re
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pycparser import CParser, c_ast, c_generator

ROOT = Path(__file__).resolve().parent.parent

_SCALARS = {name: f"c_{name}" for name in ("bool", "double", "int", "size_t")} | {
    f"{sign}int{bits}_t": f"c_{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)
}
# pycparser cannot read the system's headers, and needs to know only which names are types.
_STANDARD_NAMES = f"#define UINT32_MAX {2**32 - 1}\n" + "".join(
    f"typedef int {name};\n" for name in _SCALARS if name not in ("double", "int")
)

_TEMPLATE = '''\
"""paceline.h for ctypes. python/generate_abi.py writes this file, so do not edit it."""

# fmt: off
# ruff: noqa: E501, I001

from ctypes import {imports}
from enum import IntEnum

from paceline._binding.library import Struct, declare

{body}
'''


def _parse(header: str) -> list[Any]:
    """Macros come back as variables such as `int macro_PACE_ROOT = 0;`, with their expansions."""
    macros = re.findall(r"^#define (PACE_\w+)\s", header, re.M)
    source = _STANDARD_NAMES + re.sub(r"^#(include|pragma).*", "", header, flags=re.M)
    source += "".join(f"int macro_{name} = {name};\n" for name in macros)
    command = ["cc", "-E", "-P", "-std=c11", "-x", "c", "-"]
    expanded = subprocess.check_output(command, input=source, text=True)
    return [node for node in CParser().parse(expanded).ext if node.name not in _SCALARS]


def _class_name(c_name: str) -> str:
    return c_name.removeprefix("pace_").title().replace("_", "")


def _literal(node: Any) -> str:
    """The header's constants are spelled alike in C and in Python."""
    return str(c_generator.CGenerator().visit(node))


def _enumerators(enum: Any) -> Iterator[tuple[str, int]]:
    value = -1
    for each in enum.values.enumerators:
        value = value + 1 if each.value is None else int(_literal(each.value), 0)
        yield each.name.removeprefix("PACE_"), value


class _Translator:
    def __init__(self, nodes: list[Any]) -> None:
        self._macros = {n.name: n.init for n in nodes if n.name.startswith("macro_")}
        self._types = {"void": "None", **_SCALARS}
        self._constants: list[str] = []
        self._classes: list[str] = []
        self._functions: list[str] = []
        for node in nodes:
            self._add(node)

    def module(self) -> str:
        blocks = ["\n".join(self._constants), *self._classes, "\n".join(self._functions)]
        body = "\n\n\n".join(blocks)
        imports = sorted(set(re.findall(r"\b(?:c_\w+|POINTER)\b", body)))
        return _TEMPLATE.format(imports=", ".join(imports), body=body)

    def _add(self, node: Any) -> None:
        if node.name in self._macros:
            if not isinstance(node.init, c_ast.InitList):
                name = node.name.removeprefix("macro_PACE_")
                self._constants.append(f"{name} = {_literal(node.init)}")
        elif isinstance(node.type, c_ast.FuncDecl):
            self._add_function(node.name, node.type)
        elif isinstance(node.type.type, c_ast.Enum):
            self._add_enum(node.name, node.type.type)
        elif isinstance(node.type.type, c_ast.Struct):
            self._add_struct(node.name, node.type.type)
        else:
            raise NotImplementedError(f"{node.name} is a new kind of declaration; translate it")

    def _add_enum(self, name: str, enum: Any) -> None:
        self._types[name] = "c_int"
        lines = [f"{member} = {value}" for member, value in _enumerators(enum)]
        if name == "pace_status":
            # Every call is compared with these, and an enum's members are slower to look up.
            self._constants += lines
        else:
            self._add_class(f"{_class_name(name)}(IntEnum)", lines)

    def _add_struct(self, name: str, struct: Any) -> None:
        if struct.decls is None:
            self._types[name] = "None"  # A pointer to an opaque struct is then a void pointer.
            return
        self._types[name] = _class_name(name)
        fields = [f'    ("{field.name}", {self._type(field.type)}),' for field in struct.decls]
        lines = ["_fields_ = (", *fields, ")"]
        initializers = self._macros[f"macro_{name.upper()}_INIT"].exprs
        defaults = {each.name[0].name: _literal(each.expr) for each in initializers}
        del defaults["size"]
        if defaults:
            pairs = "".join(f'("{field}", {value}), ' for field, value in defaults.items())
            lines.append(f"_defaults_ = ({pairs.rstrip()})")
        self._add_class(f"{_class_name(name)}(Struct)", lines)

    def _add_class(self, heading: str, lines: list[str]) -> None:
        self._classes.append("\n    ".join([f"class {heading}:", *lines]))

    def _add_function(self, name: str, function: Any) -> None:
        parameters = [self._parameter_type(each.type) for each in function.args.params]
        types = [self._type(function.type), *([] if parameters == ["None"] else parameters)]
        self._functions.append(f'{name} = declare("{name}", {", ".join(types)})')

    def _parameter_type(self, node: Any) -> str:
        """An input array is a void pointer, so that a tensor's address passes without a cast."""
        if isinstance(node, c_ast.PtrDecl) and isinstance(node.type, c_ast.TypeDecl):
            is_input = "const" in node.type.quals
            if is_input and node.type.type.names[0] in _SCALARS:
                return "c_void_p"
        return self._type(node)

    def _type(self, node: Any) -> str:
        if isinstance(node, c_ast.ArrayDecl):
            return f"{self._type(node.type)} * {_literal(node.dim)}"
        if not isinstance(node, c_ast.PtrDecl):
            return self._types[" ".join(node.type.names)]
        if isinstance(node.type, c_ast.TypeDecl) and node.type.type.names == ["char"]:
            return "c_char_p"
        target = self._type(node.type)
        return "c_void_p" if target == "None" else f"POINTER({target})"


def main() -> None:
    parser = argparse.ArgumentParser(description="Translates paceline.h into ctypes declarations.")
    parser.add_argument("--header", type=Path, default=ROOT / "worker/paceline.h")
    parser.add_argument("--output", type=Path, default=ROOT / "python/paceline/_binding/abi.py")
    options = parser.parse_args()
    options.output.write_text(_Translator(_parse(options.header.read_text())).module())


if __name__ == "__main__":
    main()
