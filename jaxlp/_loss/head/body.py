"""The loop's body for a function of logits: make them, apply it, and take the gradients back."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

import jax
from jax import Array

from jaxlp._core.jax_internals.tracing import max_dim
from jaxlp._core.loop.body import TOKENS, VOCABULARY, Body, Chunk, Modes, as_declared
from jaxlp._core.records import (
    added,
    floats_of,
    is_empty,
    named,
    only,
    overlaid,
    record,
)
from jaxlp._core.sharding.signature import Operand, Shard, Sizes
from jaxlp._core.sharding.split import Split
from jaxlp._core.types import Size, sum_dtype
from jaxlp._loss.dense import Dense, Gradient
from jaxlp._loss.function import PerToken, RowFunction, Sides, where_kept
from jaxlp._loss.head.head import AnyLogits, Head, Made, alignment
from jaxlp._loss.head.kernel import has_product_kernel


@record
class Inputs:
    """What the loop takes.

    Attributes:
      given: the function's other inputs, as a `Given`.
      weights: those of a sum whose gradient is found early, for the bodies that need them.
    """

    kept: Array
    logits: tuple[AnyLogits, ...]
    given: Any = None
    weights: Array | None = None

    @property
    def chunk_size(self) -> Size | None:
        return next((side.chunk_size for side in self.logits if side.chunk_size), None)

    @property
    def moving_sides(self) -> list[int]:
        """Of a derivative: the numbers of the sides that have any array."""
        return [i for i, side in enumerate(self.logits) if not is_empty(side)]

    @property
    def only_side(self) -> int | None:
        """Of a derivative: the number of the one side that moves, if nothing else does."""
        moving = self.moving_sides
        return moving[0] if len(moving) == 1 and is_empty(self.given) else None

    def head(self, number: int) -> Head:
        side = self.logits[number]
        assert isinstance(side, Head)
        return side

    def with_side(self, number: int, side: AnyLogits) -> "Inputs":
        logits = (side if i == number else own for i, own in enumerate(self.logits))
        return dataclasses.replace(self, logits=tuple(logits))

    @property
    def given_for_kept(self) -> Any:
        """What is given, with nothing left of the tokens that are not kept."""
        return None if self.given is None else self.given.only(self.kept)


def depth_axis(side: int) -> str:
    return f"depth{side}"


@dataclasses.dataclass(frozen=True)
class OnLogits(Body[Inputs, Any]):
    """What every body with heads shares.

    Attributes:
      class_axes: the name of each side's. It is VOCABULARY if that side is as wide as the first.
      heads: the numbers of the sides that are heads.
    """

    class_axes: tuple[str, ...]
    heads: tuple[int, ...]
    may_ignore: bool

    @classmethod
    def of(cls, logits: tuple[AnyLogits, ...], may_ignore: bool, *fields: Any) -> Self:
        widths = [side.classes.length for side in logits]
        axes = (VOCABULARY if n == widths[0] else f"classes{i}" for i, n in enumerate(widths))
        heads = (i for i, side in enumerate(logits) if isinstance(side, Head))
        return cls(tuple(axes), tuple(heads), may_ignore, *fields)

    @property
    def splits_vocabulary(self) -> bool:
        return set(self.class_axes) == {VOCABULARY}

    def axes(self, x: Inputs) -> Inputs:
        logits = (side.axes(self.class_axes[i], depth_axis(i)) for i, side in enumerate(x.logits))
        given = as_declared(x.given, x.kept.ndim, "given")
        return Inputs(Operand(TOKENS), tuple(logits), given, weights=Operand(TOKENS))

    def floats_held(self, shard: Shard, modes: Modes) -> Size:
        logits = sum(shard.split(self.class_axes[i]).length for i in self.heads or [0])
        return max_dim(logits, self.copies_held(shard, modes))

    def copies_held(self, shard: Shard, modes: Modes) -> Size:
        """On the way back, XLA holds rows like `hidden` beside its products."""
        if "reverse" not in modes or has_product_kernel(shard) or not self.heads:
            return 0
        return 2 * shard.sizes[depth_axis(self.heads[0])]

    def padding(self, shard: Shard, tokens: Size) -> Sizes:
        def zeros(head: int) -> int:
            classes = shard.split(self.class_axes[head]).length
            return alignment(shard, classes, shard.sizes[depth_axis(head)], tokens)

        return {self.class_axes[head]: zeros(head) for head in self.heads if zeros(head)}

    def prepared(self, chunk: Chunk, x: Inputs, is_derivative: bool) -> Inputs:
        logits = (
            side.prepared(chunk, is_derivative) if isinstance(side, Head) else side
            for side in self.on_shard(chunk, x)
        )
        return dataclasses.replace(x, logits=tuple(logits))

    def on_shard(self, chunk: Chunk, x: Inputs) -> list[Any]:
        """Each side, with this device's part of its classes."""
        return [
            dataclasses.replace(side, classes=side.classes.further(chunk.shard.split(axis)))
            for side, axis in zip(x.logits, self.class_axes, strict=True)
        ]

    def finished(self, chunk: Chunk, x: Inputs, results: PerToken) -> PerToken:
        """With zeros for ignored tokens, and as terms that the loop adds up over the devices."""
        results = jax.tree.map(lambda y: where_kept(x.kept, y), results)
        classes: Split = self.on_shard(chunk, x)[0].classes
        loss, aux = jax.tree.map(classes.once, (results.loss, results.aux))
        return PerToken(loss, aux, results.logits)


@dataclasses.dataclass(frozen=True)
class Applying(OnLogits):
    """Any `RowFunction`."""

    function: RowFunction

    @property
    def runs_users_code(self) -> bool:
        return self.function.is_users

    def results(self, x: Inputs) -> PerToken:
        def one_token(array: Array, operand: Operand) -> jax.ShapeDtypeStruct:
            shape = (1, *array.shape[x.kept.ndim :]) if TOKENS in operand.axes else array.shape
            return jax.ShapeDtypeStruct(shape, array.dtype)

        def whole_row(side: AnyLogits) -> Dense:
            count = side.classes.total
            values: Any = jax.ShapeDtypeStruct((1, count), side.wide)
            return Dense(values, Split((), count, count), side.shaping)

        given = jax.tree.map(one_token, x.given, self.axes(x).given)
        return jax.eval_shape(self.function.values, tuple(map(whole_row, x.logits)), given)

    def floats_held(self, shard: Shard, modes: Modes) -> Size:
        return max_dim(super().floats_held(shard, modes), self.function.floats_held)

    def values(self, chunk: Chunk, x: Inputs) -> PerToken:
        return self._applied(chunk, x, self.sides(chunk, x))

    def _applied(self, chunk: Chunk, x: Inputs, sides: Sides) -> PerToken:
        return self.finished(chunk, x, self.function.values(_masked(sides), x.given_for_kept))

    def sides(self, chunk: Chunk, x: Inputs) -> Sides:
        return tuple(self.side(chunk, x, i) for i in range(len(x.logits)))

    def side(self, chunk: Chunk, x: Inputs, number: int) -> Dense:
        """One side's logits in this chunk."""
        side = self.on_shard(chunk, x)[number]
        if isinstance(side, Dense):
            return side
        return side.logits(chunk, x.kept, made=(chunk.common or {}).get(number))

    def pull(
        self, chunk: Chunk, x: Inputs, cotangents: PerToken, wanted: Inputs, totals: Inputs
    ) -> tuple[PerToken, Inputs]:
        """By hand, to keep the logits' gradient in 16 bits and add to the totals in place."""
        # What has yet to be summed or scaled is differentiated in f32.
        logits = tuple(map(_in_dtype_of, x.logits, wanted.logits))
        wide = jax.tree.map(lambda a: a.astype(sum_dtype(a.dtype)), only(x.given, wanted.given))
        x = dataclasses.replace(x, logits=logits, given=overlaid(x.given, wide))
        results, d_logits, d_given = self.pull_function(chunk, x, cotangents, wanted)

        gradients = list(wanted.logits)
        for i, gradient in d_logits.items():
            gradients[i] = self.pull_side(chunk, x, i, gradient, wanted.logits[i], totals.logits[i])
        return results, Inputs(x.kept, tuple(gradients), added(d_given, totals.given))

    def pull_side(
        self, chunk: Chunk, x: Inputs, number: int, gradient: Gradient, wanted: Any, totals: Any
    ) -> AnyLogits:
        return self.on_shard(chunk, x)[number].pull(x.kept, gradient, wanted, totals)

    def pull_function(
        self, chunk: Chunk, x: Inputs, cotangents: PerToken, wanted: Inputs
    ) -> tuple[PerToken, Mapping[int, Gradient], Any]:
        """The results, and the `wanted` gradients of some sides' logits and of what is given."""
        sides = self.sides(chunk, x)
        if (of := wanted.only_side) is not None:
            counted = jax.tree.map(lambda cotangent: where_kept(x.kept, cotangent), cotangents)
            # Such a gradient is 0 at a logit of -inf, so it needs no mask of its own.
            if found := self.function.with_gradient(_masked(sides), x.given_for_kept, counted, of):
                results, gradient = found
                return self.finished(chunk, x, results), {of: sides[of].rounded(gradient)}, None

        def run(logits: dict[int, Dense], given: Any) -> tuple[dict[str, Array], PerToken]:
            moved = tuple(overlaid(side, logits.get(i, side)) for i, side in enumerate(sides))
            inputs = dataclasses.replace(x, given=overlaid(x.given, given))
            results = self._applied(chunk, inputs, moved)
            return named(only(results, cotangents)), results

        point = {i: floats_of(sides[i]) for i in wanted.moving_sides}, only(x.given, wanted.given)
        _, pull, results = jax.vjp(run, *point, has_aux=True)
        d_logits, d_given = pull(named(cotangents))
        return results, {i: d.rounded(Gradient(d.values)) for i, d in d_logits.items()}, d_given

    def has_common_work(self, mapped: Inputs) -> bool:
        return not all(mapped.head(i).bare.has_factors for i in self.heads)

    def common(self, chunk: Chunk, x: Inputs, mapped: Inputs) -> dict[int, Made]:
        """What all the examples share of each head's logits."""
        sides, made = self.on_shard(chunk, x), {}
        for i in self.heads:
            if not mapped.head(i).bare.has_factors:
                is_whole = not mapped.head(i).has_factors
                shared = sides[i] if is_whole else sides[i].bare
                made[i] = Made(shared.logits(chunk, x.kept).values, is_whole)
        return made


def _masked(sides: Sides) -> Sides:
    return tuple(side.masked() for side in sides)


def _in_dtype_of(side: AnyLogits, wanted: AnyLogits) -> AnyLogits:
    """An array's gradient has the array's dtype. A head's products are told theirs."""
    if not isinstance(side, Dense) or is_empty(wanted):
        return side
    return dataclasses.replace(side, values=side.values.astype(wanted.rows.dtype))
