"""Operations: JAX primitives that take one record and return another."""

import dataclasses
import functools
import re
from collections.abc import Callable, Hashable
from typing import Any, ClassVar, Generic, TypeVar

import jax

from jaxlp._core.jax_internals import primitives
from jaxlp._core.jax_internals.primitives import Part, Primitive, Target
from jaxlp._core.jax_internals.tracing import Values, gradient_spec, zeros_of
from jaxlp._core.operation.batch import Batch, Mapped
from jaxlp._core.records import is_empty, named, only, overlaid, rebuilt, without_constants
from jaxlp._core.sharding.specs import mesh_of, plainly_typed, varying_axes, varying_over, with_spec

X = TypeVar("X")
Y = TypeVar("Y")
Smaller = tuple["Operation[Any, Any]", Any, Any]  # An operation, its operands and its results.


class Operation(Generic[X, Y]):
    """Each subclass is a frozen dataclass and a primitive. Its fields are the static parameters.

    Calling one binds the primitive. Its operands `X` and its results `Y` are each a record or one
    array. None stands for an absent operand, and for a tangent or cotangent that is zero.
    """

    primitive: ClassVar[Primitive]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        name = "jaxlp" + re.sub("(?=[A-Z])", "_", cls.__name__.lstrip("_")).lower()
        cls.primitive = primitives.define(name, cls.known_part is not Operation.known_part)

    def __call__(self, x: X) -> Y:
        varying = varying_axes(*jax.tree.leaves(x))
        x = jax.tree.map(lambda operand: varying_over(varying, _summed(operand)), x)
        types = jax.tree.map(jax.typeof, x)
        results = self.result_types(types)
        call = _Call.of(self, x, results)
        mesh = mesh_of(types)
        may_be_auto = mesh.empty or bool(mesh.auto_axes and not mesh.manual_axes)
        found = primitives.bind(call, jax.tree.leaves(x), jax.tree.leaves(results), may_be_auto)
        return call.results.packed(found)

    def result_types(self, types: X) -> Y:
        raise NotImplementedError

    def lowering(self, target: Target, types: X) -> Callable[[X], Y]:
        """The JAX function that takes the operation's place in a compiled program."""
        raise NotImplementedError

    def jvp(self, x: X, dx: X) -> tuple[Y, Y | None]:
        """The results, and their tangents."""
        raise NotImplementedError

    def transpose(self, known: X, linear: X, cotangents: Y) -> X:
        """The cotangents of the operands whose types `linear` holds."""
        raise NotImplementedError

    def batch(self, batch: Batch[X]) -> Mapped[Y]:
        raise NotImplementedError

    def split(self, x: X, known: X) -> Y | None:
        """Where only some operands are `known`: the results, from ops that keep the two apart."""
        return None

    def known_part(self, x: X, known: X, y: Y) -> Smaller | None:
        """Under `jax.checkpoint`, what can be computed at once from the `known` operands."""
        return None

    def pruned(self, x: X, y: Y, used: Y) -> Smaller | None:
        """A cheaper call that has all the `used` results."""
        return None


def pull_back(function: Callable[[X], Y], known: X, linear: X, cotangents: Y) -> X:
    """Applies the transpose of a function that is linear in some of its operands."""

    def push(moved: X) -> dict[str, Any]:
        return named(only(function(overlaid(known, moved)), cotangents))

    (gradients,) = jax.linear_transpose(push, jax.tree.map(zeros_of, linear))(named(cotangents))
    return gradients


def _summed(operand: jax.Array) -> jax.Array:
    return plainly_typed(operand) if jax.typeof(operand).sharding.spec.unreduced else operand


@dataclasses.dataclass(frozen=True)
class Structure:
    """A record without its arrays."""

    tree: jax.tree_util.PyTreeDef

    @classmethod
    def of(cls, arrays: object) -> "Structure":
        return cls(jax.tree.structure(arrays))

    @functools.cached_property
    def _places(self) -> Any:
        return self.tree.unflatten(range(self.tree.num_leaves))

    @functools.cached_property
    def names(self) -> list[str]:
        return list(named(self._places))

    def filled(self, values: dict[str, Any]) -> Any:
        return rebuilt(self._places, values)

    def packed(self, values: Values) -> Any:
        return self.filled(dict(zip(self.names, values, strict=True)))

    def listed(self, arrays: object) -> Values:
        return list(map(named(arrays).get, self.names))


@dataclasses.dataclass(frozen=True, repr=False)
class _Call:
    """An operation's rules, on the lists that JAX passes."""

    operation: Operation[Any, Any]
    operands: Structure
    results: Structure

    @classmethod
    def of(cls, operation: Operation[Any, Any], x: object, y: object) -> "_Call":
        return cls(operation, Structure.of(x), Structure.of(y))

    def __repr__(self) -> str:
        return f"{self.operation}({', '.join(self.operands.names)})"

    @property
    def primitive(self) -> Primitive:
        return self.operation.primitive

    def result_types(self, types: Values) -> Values:
        return self.results.listed(self.operation.result_types(self.operands.packed(types)))

    def lowering(self, target: Target, types: Values) -> Callable[[Values], Values]:
        function = self.operation.lowering(target, self.operands.packed(types))
        mesh = mesh_of(types)

        def run(arrays: Values) -> Values:
            with jax.sharding.use_abstract_mesh(mesh):
                return self.results.listed(function(self.operands.packed(arrays)))

        return run

    def jvp(self, primals: Values, tangents: Values) -> tuple[Values, Values]:
        x, dx = self.operands.packed(primals), without_constants(self.operands.packed(tangents))
        y, dy = (self.operation(x), None) if is_empty(dx) else self.operation.jvp(x, dx)
        return self.results.listed(y), self.results.listed(dy)

    def transpose(self, known: Values, linear: Values, cotangents: Values) -> Values:
        found = None
        if not is_empty(cotangents):
            operands = self.operands.packed(known), self.operands.packed(linear)
            found = self.operation.transpose(*operands, self.results.packed(cotangents))
        return list(map(_typed_like, linear, self.operands.listed(found)))

    def batch(
        self, values: Values, axes: Values, size: int, mesh_axis: Hashable
    ) -> tuple[Values, Values]:
        x = self.operands.packed(values)
        if is_empty(axes):
            return self.results.listed(self.operation(x)), self.results.listed(None)
        found = self.operation.batch(Batch(x, named(self.operands.packed(axes)), size, mesh_axis))
        result_axes = [
            found.axis if y is None else None for y in self.results.listed(found.unmapped)
        ]
        return self.results.listed(found.results), result_axes

    def split(self, values: Values, known: Values) -> Values | None:
        found = self.operation.split(self.operands.packed(values), self.operands.packed(known))
        return None if found is None else self.results.listed(found)

    def known_part(self, operands: Values, known: Values, results: Values) -> Part | None:
        x, y = self.operands.packed(operands), self.results.packed(results)
        return _part(self.operation.known_part(x, self.operands.packed(known), y))

    def pruned(self, operands: Values, results: Values, used: Values) -> Part | None:
        x, y = self.operands.packed(operands), self.results.packed(results)
        return _part(self.operation.pruned(x, y, self.results.packed(used)))


def _part(smaller: Smaller | None) -> Part | None:
    if smaller is None:
        return None
    _, x, y = smaller
    return Part(_Call.of(*smaller), jax.tree.leaves(x), jax.tree.leaves(y))


def _typed_like(primal: Any, cotangent: jax.Array | None) -> jax.Array | None:
    if primal is None or cotangent is None:
        return None
    return with_spec(cotangent.astype(primal.dtype), gradient_spec(primal))
