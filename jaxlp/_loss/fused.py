"""A chunk's products and its statistics in one CPU kernel each way. See cc/loss/head_args.h."""

import dataclasses
from collections.abc import Mapping

import jax.numpy as jnp
from jax import Array

from jaxlp._core import backends
from jaxlp._core.arithmetic import ceil_div
from jaxlp._core.body import Chunk, added
from jaxlp._core.kernel import Buffer, call
from jaxlp._core.types import BF16, F32, Arrays, pick
from jaxlp._loss import kernels
from jaxlp._loss.product_kernel import has_product_kernel
from jaxlp._loss.shards import own_operands
from jaxlp._loss.types import LABEL_SUMS, Projection, RowOptions

_FORWARD = "jaxlp_linear_forward"
_BACKWARD = "jaxlp_linear_backward"


def applies(chunk: Chunk, projection: Projection) -> bool:
    if not (has_product_kernel(chunk.shard) and chunk.shard.has_kernel(_FORWARD, portable=False)):
        return False
    depth = chunk.shard.sizes["depth"]
    whole_pairs = projection.dtype == BF16 and depth > 0 and depth % 2 == 0
    # These kernels have no derivatives.
    no_rules_needed = not chunk.derivatives or chunk.is_first_gradient
    return chunk.packed and whole_pairs and no_rules_needed


@dataclasses.dataclass(frozen=True)
class Passes:
    projection: Projection
    rows: RowOptions
    x: Arrays

    def forward(self) -> tuple[Arrays, Array]:
        """This device's statistics, and the logits in an order that only `backward` reads."""
        tokens = len(self.x["hidden"])
        block = backends.cpu.logits_block
        logits = Buffer((ceil_div(self.rows.classes.length, block), tokens, block), F32)
        statistics = dict.fromkeys(("max", *LABEL_SUMS), Buffer((tokens,), F32))
        found = self._call(
            _FORWARD,
            operands={"bias": self.x["bias"].astype(F32) if "bias" in self.x else None},
            results=statistics | {"logits": logits},
        )
        return pick(found, statistics), found["logits"]

    def backward(self, logits: Array, given: Arrays, totals: Mapping[str, Array | None]) -> Arrays:
        """`given` holds `max` and the cotangents of the sums."""
        shapes = {
            "hidden": self.x["hidden"].shape,
            "head": self.x["head"].shape,
            "bias": (self.rows.classes.length,),
        }
        so_far = totals.get("head")
        found = self._call(
            _BACKWARD,
            operands={**pick(given, ["max", *LABEL_SUMS]), "logits": logits, "so_far": so_far},
            results={n: Buffer(shape, F32) if n in totals else None for n, shape in shapes.items()},
        )
        return added(pick(found, totals), pick(totals, ["bias"]))

    def _call(
        self,
        target: str,
        operands: Mapping[str, Array | None],
        results: Mapping[str, Buffer | None],
    ) -> Arrays:
        hidden = self.x["hidden"].astype(BF16)
        labels = kernels.operands_of(own_operands(self.x, self.rows), kernels.LABEL_OPERANDS)
        scratch = backends.cpu.linear_scratch_bytes(*hidden.shape, self.rows.classes.length)
        attributes = {"head_transposed": self.projection.layout == "dv"}
        return call(
            target,
            operands={"hidden": hidden, "head": self.x["head"], **labels, **operands},
            results={**results, "scratch": Buffer((scratch,), jnp.uint8)},
            attributes=kernels.row_attributes(self.rows) | attributes,
            in_place={"so_far": "head"} if "so_far" in operands else None,
        )
