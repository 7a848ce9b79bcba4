"""What numba lacks for fast kernels: pointer arithmetic, vectors of eight floats, and atomics.

All of it is portable LLVM IR, which becomes AVX2 or NEON on the machine that compiles it.
"""

import operator
from collections.abc import Callable
from typing import Annotated, Any

import numba
import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import ConcreteTemplate, infer_global
from numba.extending import lower_builtin, models, register_model

LANES = 8
F32 = Annotated[Any, types.CPointer(types.float32)]
I32 = Annotated[Any, types.CPointer(types.int32)]
I64 = Annotated[Any, types.CPointer(types.int64)]
U8 = Annotated[Any, types.CPointer(types.uint8)]
Vector = Any
f32: Any = np.float32

# The loops here are unrolled and vectorised by hand where it pays. LLVM's own unrolling only slows compilation.
for _option in ("-unroll-runtime=false", "-unroll-allow-partial=false", "-force-vector-interleave=1"):
    binding.set_option("", _option)
_OPTIONS = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True, "_nrt": False}
jit: Callable[[Any], Any] = numba.njit(**_OPTIONS)
inline: Callable[[Any], Any] = numba.njit(forceinline=True, **_OPTIONS)

_float, _i8, _i16, _i32, _i64 = ir.FloatType(), *map(ir.IntType, (8, 16, 32, 64))
_VECTOR = ir.VectorType(_float, LANES)
_floats, _ints, _longs, _bytes = (kind.__metadata__[0] for kind in (F32, I32, I64, U8))


class _VectorType(types.Type):
    pass


register_model(_VectorType)(lambda manager, kind: models.PrimitiveModel(manager, kind, _VECTOR))
_vector = _VectorType("float32x8")


def _primitive(signature: Any, *operators: Any) -> Callable[[Any], Any]:
    """Make a function that emits IR callable from compiled code, without its builder argument."""

    def define(emit: Any) -> Any:
        for key in operators or (emit,):
            template = type("Template", (ConcreteTemplate,), {"key": key, "cases": [signature]})
            infer_global(key, types.Function(template))
            lower_builtin(key, *signature.args)(lambda context, builder, _, args: emit(builder, *args))
        return emit

    return define


def _call(b: Any, name: str, result: Any, *args: Any) -> Any:
    kind = ir.FunctionType(result, [arg.type for arg in args])
    return b.call(cgutils.get_or_insert_function(b.module, kind, name), args)


def _pick(b: Any, x: Any, y: Any, lanes: Any) -> Any:
    return b.shuffle_vector(x, y, ir.Constant(ir.VectorType(_i32, len(lanes)), list(lanes)))


def _load(b: Any, pointer: Any, element: Any, count: int) -> Any:
    kind = ir.VectorType(element, count)
    return b.load(b.bitcast(pointer, kind.as_pointer()), align=1, typ=kind)


def _store(b: Any, pointer: Any, value: Any) -> None:
    b.store(value, b.bitcast(pointer, value.type.as_pointer()), align=1)


def _repeat(b: Any, value: Any, count: int) -> Any:
    one = b.insert_element(ir.Constant(ir.VectorType(value.type, 1), None), value, _i32(0))
    return _pick(b, one, one, [0] * count)


for _kind in (_floats, _ints, _longs, _bytes):
    _primitive(_kind(_kind, types.int64), operator.add)(lambda b, pointer, offset: b.gep(pointer, [offset]))
for _name, _operators in {
    "fadd": (operator.add, operator.iadd),
    "fsub": (operator.sub,),
    "fmul": (operator.mul, operator.imul),
    "fdiv": (operator.truediv,),
}.items():
    _primitive(_vector(_vector, _vector), *_operators)(lambda b, x, y, name=_name: getattr(b, name)(x, y))

as_floats = _primitive(_floats(_bytes))(lambda b, pointer: b.bitcast(pointer, _float.as_pointer()))
as_longs = _primitive(_longs(_floats))(lambda b, pointer: b.bitcast(pointer, _i64.as_pointer()))
at_address = _primitive(_floats(types.int64))(lambda b, address: b.inttoptr(address, _float.as_pointer()))
bits_of = _primitive(types.int32(types.float32))(lambda b, x: b.bitcast(x, _i32))
from_bits = _primitive(types.float32(types.int64))(lambda b, x: b.bitcast(b.trunc(x, _i32), _float))
nearest = _primitive(types.float32(types.float32))(lambda b, x: _call(b, "llvm.rint.f32", _float, x))

load = _primitive(_vector(_floats))(lambda b, pointer: _load(b, pointer, _float, LANES))
store = _primitive(types.void(_floats, _vector))(_store)
splat = _primitive(_vector(types.float32))(lambda b, x: _repeat(b, x, LANES))
fma = _primitive(_vector(_vector, _vector, _vector))(lambda b, *xyz: _call(b, "llvm.fmuladd.v8f32", _VECTOR, *xyz))
# A NaN in the first operand comes through both.
larger = _primitive(_vector(_vector, _vector))(lambda b, x, y: b.select(b.fcmp_ordered(">", y, x), y, x))
smaller = _primitive(_vector(_vector, _vector))(lambda b, x, y: b.select(b.fcmp_ordered("<", y, x), y, x))


@_primitive(types.float32(_vector))
def total(b: Any, x: Any) -> Any:
    for half in (4, 2, 1):
        x = b.fadd(_pick(b, x, x, range(half)), _pick(b, x, x, range(half, 2 * half)))
    return b.extract_element(x, _i32(0))


@_primitive(types.void(_floats, types.UniTuple(_vector, 4)))
def add_totals(b: Any, pointer: Any, four: Any) -> None:
    """Add each of four vectors' totals to four adjacent floats."""

    def pairs(x: Any, y: Any) -> Any:
        return b.fadd(_pick(b, x, y, [0, 2, 8, 10, 4, 6, 12, 14]), _pick(b, x, y, [1, 3, 9, 11, 5, 7, 13, 15]))

    x = [b.extract_value(four, index) for index in range(4)]
    sums = pairs(pairs(x[0], x[1]), pairs(x[2], x[3]))
    sums = b.fadd(_pick(b, sums, sums, range(4)), _pick(b, sums, sums, range(4, 8)))
    _store(b, pointer, b.fadd(_load(b, pointer, _float, 4), sums))


@_primitive(_vector(_vector))
def _power_of_two(b: Any, biased: Any) -> Any:
    """2^(n - 127), for n in the low bits of `biased`."""
    kind = ir.VectorType(_i32, LANES)
    return b.bitcast(b.shl(b.bitcast(biased, kind), kind([23] * LANES)), _VECTOR)


@inline
def exp(x: Vector) -> Vector:
    """Within 2 ulp, and 0 below -88."""
    x = smaller(larger(x, splat(f32(-88))), splat(f32(88)))
    rounder = splat(f32(1.5 * 2**23 + 127))  # adding it leaves an integer in the mantissa's low bits
    biased = fma(x, splat(f32(1.4426950408889634)), rounder)
    n = biased - rounder
    r = fma(n, splat(f32(2.1219444005469057e-4)), fma(n, splat(f32(-0.693359375)), x))
    series = splat(f32(1 / 5040))
    for coefficient in (1 / 720, 1 / 120, 1 / 24, 1 / 6, 1 / 2, 1.0, 1.0):
        series = fma(series, r, splat(f32(coefficient)))
    return series * _power_of_two(biased)


# Each of these reads 16 numbers, as two vectors. FP8 and FP4 codes are moved into the bits of a float16,
# subnormals included, whose value is the code's divided by a power of two.
FP8_SHRINK, FP4_SHRINK = 2.0**8, 2.0**14
_SHORTS, _WIDE = ir.VectorType(_i16, 16), ir.VectorType(_float, 16)


_pair = types.UniTuple(_vector, 2)


def _split(b: Any, wide: Any) -> Any:
    return cgutils.pack_array(b, [_pick(b, wide, wide, range(first, first + LANES)) for first in (0, LANES)])


def _from_halves(b: Any, bits: Any, mask: int) -> Any:
    return _split(b, b.fpext(b.bitcast(b.and_(bits, _SHORTS([mask] * 16)), ir.VectorType(ir.HalfType(), 16)), _WIDE))


@_primitive(_pair(_bytes))
def load_fp8(b: Any, codes: Any) -> Any:
    return _from_halves(b, b.shl(b.sext(_load(b, codes, _i8, 16), _SHORTS), _SHORTS([7] * 16)), 0xBF80)


@_primitive(_pair(_bytes))
def load_fp4(b: Any, codes: Any) -> Any:
    packed = _load(b, codes, _i8, 8)
    twice = b.bitcast(_pick(b, packed, packed, [index // 4 for index in range(32)]), _SHORTS)
    on_top = b.mul(twice, _SHORTS([16, 1] * 8))
    return _from_halves(b, b.ashr(on_top, _SHORTS([3] * 16)), 0x8E00)


@_primitive(_pair(_bytes))
def load_bf16(b: Any, codes: Any) -> Any:
    kind = ir.VectorType(_i32, 16)
    return _split(b, b.bitcast(b.shl(b.zext(_load(b, codes, _i16, 16), kind), kind([16] * 16)), _WIDE))


@inline
def store_scaled(out: F32, pair: tuple[Vector, Vector], scale: float) -> None:
    store(out, pair[0] * splat(f32(scale)))
    store(out + LANES, pair[1] * splat(f32(scale)))


@_primitive(types.void(_bytes))
def prefetch(b: Any, pointer: Any) -> None:
    _call(b, "llvm.prefetch.p0", ir.VoidType(), pointer, _i32(0), _i32(2), _i32(1))


increment = _primitive(types.int64(_longs, types.int64))(lambda b, at, by: b.atomic_rmw("add", at, by, "acq_rel"))
observe = _primitive(types.int64(_longs))(lambda b, pointer: b.load_atomic(pointer, "acquire", 8, typ=_i64))
sleep_microseconds = _primitive(types.int32(types.int64))(lambda b, time: _call(b, "usleep", _i32, b.trunc(time, _i32)))


@_primitive(types.void(types.int64, types.int64, types.int64, _floats))
def call_task(b: Any, address: Any, task: Any, args: Any, scratch: Any) -> None:
    kind = ir.FunctionType(ir.VoidType(), [_i64, _i64.as_pointer(), _float.as_pointer()])
    b.call(b.inttoptr(address, kind.as_pointer()), [task, b.inttoptr(args, _i64.as_pointer()), scratch])
