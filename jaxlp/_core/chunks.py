"""How one device runs the loop: over the examples that `vmap` adds, then over chunks of tokens."""

import dataclasses
import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax import Array

from jaxlp._core.arithmetic import ceil_div
from jaxlp._core.body import KEPT, VOCABULARY, Body, Chunk, added
from jaxlp._core.chunk_size import choose_chunk_size, packing_pays, tail_size
from jaxlp._core.signature import Axes, Shard, Sizes
from jaxlp._core.specs import rows_at, varying_axes, varying_over
from jaxlp._core.split import Split
from jaxlp._core.types import BF16, Arrays, Size, is_float, omit, pick, sum_dtype


def run(
    body: Body,
    shard: Shard,
    vocabulary: Split,
    chunk_size: int | None,
    axes: Mapping[str, Axes],
    x: Arrays,
) -> Arrays:
    """This device's terms of the results. `axes` names the axes of each input and result."""
    leading = axes[KEPT]
    per_token = tuple(name for name in axes if name == KEPT or body.is_per_token(name))
    # A mapped axis is one more axis of tokens if just the per-token arrays have it.
    tokens = tuple(a for a in leading if all((a in axes[n]) == (n in per_token) for n in axes))
    examples = tuple(axis for axis in leading if axis not in tokens)

    count = math.prod(shard.shape(tokens))
    sizes = {axis: shard.split(axis).length for axis in shard.sizes}
    inputs = list(omit(x, [KEPT]))
    size = choose_chunk_size(body, shard, sizes, count, inputs, chunk_size)
    whole = size == count
    packed = not whole and packing_pays(body, shard, sizes, inputs, size)

    def is_final(name: str) -> bool:
        # To scatter 16-bit rows on a CPU, XLA would widen the whole array each time.
        all_tokens = whole or (name in per_token and not packed)
        all_examples = set(examples) <= set(axes[name])
        all_entries = VOCABULARY in axes[name] or not shard.split(VOCABULARY).axes
        return all_tokens and all_examples and all_entries

    final = {name: dtype for name, dtype in body.results.items() if is_final(name)}
    chunk = Chunk(shard, vocabulary, body.derivatives, final)
    prepared = {name: body.prepare(chunk, name, array) for name, array in x.items()}
    prepared[KEPT] = shard.unpad(x[KEPT], leading, False)
    for name, array in prepared.items():
        sizes.update(zip(axes[name], array.shape, strict=True))

    plan = _Plan(body, chunk, axes, sizes, per_token, tokens, size, packed)
    results = plan.over_examples(examples, prepared, {})
    # This takes off what `prepare` added.
    return {n: jax.lax.slice(y, (0,) * y.ndim, shard.shape(axes[n])) for n, y in results.items()}


@dataclasses.dataclass(frozen=True)
class _Plan:
    """Each method takes inputs and the totals so far, and returns results with those added.

    Attributes:
      per_token: the arrays that are cut into chunks.
      tokens: the axes that they are cut along.
      size: of a chunk.
      packed: the chunks are made of the kept tokens alone.
    """

    body: Body
    chunk: Chunk
    axes: Mapping[str, Axes]
    sizes: Sizes
    per_token: tuple[str, ...]
    tokens: Axes
    size: Size
    packed: bool

    def over_examples(self, examples: Axes, x: Arrays, totals: Arrays) -> Arrays:
        if not examples:
            return self._over_tokens(x, totals)
        axis, *rest = examples
        having = {name: axes.index(axis) for name, axes in self.axes.items() if axis in axes}
        inner_axes = {n: tuple(a for a in axes if a != axis) for n, axes in self.axes.items()}
        inner = dataclasses.replace(self, axes=inner_axes)

        def step(summed: Arrays, example: Arrays) -> tuple[Arrays, Arrays]:
            results = inner.over_examples(tuple(rest), x | example, summed)
            return pick(results, summed), omit(results, summed)

        mapped = {name: jnp.moveaxis(x[name], having[name], 0) for name in pick(x, having)}
        start = self._zeros(x, omit(self.body.results, having)) | omit(totals, having)
        summed, stacked = jax.lax.scan(step, start, mapped)
        stacked = {name: jnp.moveaxis(array, 0, having[name]) for name, array in stacked.items()}
        return summed | added(stacked, pick(totals, having))

    def _over_tokens(self, x: Arrays, totals: Arrays) -> Arrays:
        shape = tuple(self.sizes[axis] for axis in self.tokens)
        count = math.prod(shape)
        if count == 0:
            return self._zeros(x, self.body.results) | totals

        def flat(arrays: Arrays) -> Arrays:
            rows = pick(arrays, self.per_token)
            return arrays | {n: a.reshape(count, *a.shape[len(shape) :]) for n, a in rows.items()}

        if self.size == count:
            results = self._step(flat(x), flat(totals))
        else:
            start = flat(self._zeros(x, self.body.results)) | omit(totals, self.per_token)
            loop = self._over_kept_tokens if self.packed else self._over_slices
            results = loop(flat(x), start)
            results = added(results, flat(pick(totals, self.per_token)))
        rows = pick(results, self.per_token)
        return results | {n: array.reshape((*shape, *array.shape[1:])) for n, array in rows.items()}

    def _over_slices(self, x: Arrays, start: Arrays) -> Arrays:
        (count,) = x[KEPT].shape
        chunks = ceil_div(count, self.size)
        # The first chunk takes the remainder. It ignores its other tokens, and the next one
        # overwrites their results.
        remainder = count - (chunks - 1) * self.size

        def step(index: Array, results: Arrays) -> Arrays:
            end = remainder + index * self.size
            begin = jnp.maximum(end - self.size, 0)
            inputs = {
                name: sliced_in_a_loop(self.chunk.shard, array, begin, self.size)
                for name, array in pick(x, self.per_token).items()
            }
            inputs[KEPT] &= jnp.arange(self.size) < end
            found = self._step(x | inputs, omit(results, self.per_token))
            return found | {
                name: jax.lax.dynamic_update_slice_in_dim(results[name], rows, begin, axis=0)
                for name, rows in pick(found, self.per_token).items()
            }

        return jax.lax.fori_loop(0, chunks, step, start)

    def _over_kept_tokens(self, x: Arrays, start: Arrays) -> Arrays:
        (count,) = x[KEPT].shape
        # A place past the last kept token reads zeros, and writes nothing.
        order = jnp.sort(jnp.where(x[KEPT], jnp.arange(count, dtype=jnp.int32), count))
        order = jnp.pad(order, (0, self.size), constant_values=count)

        def loop(size: Size, begin: Array | int, end: Array, results: Arrays) -> Arrays:
            def step(index: Array, results: Arrays) -> Arrays:
                members = jax.lax.dynamic_slice_in_dim(order, begin + index * size, size)
                inputs = {
                    name: _rows(_in_this_turn(self.chunk.shard, array, index), members)
                    for name, array in pick(x, self.per_token).items()
                }
                found = self._step(x | inputs, omit(results, self.per_token))
                return found | {
                    name: results[name].at[members].set(rows, mode="drop")
                    for name, rows in pick(found, self.per_token).items()
                }

            return jax.lax.fori_loop(0, ceil_div(end - begin, size), step, results)

        kept = x[KEPT].sum(dtype=jnp.int32)
        tail = tail_size(self.chunk.shard, self.size)
        if not tail:
            return loop(self.size, 0, kept, start)
        left_over = kept % self.size
        in_whole_chunks = jnp.where(left_over > self.size - tail, kept, kept - left_over)
        return loop(tail, in_whole_chunks, kept, loop(self.size, 0, in_whole_chunks, start))

    def _step(self, x: Arrays, totals: Arrays) -> Arrays:
        results = self.body.step(self.chunk, x, totals)
        return {name: array.astype(self._dtype(name)) for name, array in results.items()}

    def _dtype(self, name: str) -> jnp.dtype:
        dtype = self.body.results[name]
        return dtype if name in self.chunk.final or not is_float(dtype) else sum_dtype(dtype)

    def _zeros(self, x: Arrays, results: Mapping[str, object]) -> Arrays:
        varying = varying_axes(*x.values())
        shapes = {name: [self.sizes[axis] for axis in self.axes[name]] for name in results}
        return {n: varying_over(varying, jnp.zeros(shapes[n], self._dtype(n))) for n in results}


def sliced_in_a_loop(
    shard: Shard, array: Array, start: Array | int, size: Size, axis: int = 0
) -> Array:
    return jax.lax.dynamic_slice_in_dim(_in_this_turn(shard, array, start), start, size, axis)


def _in_this_turn(shard: Shard, array: Array, turn: Array | int) -> Array:
    """On a CPU, XLA slices bf16 in f32, and may widen all of the array before a loop."""
    if shard.platform != "cpu" or array.dtype != BF16:
        return array
    tied, _ = jax.lax.optimization_barrier((array, turn))
    return tied


def _rows(array: Array, members: Array) -> Array:
    inside = jnp.expand_dims(members < array.shape[0], range(1, array.ndim))
    return jnp.where(inside, rows_at(array, members), jnp.zeros((), array.dtype))
