"""Every entry of the table of elementwise primitives, on both back ends.

Each test puts many functions in one kernel, since compiling is what takes the time.
"""

import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from jax import lax
from row_functions import CPU, approximates, on_cpu, on_gpu, with_kernels, with_xla

from jnorm._rows import graph, tracing
from jnorm._rows.elementwise import PRIMITIVES

SLOW = [pytest.mark.slow]
FLOATS = [
    on_cpu(np.float32, id="cpu-float32"),
    on_cpu(np.float64, id="cpu-float64"),
    on_gpu(np.float32, marks=SLOW),
]
FLOAT8 = jnp.float8_e4m3fn, jnp.float8_e5m2
INTEGERS = np.int8, np.uint8, np.int16, np.uint16, np.int32, np.uint32, np.int64, np.uint64
SPECIAL = [0.0, -0.0, 1, -1, 0.5, -0.5, 2, -2, 3, -3, 2.5, -2.5, np.inf, -np.inf, np.nan]


def by_double(function):
    return lambda x: function(x.astype(np.float64))


def erfc(x):
    # SciPy's own rounds x * x, which costs hundreds of ulps far out in the tail.
    tail = scipy.special.erfcx(abs(x).astype(np.float64)) * np.exp(-x * x)
    return np.where(x < 0, 2 - tail, tail)


# The reference in extended precision, and the largest error in units of `eps * |result|`.
UNARY = {
    "sqrt": (np.sqrt, 1),
    "rsqrt": (lambda x: 1 / np.sqrt(x), 2),
    "cbrt": (np.cbrt, 2),
    "exp": (np.exp, 2),
    "exp2": (np.exp2, 2),
    "expm1": (np.expm1, 4),
    "log": (np.log, 3),
    "log2": (np.log2, 3),
    "log1p": (np.log1p, 3),
    "logistic": (lambda x: 1 / (1 + np.exp(-x)), 3),
    "sinh": (np.sinh, 4),
    "cosh": (np.cosh, 4),
    "tanh": (np.tanh, 4),
    "asinh": (np.arcsinh, 4),
    "acosh": (np.arccosh, 4),
    "atanh": (np.arctanh, 4),
    "sin": (np.sin, 3),
    "cos": (np.cos, 3),
    "tan": (np.tan, 4),
    "asin": (np.arcsin, 3),
    "acos": (np.arccos, 3),
    "atan": (np.arctan, 3),
    "erf": (by_double(scipy.special.erf), 3),
    "erfc": (erfc, 6),
    "bessel_i0e": (by_double(scipy.special.i0e), 8),
    "bessel_i1e": (by_double(lambda x: np.copysign(scipy.special.i1e(x), x)), 12),
    "one_minus_square": (lambda x: (1 - x) * (1 + x), 2),
}
CONSTANT_EXPONENTS = 0.0, 2.0, -3.0, 0.5, -0.5, 1.5, 0.3


def as_rows(values, dtype, width=128):
    values = np.asarray(values).astype(dtype)
    return np.resize(values, (-(-values.size // width), width))


def floats(dtype, count=400):
    """Every size, the ranges where formulas change, and the neighbours of 1 and of k * pi / 2."""
    info = np.finfo(dtype)
    closest = 16367173 * 2.0**72 if dtype == np.float32 else 6381956970095103 * 2.0**797
    sizes = np.concatenate(
        [
            np.geomspace(4 * float(info.tiny), float(info.max) / 4, count),
            np.linspace(0, 1.1 * np.log(float(info.max)), count),
            np.linspace(0, 30, count),
            np.linspace(0, 2, count),
            1 + np.geomspace(info.eps, 0.5, 30) * np.resize([1, -1], 30),
            np.round(np.geomspace(1, 1e9, count // 2)) * np.pi / 2,
            [closest, info.max, np.log(float(info.max)) + 0.6],
        ]
    )
    return np.concatenate([SPECIAL, sizes, -sizes]).astype(dtype)


def assert_close(name, got, want, ulps, *args):
    """Also compares the signs of zeros. Results that are nearly subnormal may be flushed."""
    info = np.finfo(got.dtype)
    with np.errstate(all="ignore"):
        rounded = want.astype(got.dtype)
        is_right = abs(got - want) <= ulps * info.eps * abs(want) + 2 * info.tiny
    is_right = np.where(np.isfinite(rounded), is_right, got == rounded)
    is_right &= (want != 0) | (np.signbit(got) == np.signbit(want))
    wrong = ~np.where(np.isnan(want), np.isnan(got), is_right)
    assert not wrong.any(), (name, wrong.sum(), [x[wrong][:4] for x in (*args, got, rounded)])


def hardware_ulps(name, want):
    """A card's exp rounds its argument once more, and its log has an absolute error near 1."""
    with np.errstate(all="ignore"):
        size = abs(want).astype(np.float64)
        return 4 + np.nan_to_num(2 / size if name == "log" else abs(np.log(size)), posinf=0)


def assert_equals_xla(backend, fn, *arrays):
    """Bit for bit, except that one NaN is as good as another."""
    got, want = with_kernels(backend, fn, *arrays), with_xla(fn, *arrays)
    for name, expected in want.items():
        assert got[name].dtype == expected.dtype, name
        a, b = (x.view(f"u{x.itemsize}") for x in (got[name], expected))
        with np.errstate(all="ignore"):
            wrong = (a != b) & ~((got[name] != got[name]) & (expected != expected))
        assert not wrong.any(), (name, [x[wrong][:4] for x in (*arrays, got[name], expected)])


def all_pairs(values, dtype):
    return (as_rows(side, dtype) for side in np.meshgrid(values, values))


@pytest.mark.parametrize(("backend", "dtype"), FLOATS)
def test_functions_of_one_float_are_right_to_a_few_ulps(backend, dtype, x64):
    x = as_rows(floats(dtype), dtype)
    names = [name for name in UNARY if hasattr(lax, name)]
    got = with_kernels(backend, lambda row, x: {name: getattr(lax, name)(x) for name in names}, x)
    for name in names:
        reference, ulps = UNARY[name]
        with np.errstate(all="ignore"):
            want = reference(x.astype(np.longdouble))
        if name == "erfc" and dtype == np.float64:
            ulps = ulps + np.clip(x, 0, 30) ** 2 / 2048  # The reference rounds x * x too.
        if approximates(backend):
            ulps = ulps + hardware_ulps(name, want)
        assert_close(name, got[name], want, ulps, x)


@pytest.mark.parametrize(("backend", "dtype"), FLOATS)
def test_powers_angles_and_remainders(backend, dtype, x64):
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    bases = np.concatenate([rng.uniform(0.5, 2, 1000), abs(rng.choice(floats(dtype), 1000))])
    with np.errstate(all="ignore"):
        # These exponents spread the powers over the whole range, where errors are largest.
        exponents = rng.uniform(-1, 1, 2000) * np.log(float(info.max)) / np.log(bases)
    special_x, special_y = (x.ravel() for x in np.meshgrid(SPECIAL, [*SPECIAL, 1e30, -1e30]))
    x = as_rows([*special_x, *bases, *rng.choice(floats(dtype), 1000)], dtype)
    y = as_rows([*special_y, *exponents, *rng.choice(floats(dtype), 1000)], dtype)
    n = rng.integers(-20, 20, x.shape, np.int32)

    def fn(row, x, y, n):
        results = {"pow": lax.pow(x, y), "atan2": lax.atan2(x, y), "rem": lax.rem(x, y)}
        results |= {f"{y}": lax.pow(x, dtype(y)) for y in CONSTANT_EXPONENTS}
        if hasattr(lax, "atan2pi"):
            results["atan2pi"] = lax.atan2pi(x, y)
        return results | {"whole": lax.pow(x, n), "inverse": lax.integer_pow(x, -1)}

    got = with_kernels(backend, fn, x, y, n)
    a, b = x.astype(np.longdouble), y.astype(np.longdouble)
    with np.errstate(all="ignore"):
        want = {"pow": a**b, "atan2": np.arctan2(a, b), "rem": np.fmod(a, b), "whole": a**n}
        want |= {f"{y}": np.power(a, np.full_like(x, y)) for y in CONSTANT_EXPONENTS}
        want |= {"atan2pi": want["atan2"] / np.pi, "inverse": 1 / a}
    for name, result in got.items():
        ulps = 4 + hardware_ulps(name, want[name]) if approximates(backend) else 4
        assert_close(name, result, want[name], 0 if name == "rem" else ulps, x, y)


def test_small_constant_exponents_take_no_logarithm():
    def slopes(x):
        return [jax.jvp(lambda x, y=y: x**y, (x,), (x,)) for y in (2.0, 3.0, 0.5, -1.5)]

    nodes = graph.walk(jax.tree.leaves(tracing.trace_tree(slopes, (np.dtype(np.float32),))))
    assert {value.op for value in nodes} >= {"mul", "sqrt"}
    assert not any(map(graph.is_slow, nodes))


def exact_on_floats(row, x, y):
    results = {name: getattr(lax, name)(x) for name in ("neg", "abs", "sign", "floor", "ceil")}
    results |= {name: getattr(lax, name)(x, y) for name in ("add", "sub", "eq", "ne", "lt", "ge")}
    results |= {f"round {method}": lax.round(x, method) for method in lax.RoundingMethod}
    results |= {
        f"precision {bits}": lax.reduce_precision(x, *bits) for bits in [(5, 10), (8, 7), (4, 3)]
    }
    return results | {
        "square": lax.square(x),
        "power 0": lax.integer_pow(x, 0),
        "clamp": lax.clamp(x.dtype.type(-2), x, abs(y) + 1),
        "is_finite": lax.is_finite(x),
        "nextafter": lax.nextafter(x, y),
        "flags": ((x > 0) ^ (y <= 0)) | (~(x > y) & (y > 1)),
        "copysign": jnp.copysign(x, y),
    }


@pytest.mark.parametrize(
    ("backend", "dtype"),
    [
        *FLOATS,
        on_cpu(jnp.bfloat16, id="cpu-bfloat16"),
        on_cpu(np.float16, marks=SLOW, id="cpu-float16"),
        on_gpu(jnp.bfloat16, marks=SLOW, id="gpu-bfloat16"),
    ],
)
def test_exact_functions_of_floats_equal_xla(backend, dtype, x64):
    values = [*SPECIAL, 0.49999997, -0.3, 1.5, 0.7, 1.0625, 1.1875, 247.9, 1e-3, 2**23 + 1, 3e9]
    with np.errstate(over="ignore"):
        assert_equals_xla(backend, exact_on_floats, *all_pairs(values, dtype))


def on_integers(row, x, y):
    names = (
        *("add", "sub", "mul", "div", "rem", "max", "min", "lt", "ge"),
        *("bitwise_and", "bitwise_or", "bitwise_xor"),
        *("shift_left", "shift_right_logical", "shift_right_arithmetic"),
    )
    results = {name: getattr(lax, name)(x, y) for name in names}
    names = "neg", "sign", "bitwise_not", "population_count"
    results |= {name: getattr(lax, name)(x) for name in names}
    return results | {
        "abs": abs(x),
        "fifth power": lax.integer_pow(x, 5),
        "select_n": lax.select_n((y & 1) + (x & 1), x, y, ~x),
        "float": x.astype(np.float32),
        "bool": x.astype(bool),
        "int16": x.astype(np.int16),
        "uint32": x.astype(np.uint32),
    }


def integer_cases():
    for dtype in INTEGERS:
        marks, name = () if dtype in (np.int8, np.uint32) else SLOW, dtype.__name__
        yield on_cpu(dtype, marks=marks, id=f"cpu-{name}")
        if np.iinfo(dtype).bits < 64:
            yield on_gpu(dtype, marks=SLOW, id=f"gpu-{name}")


@pytest.mark.parametrize(("backend", "dtype"), list(integer_cases()))
def test_integers_equal_xla(backend, dtype, x64):
    info = np.iinfo(dtype)
    small = np.array([0, 1, 2, 7, -1, -2, -7, 100, info.bits - 1, info.bits]).astype(dtype)
    values = np.concatenate([small, np.array([info.min, info.max, info.max // 3], dtype)])
    assert_equals_xla(backend, on_integers, *all_pairs(values, dtype))


def around_float8(dtype):
    """Every float8, the ties between them, and the neighbours of those ties."""
    with np.errstate(all="ignore"):
        codes = [np.arange(256, dtype=np.uint8).view(small).astype(np.float64) for small in FLOAT8]
        ties = np.concatenate([(x[1:] + x[:-1]) / 2 for x in codes] + [[464, 61440, -464]])
        limits = [sign * 2.0**bits for sign in (1, -1) for bits in (7, 8, 15, 16, 31, 32, 63, 64)]
        edges = np.concatenate([ties, limits]).astype(np.float32)
        neighbours = [np.nextafter(edges, np.float32(side)) for side in (-np.inf, np.inf)]
        return as_rows(np.concatenate([*codes, edges, *neighbours, [1e30, -1e30]]), dtype)


@pytest.mark.parametrize(
    ("backend", "dtype"),
    [
        *FLOATS,
        on_cpu(jnp.bfloat16, marks=SLOW, id="cpu-bfloat16"),
        on_cpu(FLOAT8[0], id="cpu-e4m3"),
        on_cpu(FLOAT8[1], marks=SLOW, id="cpu-e5m2"),
        on_gpu(FLOAT8[0], marks=SLOW, id="gpu-e4m3"),
        on_gpu(FLOAT8[1], marks=SLOW, id="gpu-e5m2"),
        on_gpu(np.float16, marks=SLOW, id="gpu-float16"),
    ],
)
def test_casts_equal_xla(backend, dtype, x64):
    targets = [bool, np.float32, np.float16, jnp.bfloat16, *FLOAT8, *INTEGERS]
    targets = [np.dtype(x) for x in targets if backend is CPU or np.dtype(x).itemsize < 8]

    def casts(row, x):
        return {target.name: x.astype(target) for target in targets}

    assert_equals_xla(backend, casts, around_float8(dtype))


def test_casts_of_constants_saturate_too():
    def casts(row, x):
        pairs = itertools.product([1e30, -300.7, np.nan], [np.int8, np.uint32, bool, *FLOAT8])
        return {f"{pair}": jnp.full_like(x, pair[0]).astype(pair[1]) for pair in pairs}

    assert_equals_xla(CPU, casts, np.zeros((1, 4), np.float32))


ACTIVATIONS = (
    "celu elu gelu hard_sigmoid hard_silu hard_tanh leaky_relu log_sigmoid log1mexp mish relu "
    "relu6 selu sigmoid silu soft_sign softplus sparse_plus sparse_sigmoid squareplus"
)
NUMPY_UNARY = (
    "abs arccos arccosh arcsin arcsinh arctan arctanh cbrt ceil cos cosh deg2rad exp exp2 expm1 "
    "floor i0 log log10 log1p log2 modf nan_to_num reciprocal rint round sign sin sinc sinh "
    "sqrt square tan tanh trunc"
)
NUMPY_BINARY = (
    "arctan2 copysign divide float_power floor_divide fmax fmod heaviside hypot logaddexp "
    "logaddexp2 maximum mod power"
)


@pytest.mark.slow
def test_jax_functions_and_their_derivatives_need_no_other_primitive():
    functions = [getattr(jax.nn, name) for name in ACTIVATIONS.split()]
    functions += [getattr(jnp, name) for name in NUMPY_UNARY.split()]
    functions += [lambda x, name=name: getattr(jnp, name)(x, -x) for name in NUMPY_BINARY.split()]
    functions += [partial(jax.nn.gelu, approximate=False)]
    for function in functions:
        traced = tracing.trace_tree(
            lambda x, function=function: jax.jvp(function, (x,), (x,)), (np.dtype(np.float32),)
        )
        graph.require_known(graph.walk(jax.tree.leaves(traced)))


def test_every_slow_primitive_has_its_accuracy_tested():
    slow = {name for name, entry in PRIMITIVES.items() if entry.is_slow}
    assert slow <= {*UNARY, "pow", "atan2", "rem"}
