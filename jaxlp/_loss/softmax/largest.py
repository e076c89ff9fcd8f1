"""The largest logits of each row."""

import dataclasses

import jax

from jaxlp._core.jax_internals.tracing import min_dim
from jaxlp._core.sharding.signature import Shard
from jaxlp._core.sharding.specs import MeshAxes
from jaxlp._core.sharding.split import side_by_side
from jaxlp._core.types import Size, is_symbolic
from jaxlp._loss.on_rows import CLASSES, OnRows
from jaxlp._loss.softmax import kernels
from jaxlp._loss.softmax.operations import rows_on
from jaxlp._loss.softmax.plain import first_of
from jaxlp._loss.softmax.rows import Largest, Rows
from jaxlp._loss.softmax.shards import in_all_classes, own_operands


def largest(x: Rows, k: Size) -> Largest:
    """Up to `k` of whole rows, also where the caller splits the classes. They are constants."""
    own = FindLargest(_at_most(k, x.classes.length))(jax.lax.stop_gradient(x))
    return largest_of_all(own, x.classes.axes, k)


def largest_of_all(own: Largest, over: MeshAxes, k: Size) -> Largest:
    """From those of each device along `over`."""
    return first_of(jax.tree.map(lambda x: side_by_side(x, over), own), k) if over else own


def _at_most(k: Size, length: Size) -> Size:
    return k if is_symbolic(length) and not is_symbolic(k) else min_dim(k, length)


@dataclasses.dataclass(frozen=True)
class FindLargest(OnRows[Rows, Largest]):
    k: Size

    def buffers(self, x: Rows) -> Largest:
        return kernels.largest_buffers(x, self.k)

    def run(self, shard: Shard, x: Rows) -> Largest:
        shard, x = rows_on(shard, x)
        own = kernels.largest(shard, own_operands(x), _at_most(self.k, x.classes.length))
        own = Largest(own.values, in_all_classes(own.classes, x.classes))
        return largest_of_all(own, shard.mesh_axes([CLASSES]), self.k)
