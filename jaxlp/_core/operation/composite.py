"""An operation that stands for other operations, so that one of its rules can do better."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from jaxlp._core.jax_internals.primitives import Target
from jaxlp._core.jax_internals.tracing import output_types
from jaxlp._core.operation.base import Operation, Structure, X, Y, pull_back
from jaxlp._core.operation.batch import Batch, Mapped
from jaxlp._core.records import jvp_of


class Composite(Operation[X, Y]):
    """Each rule that a subclass leaves alone transforms `parts`."""

    def parts(self, x: X) -> Y:
        raise NotImplementedError

    def result_types(self, types: X) -> Y:
        mesh = jax.sharding.get_abstract_mesh()
        return _types_of_parts(self, mesh, Structure.of(types), *jax.tree.leaves(types))

    def lowering(self, target: Target, types: X) -> Callable[[X], Y]:
        return self.parts

    def jvp(self, x: X, dx: X) -> tuple[Y, Y]:
        return jvp_of(self.parts, x, dx)

    def transpose(self, known: X, linear: X, cotangents: Y) -> X:
        return pull_back(self.parts, known, linear, cotangents)

    def batch(self, batch: Batch[X]) -> Mapped[Y]:
        return Mapped(jax.vmap(self.parts, (batch.in_axes,))(batch.operands))


@functools.lru_cache(maxsize=256)
def _types_of_parts(
    operation: Composite[Any, Any], _mesh: object, structure: Structure, *types: Any
) -> Any:
    return output_types(operation.parts, structure.packed(types))
