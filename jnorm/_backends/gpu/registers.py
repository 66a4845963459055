"""Computes nodes on values in a warpgroup's registers.

A value is a scalar, a piece of the array or, in a tile, a vector with one entry for each row.
"""

import functools
from collections.abc import Callable, Container, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir.dialects import llvm

from jnorm._backends.gpu import elementary
from jnorm._backends.gpu.packing import stored_dtype
from jnorm._backends.gpu.tiling import THREADS, WARP, Style, Tiling
from jnorm._rows.formulas.casts import FLOAT8
from jnorm._rows.graph import Node, apply_elementwise, evaluate, input_node
from jnorm._rows.reductions import Reduction, State
from jnorm._rows.row import Shape
from jnorm._rows.tracing import trace

_load: Any = functools.partial(plgpu.load, optimized=False)
_FOLDS = {"sum": lax.reduce_sum, "max": lax.reduce_max, "min": lax.reduce_min}


def _is_short_integer(dtype: np.dtype) -> bool:
    """Registers hold these as int32, because Mosaic has little arithmetic below 32 bits."""
    return dtype.kind in "iu" and dtype.itemsize < 4


def from_stored(value: Array, dtype: np.dtype) -> Array:
    if dtype == np.bool_:
        return value != 0
    return value.astype(np.int32) if _is_short_integer(value.dtype) else value


def to_stored(value: Array, dtype: np.dtype) -> Array:
    if dtype == np.bool_:
        return jnp.where(value, np.int32(1), np.int32(0))
    return value.astype(stored_dtype(dtype))


def _tile_layout(tiling: Tiling) -> Any:
    """Each of the four warps takes a quarter of the rows, so no row needs shared memory."""
    columns, vector = tiling.row_threads * tiling.vector, (tiling.vector,)
    block = THREADS // tiling.row_threads, columns
    if tiling.row_threads == WARP:  # Mosaic refuses a tile that is described with a needless 1.
        tiles = plgpu.Tiling((block, vector))
        return plgpu.Layout.TILED(tiles, warp_dims=(-3,), lane_dims=(-2,), vector_dim=-1)
    tiles = plgpu.Tiling((block, (WARP // tiling.row_threads, columns), vector))
    return plgpu.Layout.TILED(tiles, warp_dims=(-5,), lane_dims=(-3, -2), vector_dim=-1)


class Registers:
    def __init__(self, tiling: Tiling, rounded_products: Container[Node]) -> None:
        self._rounded_products = rounded_products
        self._has_one_column_a_thread = tiling.chunk == tiling.row_threads
        self.shape: Shape
        if tiling.style is Style.TILED:
            self.shape = tiling.tile_rows, tiling.chunk
            self.layout = _tile_layout(tiling)
        else:
            self.shape = (tiling.chunk,)
            self.layout = plgpu.Layout.WG_STRIDED(self.shape, vec_size=tiling.vector)

    def load(self, ref: Any) -> Array:
        """A piece, or one row of values that every row of a tile shares."""
        if ref.shape == self.shape:
            return _load(ref, layout=self.layout)
        shared = _load(ref, layout=self.layout.reduce(0))
        return plgpu.layout_cast(lax.broadcast_in_dim(shared, self.shape, (1,)), self.layout)

    def load_by_row(self, ref: Any) -> Array:
        """One value for each row of a tile."""
        return _load(ref, layout=self.layout.reduce(1))

    def store(self, ref: Any, value: Array) -> None:
        # From JAX 0.12 on, a plain store refuses a tile that it thinks is not coalesced.
        if value.shape and hasattr(plgpu, "store"):
            plgpu.store(ref, value, optimized=False)
        else:
            ref[...] = value

    def iota(self, axis: int) -> Array:
        return plgpu.broadcasted_iota(
            jnp.int32, self.shape, axis % len(self.shape), layout=self.layout
        )

    def fill(self, value: Array) -> Array:
        """A scalar or a value for each row, repeated over a piece."""
        # A value that has the shape is cast too: it may fold to a constant, which has no layout.
        return plgpu.layout_cast(_spread(value, self.shape), self.layout)

    def fill_by_row(self, value: Array) -> Array:
        """A value that is the same along each row, with one entry for each row."""
        if len(self.shape) > 1:
            return plgpu.layout_cast(_spread(value, self.shape[:-1]), self.layout.reduce(1))
        if not value.shape:
            return value
        # `_bitcast` has repeated it over a piece, whose entries are all the same.
        wide = np.int32 if value.dtype.kind in "iu" else np.float32
        return lax.reduce_max(self.fill(value.astype(wide)), (0,)).astype(value.dtype)

    def compute(self, roots: Sequence[Node], known: dict[Node, Any]) -> list[Any]:
        """Adds everything that it computes to `known`."""
        return evaluate(roots, known, self._apply)

    def empty(self, reduction: Reduction, dtype: np.dtype) -> State:
        return tuple(self.fill(jnp.asarray(value)) for value in reduction.empty(dtype))

    def absorb(
        self, reduction: Reduction, state: State | None, args: Sequence[Array], counts: Array | None
    ) -> State:
        """Adds a piece to a state, lane by lane. Lanes where `counts` is off add nothing."""
        new = tuple(map(self.fill, self._call(reduction.lift, args)))
        if counts is not None:
            empty = self.empty(reduction, new[0].dtype)
            new = tuple(lax.select(counts, *pair) for pair in zip(new, empty, strict=True))
        return new if state is None else self._call(reduction.merge_flat, (*state, *new))

    def combine(self, reduction: Reduction, state: State) -> State:
        """Joins the lanes of each row."""
        return self._call(elementary.combination(reduction), state)

    def _call(
        self, fn: Callable[..., Any], args: Sequence[Array], dtypes: Sequence[np.dtype] = ()
    ) -> State:
        """Goes through nodes, so that `fn` gets the same replacements as a row function."""
        dtypes = tuple(dtypes or (arg.dtype for arg in args))
        known = {input_node(i, dtypes[i]): arg for i, arg in enumerate(args)}
        return tuple(self.compute(trace(fn, dtypes), known))

    def _apply(self, value: Node, args: list[Any]) -> Any:
        if value.op == "constant":
            scalar = np.asarray(value.param, value.dtype)
            scalar = scalar.view(np.uint8) if value.dtype in FLOAT8 else scalar
            return jnp.asarray(scalar, np.int32 if _is_short_integer(scalar.dtype) else None)
        if value.op == "part":
            return args[0][value.param]
        if value.op == "reduce":
            return (self._fold(value.param.name, self.fill(args[0])),)
        if value.op == "bitcast":
            return self._bitcast(args[0], value.args[0].dtype, value.dtype)
        is_piece = any(arg.shape == self.shape for arg in args)
        if value.op == "reciprocal":  # A division takes eight instructions.
            return self._ptx("rcp.approx.ftz.f32", args) if is_piece else 1 / args[0]
        if value in self._rounded_products and is_piece:
            return self._ptx("mul.rn.f32", args)
        if replacement := elementary.replacement(value):
            return self._call(replacement, args, [arg.dtype for arg in value.args])[0]
        if value.op == "convert" and _is_short_integer(value.dtype):
            return _wrap(args[0].astype(np.int32), value.dtype)
        shape = max((arg.shape for arg in args), key=len)
        result = apply_elementwise(value, [_spread(arg, shape) for arg in args])
        return _wrap(result, value.dtype)

    def _fold(self, name: str, piece: Array) -> Array:
        if name == "sum" and piece.dtype == np.float32 and self._has_one_column_a_thread:
            # Each thread could fuse its own product into the sum, and would get a total of its own.
            piece = self._ptx("add.rn.f32", [piece, jnp.float32(-0.0)])
        return _FOLDS[name](piece, (len(self.shape) - 1,))

    def _ptx(self, instruction: str, args: Sequence[Array]) -> Array:
        """Applies an instruction that Mosaic has no name for, to pieces of float32."""
        text = f"{instruction} {', '.join(f'${i}' for i in range(len(args) + 1))};"

        def apply(_: Any, *pieces: Any) -> Any:
            operands = zip(*map(_elements_of, pieces), strict=True)
            return pieces[0].foreach(
                lambda x, _: llvm.inline_asm(x.type, next(operands), text, "=f" + ",f" * len(args)),
                create_array=True,
            )

        result = plgpu.ShapeDtypeStruct(self.shape, np.dtype(np.float32), self.layout)
        inline = plgpu.inline_mgpu(arg_types=(self.layout,) * len(args), return_type=result)
        return inline(apply)(*map(self.fill, args))

    def _bitcast(self, value: Array, source: np.dtype, target: np.dtype) -> Array:
        source, target = stored_dtype(source), stored_dtype(target)
        if source.kind in "iu" and target.kind in "iu":
            return _wrap(value, target) if _is_short_integer(target) else value.astype(target)
        if not value.shape:  # Mosaic cannot bitcast a scalar.
            value = self.fill_by_row(value) if len(self.shape) > 1 else self.fill(value)
        return from_stored(lax.bitcast_convert_type(value.astype(source), target), target)


def _elements_of(piece: Any) -> list[Any]:
    """The values that one thread has, in Mosaic's own terms."""
    elements: list[Any] = []
    piece.foreach(lambda element, _: elements.append(element))
    return elements


def _wrap(value: Array, dtype: np.dtype) -> Array:
    """Makes an int32 that stands for a shorter integer overflow as that integer would."""
    if not _is_short_integer(dtype):
        return value
    limits = np.iinfo(dtype)
    return ((value - limits.min) & (2**limits.bits - 1)) + limits.min


def _spread(value: Array, shape: Shape) -> Array:
    return lax.broadcast_in_dim(value, shape, tuple(range(value.ndim)))
