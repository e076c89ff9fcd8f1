"""A user's function of one token, traced, checked and ready to be applied to a chunk."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxlp._core.jax_internals.program import Program
from jaxlp._core.jax_internals.tracing import is_traced, max_dim
from jaxlp._core.sharding.specs import spec_of
from jaxlp._core.types import BF16, F16, INT32, Size, is_float, is_symbolic
from jaxlp._loss.function import PerToken
from jaxlp._loss.tokens import Tokens

Arguments = tuple[Array | None, ...]  # None stands in the place of each row of logits.

# XLA fuses most of a function's intermediates away. About this share of them reaches memory.
_STORED_SHARE = 8
# An array up to this size, or that of a row, costs little to copy for each token.
_MOST_COPIED = 256


@dataclasses.dataclass(frozen=True)
class UsersFunction:
    """Its results are a loss and `aux`. Without a loss, all that it returns counts as `aux`.

    Attributes:
      own_floats: the size of a token's rows, and of what is copied for it.
      is_copied: for each array that it closes over, whether it has 16 bits and is small.
      loss_dtype: what its loss is converted to, or None if it has no loss.
      aux_structure: how the flat `aux` is returned, with these dtypes.
    """

    program: Program
    own_floats: Size
    is_copied: tuple[bool, ...]
    loss_dtype: np.dtype | None
    has_aux: bool
    aux_structure: Any = dataclasses.field(repr=False)
    aux_dtypes: tuple[np.dtype, ...]

    @classmethod
    def of(
        cls, function: Callable[..., Any], tokens: Tokens, arrays: Arguments, has_aux: bool
    ) -> tuple["UsersFunction", tuple[Array, ...]]:
        """Also returns the arrays that it closes over."""
        rank = len(tokens.logits.tokens)
        rows = [jax.ShapeDtypeStruct((side.classes.total,), side.wide) for side in tokens.sides]
        others = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[rank:], x.dtype), arrays)
        program, closed_over, results = Program.of(function, *_in_order(rows, others))
        _check(program, closed_over, arrays, results)

        has_loss = has_aux or tokens.factors is not None or tokens.reduction != "none"
        aux = _beside_the_loss(results, has_aux) if has_loss else results
        aux_types, structure = jax.tree.flatten(aux)
        is_copied = tuple(_is_small_and_narrow(array, rows[0].size) for array in closed_over)
        own = *rows, *itertools.compress(closed_over, is_copied)
        traced = cls(
            program,
            own_floats=sum(array.size for array in own),
            is_copied=is_copied,
            loss_dtype=tokens.logits.wide if has_loss else None,
            has_aux=has_aux,
            aux_structure=structure,
            aux_dtypes=tuple(type_.dtype for type_ in aux_types),
        )
        return traced, tuple(closed_over)

    @property
    def floats_held(self) -> Size:
        """For each token: its rows, and what it makes of them."""
        sizes = [type_.size for _, types in self.program.steps() for type_ in types]
        largest = functools.reduce(max_dim, sizes, 0)
        return max_dim(self.own_floats + largest // 2, sum(sizes) // _STORED_SHARE)

    @property
    def needs_its_cotangent(self) -> bool:
        """Whether its backward pass depends on the cotangent's size, and so cannot run early.

        fp16 needs its loss scale, and a custom rule may clip.
        """
        in_fp16 = any(type_.dtype == F16 for _, types in self.program.steps() for type_ in types)
        return in_fp16 or any("custom_vjp" in name for name, _ in self.program.steps())

    @property
    def needs_real_inputs(self) -> bool:
        """Whether it might hang or raise on the inputs of a token that is not kept."""
        return any(name == "while" or "callback" in name for name, _ in self.program.steps())

    def for_each(
        self, rows: Sequence[Array], arrays: Arguments, closed_over: Sequence[Array]
    ) -> PerToken:
        # With a copy for each token, a 16-bit array's gradient is summed in f32 inside a chunk too.
        is_mapped = [
            copied and array.dtype.itemsize > 2
            for array, copied in zip(closed_over, self.is_copied, strict=True)
        ]
        closed_over = [
            jax.lax.broadcast(array, rows[0].shape[:1]) if mapped else array
            for array, mapped in zip(closed_over, is_mapped, strict=True)
        ]
        inputs = [*closed_over, *_in_order(rows, arrays)]
        results = list(self.program.for_each(inputs, is_mapped + [True] * len(arrays)))
        loss: Any = None if self.loss_dtype is None else results.pop(0).astype(self.loss_dtype)
        # Devices add up their terms of a result, which bools cannot do.
        return PerToken(loss, tuple(y.astype(INT32) if y.dtype == bool else y for y in results))

    def returned(self, loss: Array, aux: Sequence[Array]) -> Any:
        """In the form that the function gave its own results."""
        leaves = [y.astype(dtype) for y, dtype in zip(aux, self.aux_dtypes, strict=True)]
        tree = jax.tree.unflatten(self.aux_structure, leaves)
        if self.loss_dtype is None:
            return tree
        return (loss, tree) if self.has_aux else loss


def _is_small_and_narrow(array: Array, row: Size) -> bool:
    if array.dtype not in (BF16, F16):
        return False
    return is_symbolic(array.size, row) or array.size <= max(row, _MOST_COPIED)


def _in_order(rows: Sequence[Any], arrays: Sequence[Any]) -> list[Any]:
    """The function's arguments, with the rows in the places that have None."""
    remaining = iter(rows)
    return [next(remaining) if array is None else array for array in arrays]


def _check(program: Program, closed_over: Sequence[Any], arrays: Arguments, results: Any) -> None:
    if effects := program.unsupported_effects():
        raise ValueError(
            "function must have no collectives and no effects other than jax.debug's; "
            f"got {', '.join(effects)}"
        )
    for array in closed_over:
        if not is_traced(array) and any(spec_of(array)):
            raise ValueError(
                f"function closes over a sharded constant, {jax.typeof(array)}. Pass it through "
                "jit as an argument, or replicate it."
            )
    for array in jax.tree.leaves((closed_over, arrays, results)):
        if jax.dtypes.issubdtype(array.dtype, np.complexfloating):
            raise TypeError(
                f"function must take, close over and return real arrays; got {array.dtype}"
            )
    for result in jax.tree.leaves(results):
        if jax.dtypes.issubdtype(result.dtype, jax.dtypes.extended):
            raise TypeError(f"function must return numeric arrays; got {result.dtype}")


def _beside_the_loss(results: Any, has_aux: bool) -> Any:
    is_pair = isinstance(results, tuple | list) and len(results) == 2
    if has_aux and not is_pair:
        raise TypeError(f"with has_aux, function must return a pair (loss, aux); got {results}")
    loss, aux = results if has_aux else (results, None)
    if getattr(loss, "shape", None) != () or not is_float(loss.dtype):
        raise TypeError(
            "with weights, has_aux or a reduction, function must return a float scalar as its "
            f"loss; got {loss}"
        )
    return aux
