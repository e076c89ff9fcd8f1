"""Custom calls, and the one choice between a kernel and the `jax.numpy` that stands in for it."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Generic, NamedTuple, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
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
) -> Arrays:
    """The custom call. cc/ffi/decode_*.h says what each takes, and in which order.

    C++ sees an absent operand or result as an empty buffer, and scratch as one more result.
    `in_place` names, for an operand, the result that takes its place.
    """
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
    return {name: varying_over(varying, x) for name, x in found.items() if results[name]}
