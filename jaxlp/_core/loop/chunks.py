"""How one device runs a pass: over the examples that `vmap` adds, and over chunks of tokens."""

import dataclasses
import functools
import math
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxlp._core.arithmetic import ceil_div, with_rank
from jaxlp._core.loop.body import KEPT, TOKENS, VOCABULARY, Chunk
from jaxlp._core.loop.chunk_size import choose_chunk_size, packing_pays, shorter_loops
from jaxlp._core.loop.passes import DTypes, Pass
from jaxlp._core.records import added, omit, pick
from jaxlp._core.sharding.signature import Axes, Shard, Sizes, axis_under
from jaxlp._core.sharding.specs import rows_at, varying_axes, varying_over
from jaxlp._core.types import BF16, Arrays, Size, is_float, is_symbolic, sum_dtype


def run(
    work: Pass,
    shard: Shard,
    chunk_size: Size | None,
    axes: Mapping[str, Axes],
    x: Arrays,
    may_pack: bool,
) -> Arrays:
    """This device's terms of the results. `axes` names the axes of each input and result."""
    axes = pick(axes, [*x, *work.results])
    per_token = tuple(filter(work.is_per_token, axes))

    def counts_as_tokens(axis: str) -> bool:
        """So does a mapped axis that every per-token array has, and no other."""
        return {name for name in axes if axis in axes[name]} == set(per_token)

    tokens = tuple(filter(counts_as_tokens, axes[KEPT]))
    examples = tuple(axis for axis in axes[KEPT] if axis not in tokens)
    count = math.prod(shard.shape(tokens))
    sizes = {axis: shard.split(axis).length for axis in shard.sizes}
    inputs = list(omit(x, [KEPT]))
    size = choose_chunk_size(work, shard, sizes, count, inputs, chunk_size)

    in_blocks = filter(None, map(axis_under, sizes))  # Their blocks would no longer divide them.
    padding = omit(work.underived.body.padding(shard, count), in_blocks)
    sizes |= {axis: sizes[axis] + zeros for axis, zeros in padding.items()}
    chunk = Chunk(shard, work.modes)
    x = {n: _padded(a, axes[n], padding) for n, a in work.underived.prepared(chunk, x).items()}
    x[KEPT] = shard.unpad(x[KEPT], axes[KEPT], False)

    plan = _Plan(work, chunk, axes, sizes, per_token, tokens, examples, size, rounding={})
    if plan.examples_inside_pays(x):
        size = choose_chunk_size(work, shard, sizes, count, inputs, chunk_size, plan.row_totals)
        plan = dataclasses.replace(plan, examples_inside=True, size=size)
    elif may_pack and size != count and packing_pays(work, shard, sizes, inputs, count):
        plan = dataclasses.replace(plan, packed=True)
    plan = plan.with_rounding(work.results)
    if plan.packed and shard.platform == "cuda":
        results = _with_one_wait(plan, x, tokens, count)
    else:
        results = plan.run(x, {})
    return {n: jax.lax.slice(y, (0,) * y.ndim, shard.shape(axes[n])) for n, y in results.items()}


def _with_one_wait(plan: "_Plan", x: Arrays, tokens: Axes, count: int) -> Arrays:
    """Runs the shortest of a few loops of fixed lengths that has room for the kept tokens.

    A GPU's loops and branches run on its host. That waits for the GPU once at a `switch`, but
    before every turn of a loop whose length is not a constant.
    """
    places = [plan.axes[KEPT].index(axis) for axis in tokens]
    most_kept = x[KEPT].sum(places, dtype=jnp.int32).max(initial=0)  # Of any example.
    loops = shorter_loops(count, plan.size)
    plans = [dataclasses.replace(plan, chunks=chunks, size=size) for chunks, size in loops]
    plans.append(dataclasses.replace(plan, packed=False))  # With nothing to skip, nothing moves.
    room = jnp.array([chunks * size for chunks, size in loops], jnp.int32)
    too_short = (room < most_kept).sum(dtype=jnp.int32)
    return jax.lax.switch(too_short, [functools.partial(p.run, totals={}) for p in plans], x)


def _padded(array: Array, axes: Axes, padding: Sizes) -> Array:
    zeros = [(0, padding.get(axis, 0)) for axis in axes]
    return jnp.pad(array, zeros) if any(axis in padding for axis in axes) else array


@dataclasses.dataclass(frozen=True)
class _Plan:
    """The loops that are still to run. Each adds its results to the totals so far.

    Attributes:
      per_token: the arrays that are cut into chunks.
      tokens: the axes that they are cut along, or None inside a chunk.
      examples: the other mapped axes.
      size: of a chunk.
      rounding: the results that are complete after one turn, and so need no f32 total.
      packed: the chunks are made of the kept tokens alone.
      chunks: how many of those there are, or None for as many as it takes.
      examples_inside: each chunk goes through all the examples, and not the other way round.
    """

    work: Pass
    chunk: Chunk
    axes: Mapping[str, Axes]
    sizes: Sizes
    per_token: tuple[str, ...]
    tokens: Axes | None
    examples: Axes
    size: Size
    rounding: DTypes
    packed: bool = False
    chunks: int | None = None
    examples_inside: bool = False

    def run(self, x: Arrays, totals: Arrays) -> Arrays:
        if self.tokens is not None and (self.examples_inside or not self.examples):
            return self._over_tokens(self.tokens, x, totals)
        if self.examples:
            return self._over_examples(x, totals)
        return self._rounded(self.work.step(self.chunk, x, totals, self.rounding))

    @property
    def row_totals(self) -> list[str]:
        """The per-token results that are summed over the examples."""
        summed = omit(self.work.results, self._with_examples(self.work.results))
        return list(pick(summed, self.per_token))

    def examples_inside_pays(self, x: Arrays) -> bool:
        """That order needs totals for each example, and the other one totals for each token."""
        in_order = self.axes[KEPT] == (*self.examples, *(self.tokens or ()))
        if not self.examples or not in_order or is_symbolic(*self.sizes.values()):
            return False
        for_tokens = sum(map(self._elements, self.row_totals))
        own_totals = omit(self._with_examples(self.work.results), self.per_token)
        for_examples = sum(map(self._elements, own_totals))
        if self.work.underived.has_common_work(self._with_examples(x)):
            return for_examples <= for_tokens + self.size * self.sizes[VOCABULARY]
        return 2 * for_examples < for_tokens

    def with_rounding(self, results: DTypes) -> "_Plan":
        """Finds which `results` nothing more is added to."""
        one_chunk = self.size == math.prod(self.sizes[axis] for axis in self.tokens or ())
        # To scatter 16-bit rows on a CPU, XLA would widen the whole array each time.
        wide_rows = self.packed and self.chunk.shard.platform == "cpu"

        def is_complete(name: str) -> bool:
            all_tokens = one_chunk or (name in self.per_token and not wide_rows)
            all_examples = self.examples_inside or set(self.examples) <= set(self.axes[name])
            is_split = self.chunk.shard.split(VOCABULARY).axes
            return all_tokens and all_examples and (VOCABULARY in self.axes[name] or not is_split)

        return dataclasses.replace(self, rounding=pick(results, filter(is_complete, results)))

    def _over_examples(self, x: Arrays, totals: Arrays) -> Arrays:
        axis, *rest = self.examples
        if self.sizes[axis] == 0:
            return self._zeros(x, self.work.results) | totals
        having = {name: axes.index(axis) for name, axes in self.axes.items() if axis in axes}
        inner = dataclasses.replace(
            self,
            axes={n: tuple(a for a in axes if a != axis) for n, axes in self.axes.items()},
            examples=tuple(rest),
            rounding=pick(self.rounding, having),
        )

        def step(summed: Arrays, index: Array) -> tuple[Arrays, Arrays]:
            example = {
                name: sliced_in_a_loop(self.chunk.shard, x[name], index, 1, place).squeeze(place)
                for name, place in pick(having, x).items()
            }
            results = inner.run(x | example, summed)
            return pick(results, summed), omit(results, summed)

        start = inner._zeros(x, omit(self.work.results, having)) | omit(totals, having)
        summed, stacked = jax.lax.scan(step, start, jnp.arange(self.sizes[axis], dtype=jnp.int32))
        stacked = {name: jnp.moveaxis(array, 0, having[name]) for name, array in stacked.items()}
        return self._rounded(summed | added(stacked, totals))

    def _over_tokens(self, tokens: Axes, x: Arrays, totals: Arrays) -> Arrays:
        count = math.prod(self.sizes[axis] for axis in tokens)
        if count == 0:
            return self._zeros(x, self.work.results) | totals
        axes = dict(self.axes)
        for name in self.per_token:
            place = sum(axis in self.examples for axis in axes[name])
            axes[name] = (*axes[name][:place], TOKENS, *axes[name][place + len(tokens) :])
        flat = dataclasses.replace(self, axes=axes, sizes={**self.sizes, TOKENS: count})

        x, totals = flat._reshaped(x), flat._reshaped(totals)
        if self.size == count:
            return self._reshaped(flat._in_chunk(x, totals))
        start = flat._zeros(x, self.work.results) | omit(totals, self.per_token)
        results = flat._over_kept_tokens(x, start) if self.packed else flat._over_slices(x, start)
        return self._reshaped(added(results, pick(totals, self.per_token)))

    def _over_slices(self, x: Arrays, start: Arrays) -> Arrays:
        chunks = ceil_div(self.sizes[TOKENS], self.size)
        # The first chunk takes the remainder. It ignores its other tokens, and the next one
        # overwrites their results.
        remainder = self.sizes[TOKENS] - (chunks - 1) * self.size
        places = {name: self.axes[name].index(TOKENS) for name in self.per_token}

        def step(index: Array, results: Arrays) -> Arrays:
            end = remainder + index * self.size
            begin = jnp.maximum(end - self.size, 0)
            inputs = {
                name: sliced_in_a_loop(self.chunk.shard, array, begin, self.size, places[name])
                for name, array in pick(x, self.per_token).items()
            }
            inputs[KEPT] &= jax.lax.broadcast_to_rank(jnp.arange(self.size) < end, x[KEPT].ndim)
            found = self._in_chunk(x | inputs, omit(results, self.per_token))
            return found | {
                name: jax.lax.dynamic_update_slice_in_dim(results[name], rows, begin, places[name])
                for name, rows in pick(found, self.per_token).items()
            }

        return jax.lax.fori_loop(0, chunks, step, start)

    def _over_kept_tokens(self, x: Arrays, start: Arrays) -> Arrays:
        count = self.sizes[TOKENS]
        # A place past the last kept token reads zeros, and writes nothing.
        order = jnp.sort(jnp.where(x[KEPT], jnp.arange(count, dtype=jnp.int32), count))
        order = jnp.pad(order, (0, self.size), constant_values=count)

        def step(index: Array, results: Arrays) -> Arrays:
            members = jax.lax.dynamic_slice_in_dim(order, index * self.size, self.size)
            inputs = {
                name: _rows(in_this_turn(self.chunk.shard, array, index), members)
                for name, array in pick(x, self.per_token).items()
            }
            found = self._in_chunk(x | inputs, omit(results, self.per_token))
            return found | {
                name: _with_rows(results[name], members, rows)
                for name, rows in pick(found, self.per_token).items()
            }

        chunks = self.chunks or ceil_div(x[KEPT].sum(dtype=jnp.int32), self.size)
        return jax.lax.fori_loop(0, chunks, step, start)

    def _in_chunk(self, x: Arrays, totals: Arrays) -> Arrays:
        chunk = self.chunk
        mapped = self._with_examples(x)
        if self.examples and self.work.underived.has_common_work(mapped):
            kept = x[KEPT].any(range(len(self.examples)))
            common = self.work.underived.common(chunk, x | {KEPT: kept}, mapped)
            chunk = dataclasses.replace(chunk, common=common)
        sizes = {**self.sizes, TOKENS: x[KEPT].shape[-1]}
        return dataclasses.replace(self, chunk=chunk, sizes=sizes, tokens=None).run(x, totals)

    def _with_examples(self, arrays: Mapping[str, Any]) -> dict[str, Any]:
        return {name: x for name, x in arrays.items() if set(self.examples) & set(self.axes[name])}

    def _shape(self, name: str) -> list[Size]:
        return [self.sizes[axis] for axis in self.axes[name]]

    def _elements(self, name: str) -> Size:
        return math.prod(self._shape(name))

    def _reshaped(self, arrays: Arrays) -> Arrays:
        return {name: array.reshape(self._shape(name)) for name, array in arrays.items()}

    def _dtype(self, name: str) -> jnp.dtype:
        dtype = self.work.results[name]
        return dtype if name in self.rounding or not is_float(dtype) else sum_dtype(dtype)

    def _rounded(self, results: Arrays) -> Arrays:
        return {name: array.astype(self._dtype(name)) for name, array in results.items()}

    def _zeros(self, x: Arrays, names: Iterable[str]) -> Arrays:
        varying = varying_axes(*x.values())
        return {n: varying_over(varying, jnp.zeros(self._shape(n), self._dtype(n))) for n in names}


def sliced_in_a_loop(
    shard: Shard, array: Array, start: Array | int, size: Size, axis: int
) -> Array:
    return jax.lax.dynamic_slice_in_dim(in_this_turn(shard, array, start), start, size, axis)


def in_this_turn(shard: Shard, array: Array, turn: Array | int) -> Array:
    """On a CPU, XLA slices these types in wider ones, and may widen all of it before a loop."""
    if shard.platform != "cpu" or array.dtype not in (BF16, jnp.float8_e4m3fn, jnp.int4):
        return array
    tied, _ = jax.lax.optimization_barrier((array, turn))
    return tied


def _rows(array: Array, members: Array) -> Array:
    inside = with_rank(members < array.shape[0], array.ndim)
    return jnp.where(inside, rows_at(array, members), jnp.zeros((), array.dtype))


def _with_rows(array: Array, members: Array, rows: Array) -> Array:
    """Even the places past the end are made to differ, so that a GPU needs no atomic writes."""
    count = array.shape[0]
    places = jnp.where(members < count, members, count + jnp.arange(rows.shape[0], dtype=jnp.int32))
    return array.at[places].set(rows, mode="drop", unique_indices=True)
