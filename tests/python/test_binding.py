"""The generated binding, against the header, the C compiler and the library."""

import ctypes
import enum
import re
import subprocess
import sys
from pathlib import Path

from harness import ROOT

import paceline
from paceline._binding import abi, dtypes
from paceline._binding.library import Struct

HEADER = ROOT / "worker/paceline.h"
FUNCTIONS = {name for name in vars(abi) if name.startswith("pace_")}


def generate(folder, header):
    script, output = ROOT / "python/generate_abi.py", folder / "abi.py"
    subprocess.check_call([sys.executable, script, "--header", header, "--output", output])
    return output.read_text()


def test_the_binding_is_up_to_date(tmp_path):
    committed = (ROOT / "python/paceline/_binding/abi.py").read_text()
    assert committed == generate(tmp_path, HEADER), "run python/generate_abi.py"


def test_a_changed_signature_reaches_the_binding(tmp_path):
    header = tmp_path / "changed.h"
    header.write_text(HEADER.read_text().replace("double loss, double", "int64_t *loss, double"))
    wanted = 'declare("pace_backward", c_int, c_void_p, POINTER(c_int64), c_double)'
    assert wanted in generate(tmp_path, header)


def test_the_c_compiler_agrees_on_each_struct_and_constant():
    claims = []
    for struct in Struct.__subclasses__():
        name = "pace" + re.sub("([A-Z])", r"_\1", struct.__name__).lower()
        claims.append(f"sizeof({name}) == {struct().size}")
        for field, *_ in struct._fields_:
            place = getattr(struct, field)
            claims.append(f"offsetof({name}, {field}) == {place.offset}")
            claims.append(f"sizeof((({name} *)0)->{field}) == {place.size}")
    for name, value in vars(abi).items():
        if isinstance(value, int):
            claims.append(f"PACE_{name} == {value}")
        elif isinstance(value, enum.EnumMeta) and value is not enum.IntEnum:
            claims.append(f"sizeof(pace_{name.lower()}) == {ctypes.sizeof(ctypes.c_int)}")
            claims += [f"PACE_{member.name} == {member.value}" for member in value]
    assert {"PACE_GPU_FAILED == -6", "PACE_XOR == 7", "offsetof(pace_step, size) == 0"} < {*claims}
    source = "".join(f'_Static_assert({claim}, "{claim}");\n' for claim in claims)
    command = ["cc", "-fsyntax-only", "-include", HEADER, "-x", "c", "-"]
    subprocess.run(command, input=source, text=True, check=True)


def test_every_function_of_the_library_is_declared():
    library = Path(paceline.__file__).parent / "_native/libpaceline.so"
    symbols = subprocess.check_output(["nm", "-D", "--defined-only", library], text=True).split()
    assert {name for name in symbols if name.startswith("pace_")} == FUNCTIONS
    assert abi.pace_version().decode() == abi.VERSION == paceline.__version__


def test_a_struct_starts_as_its_init_macro_does():
    optimizer = abi.Optimizer(beta1=0.5)
    assert (optimizer.beta1, optimizer.beta2, optimizer.lr) == (0.5, 0.999, 0)


def test_every_element_type_has_a_name():
    assert dtypes.NAMES.keys() == set(abi.Dtype)
