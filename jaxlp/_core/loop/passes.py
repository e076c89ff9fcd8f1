"""A pass is one trip of the loop: for a body's values, or for a derivative of another pass.

Its arrays go by name. `d1.head` is the tangent or the cotangent of `head` in the first derivative
taken, and `d2.d1.head` is that array's in the second. Each has the axes of `head`.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxlp._core.loop.body import TOKENS, Body, Chunk, Modes, as_declared
from jaxlp._core.operation.base import Structure
from jaxlp._core.records import added, jvp_of, named, omit, pick, without_constants
from jaxlp._core.sharding.signature import Axes, Shard
from jaxlp._core.types import Arrays, Size, is_float, sum_dtype

DTypes = Mapping[str, np.dtype]
_Value = TypeVar("_Value")


class Pass:
    """`step` adds one chunk's results to the `totals` of the earlier ones.

    It may round each result to its dtype in `rounding`.
    """

    @property
    def axes(self) -> Mapping[str, Axes]:
        """Of each input and result."""
        raise NotImplementedError

    @property
    def results(self) -> DTypes:
        raise NotImplementedError

    def step(self, chunk: Chunk, x: Arrays, totals: Arrays, rounding: DTypes) -> Arrays:
        raise NotImplementedError

    def pull(
        self, chunk: Chunk, x: Arrays, cotangents: Arrays, wanted: DTypes, totals: Arrays
    ) -> tuple[Arrays, Arrays]:
        """As in `Body.pull`."""
        # Cotangents have their primals' dtypes, and these have yet to be summed.
        wide = {name: x[name].astype(sum_dtype(x[name].dtype)) for name in wanted}

        def run(moved: Arrays) -> tuple[Arrays, Arrays]:
            results = self.step(chunk, x | moved, {}, {})
            return {n: results[n].astype(c.dtype) for n, c in cotangents.items()}, results

        _, pullback, results = jax.vjp(run, wide, has_aux=True)
        (gradients,) = pullback(cotangents)
        return results, added(gradients, totals)

    def is_per_token(self, name: str) -> bool:
        return TOKENS in self.axes[name]

    @property
    def derivatives(self) -> Sequence["Derivative"]:
        """Those that have been taken to get this pass, first to last."""
        return ()

    @property
    def underived(self) -> "Values":
        first = self.derivatives[0].inner if self.derivatives else self
        assert isinstance(first, Values)
        return first

    @property
    def modes(self) -> Modes:
        return ["forward" if isinstance(d, Jvp) else "reverse" for d in self.derivatives]

    @property
    def gradients_of(self) -> Mapping[str, str]:
        """For each result that is a gradient, or the tangent of one, the input that it is like."""
        return {}

    @property
    def estimate(self) -> "Pass | None":
        """What runs in its place, if `Body.estimator` applies."""
        return None

    def floats_held(self, shard: Shard) -> Size:
        """Each derivative doubles them, except that a first gradient is mostly in 16 bits."""
        doublings = len(self.modes) - (self.modes[:1] == ["reverse"])
        return self.underived.body.floats_held(shard, self.modes) * 2**doublings


def origin(name: str) -> str:
    """The input or result that an array is a derivative of."""
    return name.rpartition(".")[-1]


def named_results(results: object) -> dict[str, Any]:
    """Under names that no input has."""
    return named({"results": results})


@dataclasses.dataclass(frozen=True)
class Values(Pass):
    """The body itself. This is where its records and the loop's names meet."""

    body: Body[Any, Any]
    inputs: Structure
    outputs: Structure
    named_axes: tuple[tuple[str, Axes], ...]
    dtypes: tuple[np.dtype, ...]
    new_sizes: tuple[tuple[str, Size], ...]  # Of the axes that only results have.

    @classmethod
    def of(cls, body: Body[Any, Any], x: object) -> "Values":
        results = body.results(x)
        types = named_results(results)
        inputs = {name: operand.axes for name, operand in named(body.axes(x)).items()}
        outputs = {n: o.axes for n, o in named_results(as_declared(results, 1, "result")).items()}
        known = {axis for axes in inputs.values() for axis in axes}
        sizes = [pair for n in types for pair in zip(outputs[n], types[n].shape, strict=True)]
        return cls(
            body,
            inputs=Structure.of(x),
            outputs=Structure.of({"results": results}),
            named_axes=tuple((inputs | outputs).items()),
            dtypes=tuple(type_.dtype for type_ in types.values()),
            new_sizes=tuple((axis, size) for axis, size in sizes if axis not in known),
        )

    @property
    def axes(self) -> Mapping[str, Axes]:
        return dict(self.named_axes)

    @property
    def results(self) -> DTypes:
        return dict(zip(self.outputs.names, self.dtypes, strict=True))

    @property
    def constants(self) -> list[str]:
        """The inputs that lie in a `Constant`, which their names alone do not show."""
        inputs = self.inputs.packed(self.inputs.names)
        return list(omit(named(inputs), named(without_constants(inputs))))

    def results_record(self, arrays: Arrays) -> Any:
        return self.outputs.filled(arrays).get("results")

    def step(self, chunk: Chunk, x: Arrays, totals: Arrays, rounding: DTypes) -> Arrays:
        return added(named_results(self.body.values(chunk, self.inputs.filled(x))), totals)

    def pull(
        self, chunk: Chunk, x: Arrays, cotangents: Arrays, wanted: DTypes, totals: Arrays
    ) -> tuple[Arrays, Arrays]:
        types = {name: jax.ShapeDtypeStruct(x[name].shape, wanted[name]) for name in wanted}
        by_hand = self.body.pull(
            chunk,
            self.inputs.filled(x),
            self.results_record(cotangents),
            self.inputs.filled(types),
            self.inputs.filled(totals),
        )
        if by_hand is None:
            return super().pull(chunk, x, cotangents, wanted, totals)
        results, gradients = by_hand
        return named_results(results), pick(named(gradients), wanted)

    def prepared(self, chunk: Chunk, x: Arrays) -> Arrays:
        """`Body.prepared` of the inputs, and of each of their derivatives."""
        found = dict(x)
        for prefix in sorted({name.removesuffix(origin(name)) for name in x}):
            inputs = self.inputs.packed([x.get(prefix + name) for name in self.inputs.names])
            ready = self.body.prepared(chunk, inputs, is_derivative=bool(prefix))
            found |= {prefix + name: array for name, array in named(ready).items()}
        return found

    def has_common_work(self, mapped: Arrays) -> bool:
        return self.body.has_common_work(self.inputs.filled(mapped))

    def common(self, chunk: Chunk, x: Arrays, mapped: Arrays) -> Any:
        return self.body.common(chunk, self.inputs.filled(x), self.inputs.filled(mapped))


@dataclasses.dataclass(frozen=True)
class Derivative(Pass):
    """`with_results` says whether it also returns the results of `inner`."""

    inner: Pass
    with_results: bool

    @property
    def axes(self) -> Mapping[str, Axes]:
        inner = self.inner.axes
        return self.joined(inner, inner)

    @property
    def derivatives(self) -> Sequence["Derivative"]:
        return (*self.inner.derivatives, self)

    @property
    def prefix(self) -> str:
        return f"d{len(self.derivatives)}."

    def joined(self, values: Mapping[str, _Value], d: Mapping[str, _Value]) -> dict[str, _Value]:
        """Arrays and their derivatives `d`, in one mapping."""
        return {**values, **{self.prefix + name: x for name, x in d.items()}}

    def parted(self, both: Mapping[str, _Value]) -> tuple[dict[str, _Value], dict[str, _Value]]:
        marked = [name for name in both if name.startswith(self.prefix)]
        return omit(both, marked), {name.removeprefix(self.prefix): both[name] for name in marked}

    def _returned(self, y: Mapping[str, _Value], d: Mapping[str, _Value]) -> dict[str, _Value]:
        return self.joined(y if self.with_results else {}, d)


@dataclasses.dataclass(frozen=True)
class Jvp(Derivative):
    """Takes tangents of some inputs, and returns those of the results."""

    @property
    def results(self) -> DTypes:
        results = self.inner.results
        return self._returned(results, {n: t for n, t in results.items() if is_float(t)})

    @property
    def gradients_of(self) -> Mapping[str, str]:
        return self._returned(self.inner.gradients_of, self.inner.gradients_of)

    def step(self, chunk: Chunk, x: Arrays, totals: Arrays, rounding: DTypes) -> Arrays:
        x, dx = self.parted(x)
        totals, d_totals = self.parted(totals)
        # The tangent of adding to a total adds to that total's tangent, in place just as well.
        totals = {name: jnp.zeros_like(d) for name, d in d_totals.items()} | totals
        inner_rounding, _ = self.parted(rounding)

        def run(both: tuple[Arrays, Arrays]) -> Arrays:
            return self.inner.step(chunk, *both, inner_rounding)

        return self._returned(*jvp_of(run, (x, totals), (dx, d_totals)))


@dataclasses.dataclass(frozen=True)
class Vjp(Derivative):
    """Takes cotangents of some results, and returns gradients with these names and dtypes."""

    gradients: tuple[tuple[str, np.dtype], ...]

    @property
    def results(self) -> DTypes:
        return self._returned(self.inner.results, dict(self.gradients))

    @property
    def gradients_of(self) -> Mapping[str, str]:
        return self._returned(self.inner.gradients_of, {name: name for name, _ in self.gradients})

    @property
    def estimate(self) -> Pass | None:
        values = self.inner
        if not isinstance(values, Values):
            return None
        body = values.body.estimator(values.inputs.filled(dict(self.gradients)))
        if body is None:
            return None
        return dataclasses.replace(self, inner=dataclasses.replace(values, body=body))

    def step(self, chunk: Chunk, x: Arrays, totals: Arrays, rounding: DTypes) -> Arrays:
        x, cotangents = self.parted(x)
        totals, d_totals = self.parted(totals)
        _, rounded = self.parted(rounding)
        wanted = {name: rounded.get(name, sum_dtype(dtype)) for name, dtype in self.gradients}
        y, gradients = self.inner.pull(chunk, x, cotangents, wanted, d_totals)
        return self._returned(added(y, totals), gradients)
