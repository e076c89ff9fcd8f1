"""Custom calls, and the one choice between a kernel and the `jax.numpy` that stands in for it."""

import dataclasses
from collections.abc import Callable, Collection, Mapping
from typing import Generic, NamedTuple, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.typing import DTypeLike

from jaxlp._core.signature import Shard
from jaxlp._core.specs import varying_axes, varying_over
from jaxlp._core.types import Arrays, Shape

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


class Buffer(NamedTuple):
    shape: Shape
    dtype: DTypeLike


@dataclasses.dataclass(frozen=True)
class Kernel(Generic[_Arguments, _Result]):
    """Two functions with one meaning. Calling it, with a `Shard` first, runs the right one."""

    target: str
    custom_call: Callable[_Arguments, _Result]
    stand_in: Callable[_Arguments, _Result]

    def runs_on(self, shard: Shard) -> bool:
        return shard.has_kernel(self.target)

    def __call__(
        self, shard: Shard, /, *args: _Arguments.args, **kwargs: _Arguments.kwargs
    ) -> _Result:
        function = self.custom_call if self.runs_on(shard) else self.stand_in
        return function(*args, **kwargs)


def call(
    target: str,
    operands: Mapping[str, Array | None],
    results: Mapping[str, Buffer | None],
    attributes: Mapping[str, object],
    in_place: Mapping[str, str] | None = None,
    may_overlap: Collection[str] = (),
) -> Arrays:
    """The custom call. cc/ffi/decode_*.h says what each takes, and in which order.

    C++ sees an absent operand or result as an empty buffer, and scratch as one more result.
    `in_place` names, for an operand, the result that takes its place.

    On a GPU, XLA may read an operand from a slice of an array and write a result into any other
    slice of it. A barrier on either one prevents that, but makes XLA copy it if it is a slice. So
    the results get barriers, and the operands only if one of them is written to. `may_overlap`
    spares one result, and an operand that the handler lets it lie over. The array that this result
    updates must not depend on the call's other results, or XLA's fusion makes a cycle.
    """
    if in_place or may_overlap:
        operands = {**operands, **_kept_apart(operands, but=may_overlap)}
    arrays = [jnp.zeros(0, jnp.float32) if x is None else x for x in operands.values()]
    types = [jax.ShapeDtypeStruct(*x or Buffer((0,), jnp.float32)) for x in results.values()]
    aliases = {
        list(operands).index(operand): list(results).index(result)
        for operand, result in (in_place or {}).items()
        if operands[operand] is not None
    }
    run = jax.ffi.ffi_call(target, types, input_output_aliases=aliases)
    found = dict(zip(results, run(*arrays, **attributes), strict=True))
    varying = varying_axes(*arrays)  # `ffi_call` does not pass these on.
    found = {name: varying_over(varying, x) for name, x in found.items() if results[name]}
    return found | _kept_apart(found, but=may_overlap)


def _kept_apart(arrays: Mapping[str, Array | None], but: Collection[str]) -> Arrays:
    chosen = {name: x for name, x in arrays.items() if x is not None and name not in but}
    return dict(zip(chosen, _gpu_barriers.bind(*chosen.values()), strict=True))


def _unchanged(*values: _Result) -> list[_Result]:
    return list(values)


def _behind_barriers(*arrays: Array) -> list[Array]:
    # One for each, since XLA's fusion has a mode that looks through the barrier of a tuple.
    return [jax.lax.optimization_barrier(x) for x in arrays]


_gpu_barriers = Primitive("jaxlp_gpu_barriers")
_gpu_barriers.multiple_results = True
_gpu_barriers.def_impl(_unchanged)
_gpu_barriers.def_abstract_eval(_unchanged)
mlir.register_lowering(_gpu_barriers, lambda _, *values: _unchanged(*values))
mlir.register_lowering(_gpu_barriers, mlir.lower_fun(_behind_barriers), platform="cuda")
