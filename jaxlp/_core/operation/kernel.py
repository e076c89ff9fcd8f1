"""Custom calls, and the one choice between a kernel and the `jax.numpy` that stands in for it."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Generic, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxlp._core.jax_internals.primitives import on_cuda_only
from jaxlp._core.records import Placeholder, omit
from jaxlp._core.sharding.signature import Shard
from jaxlp._core.sharding.specs import varying_axes, varying_over
from jaxlp._core.types import F32, Shape

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_Key = TypeVar("_Key")


@dataclasses.dataclass(frozen=True)
class Buffer(Placeholder):
    """One result of a custom call.

    Attributes:
      in_place_of: the operand that it overwrites, if the call has that one.
      may_overlap: an operand that the handler lets it lie over. See `call`.
    """

    shape: Shape
    dtype: DTypeLike
    in_place_of: str | None = None
    may_overlap: str | None = None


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
    results: Any,
    attributes: Mapping[str, object],
) -> Any:
    """The custom call. cc/ffi/decode_*.h says what each takes, and in which order.

    `results` holds a `Buffer` for each, in tuples and records, and so does what it returns. C++
    sees None as an empty buffer, and scratch as one more result.

    On a GPU, XLA may read an operand from a slice of an array and write a result into any other
    slice of it. A barrier on either one prevents that, but makes XLA copy it if it is a slice. So
    the results get barriers, and the operands only if one of them is written to. `may_overlap`
    spares one result and one operand. The array that this result updates must not depend on the
    call's other results, or XLA's fusion makes a cycle.
    """
    listed, structure = jax.tree.flatten(results, is_leaf=lambda node: node is None)
    buffers = {place: buffer for place, buffer in enumerate(listed) if buffer is not None}
    if any(buffer.in_place_of or buffer.may_overlap for buffer in buffers.values()):
        spared = [buffer.may_overlap for buffer in buffers.values()]
        operands = {**operands, **_kept_apart(omit(operands, spared))}
    # XLA's fusion may take an int4 for a byte when it finds where a slice begins.
    packed = {n: x for n, x in operands.items() if x is not None and x.dtype == jnp.int4}
    operands = {**operands, **_kept_apart(packed)}
    aliases = {
        list(operands).index(buffer.in_place_of): place
        for place, buffer in buffers.items()
        if operands.get(buffer.in_place_of) is not None
    }
    arrays = [jnp.zeros(0, F32) if x is None else x for x in operands.values()]
    types = [jax.ShapeDtypeStruct(*((b.shape, b.dtype) if b else ((0,), F32))) for b in listed]
    outputs = jax.ffi.ffi_call(target, types, input_output_aliases=aliases)(*arrays, **attributes)

    varying = varying_axes(*arrays)  # `ffi_call` does not pass these on.
    found = {place: varying_over(varying, outputs[place]) for place in buffers}
    found |= _kept_apart({place: x for place, x in found.items() if not buffers[place].may_overlap})
    return jax.tree.unflatten(structure, map(found.get, range(len(listed))))


def _kept_apart(arrays: Mapping[_Key, Array | None]) -> dict[_Key, Array]:
    present = {key: x for key, x in arrays.items() if x is not None}
    if not present:
        return {}
    return dict(zip(present, _gpu_barriers(*present.values()), strict=True))


def _behind_barriers(*arrays: Array) -> list[Array]:
    # One for each, since XLA's fusion has a mode that looks through the barrier of a tuple.
    return [jax.lax.optimization_barrier(x) for x in arrays]


_gpu_barriers = on_cuda_only("jaxlp_gpu_barriers", _behind_barriers)
