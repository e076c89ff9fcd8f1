"""What the loop over chunks computes: a function of one chunk, or a derivative of one.

The array `d1.head` is the tangent or the cotangent of `head` in the first derivative taken, and
`d2.d1.head` is that array's in the second. Each has the axes of `head`.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import ClassVar, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlp._core.signature import Axes, Shard, Sizes
from jaxlp._core.split import Split
from jaxlp._core.types import Arrays, Marker, is_float, pick, sum_dtype

# The two axes that the loop knows. TOKENS comes first in an array that has it.
TOKENS = "tokens"
VOCABULARY = "vocabulary"
# The input that every body has. Where it is false, a token's other inputs may hold anything, and
# the body has to give zeros for it.
KEPT = "kept"

DTypes = Mapping[str, np.dtype]
_Value = TypeVar("_Value")


@dataclasses.dataclass(frozen=True)
class Chunk:
    """What a body may want to know, beside its arrays.

    Attributes:
      vocabulary: the devices that split it each run the body, and their results are added up.
      derivatives: those of the body that the loop is taking, first to last.
      final: the results that nothing more is added to, so that they can be rounded at once.
    """

    shard: Shard
    vocabulary: Split
    derivatives: Sequence["Derivative"]
    final: DTypes

    @property
    def is_first_gradient(self) -> bool:
        """Then nothing will differentiate `pull`."""
        return [type(derivative) for derivative in self.derivatives] == [Vjp]

    def gradient_dtype(self, name: str, wide: np.dtype) -> np.dtype:
        """The dtype that `pull` may round an input's gradient to."""
        return self.final.get(self.derivatives[0].marker.prefix + name, wide)


class Body:
    """A subclass is a frozen dataclass that defines `axes`, `results` and `values`."""

    # Whether it can work on one device's part of the vocabulary. If not, each device gets all.
    splits_vocabulary: ClassVar[bool] = False

    @property
    def axes(self) -> Mapping[str, Axes]:
        """Of each input and result, by name. A result without TOKENS is summed over the chunks."""
        raise NotImplementedError

    @property
    def results(self) -> DTypes:
        raise NotImplementedError

    @property
    def may_ignore(self) -> bool:
        """Whether the caller's KEPT can be false anywhere."""
        return True

    @property
    def new_sizes(self) -> Sizes:
        """Of the axes that only results have."""
        return {}

    def values(self, chunk: Chunk, x: Arrays) -> Arrays:
        """A plain JAX function."""
        raise NotImplementedError

    def floats_held(self, shard: Shard, derivatives: Sequence["Derivative"]) -> int:
        """About how many f32 values it holds for each token of a chunk, before derivatives."""
        return shard.split(VOCABULARY).length

    def prepare(self, chunk: Chunk, name: str, array: Array) -> Array:
        """Work on an input, or a derivative of one, that is done once before the loop.

        It may lengthen VOCABULARY with padding.
        """
        return array

    def pull(
        self, chunk: Chunk, x: Arrays, cotangents: Arrays, totals: Mapping[str, Array | None]
    ) -> tuple[Arrays, Arrays]:
        """The results, and the gradient of each input that `totals` names, added to its total.

        A body may do this by hand. Higher derivatives then differentiate what it writes.
        """
        # Cotangents have their primals' dtypes, and these have yet to be summed.
        wide = {name: x[name].astype(sum_dtype(x[name].dtype)) for name in totals}

        def run(moved: Arrays) -> tuple[Arrays, Arrays]:
            results = self.step(chunk, x | moved, {})
            return {n: results[n].astype(c.dtype) for n, c in cotangents.items()}, results

        _, pullback, results = jax.vjp(run, wide, has_aux=True)
        (gradients,) = pullback(cotangents)
        return results, added(gradients, totals)

    def step(self, chunk: Chunk, x: Arrays, totals: Arrays) -> Arrays:
        """The results, added to those of earlier chunks."""
        return added(self.values(chunk, x), totals)

    def is_per_token(self, name: str) -> bool:
        return TOKENS in self.axes[name]

    @property
    def underived(self) -> "Body":
        return self.derivatives[0].inner if self.derivatives else self

    @property
    def derivatives(self) -> Sequence["Derivative"]:
        """The derivatives that have been taken to get this body, first to last."""
        return ()

    @property
    def gradients_of(self) -> Mapping[str, str]:
        """For each result that is a gradient, or the tangent of one, the input that it is like."""
        return {}


def added(arrays: Arrays, totals: Mapping[str, Array | None]) -> Arrays:
    return arrays | {
        name: total + arrays[name] for name, total in totals.items() if total is not None
    }


def origin(name: str) -> str:
    """The input or result that an array is a derivative of."""
    return name.rpartition(".")[-1]


@dataclasses.dataclass(frozen=True)
class Derivative(Body):
    """`with_results` says whether it also returns the results of `inner`."""

    inner: Body
    with_results: bool

    @property
    def axes(self) -> Mapping[str, Axes]:
        return self.marker.joined(self.inner.axes, self.inner.axes)

    @property
    def derivatives(self) -> Sequence["Derivative"]:
        return (*self.inner.derivatives, self)

    def floats_held(self, shard: Shard, derivatives: Sequence["Derivative"]) -> int:
        """Each derivative doubles them, except that a first gradient is mostly in 16 bits."""
        doubles = isinstance(self, Jvp) or len(self.derivatives) > 1
        return self.inner.floats_held(shard, derivatives) * (2 if doubles else 1)

    def prepare(self, chunk: Chunk, name: str, array: Array) -> Array:
        return self.inner.prepare(chunk, name, array)

    @property
    def marker(self) -> Marker:
        return Marker(f"d{len(self.derivatives)}.")

    def _joined(
        self, results: Mapping[str, _Value], derivatives: Mapping[str, _Value]
    ) -> dict[str, _Value]:
        return self.marker.joined(results if self.with_results else {}, derivatives)


@dataclasses.dataclass(frozen=True)
class Jvp(Derivative):
    """Takes tangents of some inputs, and returns those of the results."""

    @property
    def results(self) -> DTypes:
        results = self.inner.results
        return self._joined(results, {n: dtype for n, dtype in results.items() if is_float(dtype)})

    @property
    def gradients_of(self) -> Mapping[str, str]:
        return self._joined(self.inner.gradients_of, self.inner.gradients_of)

    def step(self, chunk: Chunk, x: Arrays, totals: Arrays) -> Arrays:
        x, dx = self.marker.parted(x)
        totals, d_totals = self.marker.parted(totals)
        moving = {name: x[name].astype(tangent.dtype) for name, tangent in dx.items()}
        # The tangent of adding to a total adds to that total's tangent, in place just as well.
        totals = {name: totals.get(name, jnp.zeros_like(d)) for name, d in d_totals.items()}

        def run(moved: Arrays, totals: Arrays) -> Arrays:
            return self.inner.step(chunk, x | moved, totals)

        y, dy = jax.jvp(run, (moving, totals), (dx, d_totals))
        return pick(self._joined(y, dy), self.results)


@dataclasses.dataclass(frozen=True)
class Vjp(Derivative):
    """Takes cotangents of some results, and returns gradients with these names and dtypes."""

    gradients: tuple[tuple[str, np.dtype], ...]

    @property
    def results(self) -> DTypes:
        return self._joined(self.inner.results, dict(self.gradients))

    @property
    def gradients_of(self) -> Mapping[str, str]:
        return self._joined(self.inner.gradients_of, {name: name for name, _ in self.gradients})

    def step(self, chunk: Chunk, x: Arrays, totals: Arrays) -> Arrays:
        x, cotangents = self.marker.parted(x)
        totals, d_totals = self.marker.parted(totals)
        wanted = {name: d_totals.get(name) for name, _ in self.gradients}
        y, gradients = self.inner.pull(chunk, x, cotangents, wanted)
        return self._joined(added(y, totals), gradients)
