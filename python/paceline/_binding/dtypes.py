"""The library's element types, by the names that NumPy, PyTorch and Paddle share."""

from paceline._binding.abi import Dtype

_TYPES = (
    ("float32", Dtype.F32, 4),
    ("float64", Dtype.F64, 8),
    ("float16", Dtype.F16, 2),
    ("bfloat16", Dtype.BF16, 2),
    ("int64", Dtype.I64, 8),
    ("int32", Dtype.I32, 4),
    ("int16", Dtype.I16, 2),
    ("int8", Dtype.I8, 1),
    ("uint64", Dtype.U64, 8),
    ("uint32", Dtype.U32, 4),
    ("uint16", Dtype.U16, 2),
    ("uint8", Dtype.U8, 1),
    ("bool", Dtype.BOOL, 1),
    ("float8_e4m3fn", Dtype.F8_E4M3, 1),
    ("float8_e5m2", Dtype.F8_E5M2, 1),
    ("float8_e4m3fnuz", Dtype.F8_E4M3FNUZ, 1),
    ("float8_e5m2fnuz", Dtype.F8_E5M2FNUZ, 1),
    ("float8_e8m0fnu", Dtype.F8_E8M0, 1),
    ("complex64", Dtype.C64, 8),
    ("complex128", Dtype.C128, 16),
)

CODES = {name: code.value for name, code, _ in _TYPES}
NAMES = {code.value: name for name, code, _ in _TYPES}
ITEM_SIZES = {name: size for name, _, size in _TYPES}

# These are the types that a gradient may have.
FLOATS = ("float32", "float64", "float16", "bfloat16")

# A complex gradient is summed as pairs of these.
PARTS_OF_COMPLEX = {"complex64": "float32", "complex128": "float64"}
