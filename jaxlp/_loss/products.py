"""The matrix products of a head, on one chunk of tokens and one device.

They are the three ways to differentiate one trilinear form,

    sum over t, v, d of  logits[t, v] * hidden[t, d] * head[v, d]

so their derivatives of every order are again these three.
"""

import dataclasses
from collections.abc import Mapping, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlp._core.arithmetic import magnitude
from jaxlp._core.body import KEPT, TOKENS, Chunk, Derivative, Vjp, added, origin
from jaxlp._core.modes import Pair, TwoModes
from jaxlp._core.partitioning import ShardedOperation
from jaxlp._core.signature import Result, Shard, Signature
from jaxlp._core.split import Split
from jaxlp._core.types import BF16, F16, F32, Arrays, Types, is_symbolic, omit, pick, sum_dtype
from jaxlp._loss.product_kernel import has_product_kernel, product
from jaxlp._loss.types import Projection


@dataclasses.dataclass(frozen=True)
class Product(ShardedOperation, TwoModes):
    """`addend + scale * product`: one of `logits`, `hidden` and `head`, from the other two.

    It also takes KEPT. The logits of ignored tokens and of padding are unspecified as a result. As
    an operand, the former have to be finite and the latter zeros.

    In a bf16 projection both factors are rounded to bf16. Others take them as they come, because
    fp16 might not hold a derivative.
    """

    result: str
    projection: Projection
    classes: Split
    dtype: np.dtype

    def signature(self, x: Types) -> Signature:
        axes = self.projection.axes
        operands = axes | {"addend": axes[self.result], "scale": (), KEPT: axes["hidden"][:1]}
        return Signature(operands, {self.result: Result(axes[self.result], self.dtype)})

    def run(self, shard: Shard, x: Arrays) -> Arrays:
        all_f32 = self.projection.dtype == self.projection.head_dtype == F32
        if self.result == "logits" and all_f32 and shard.sizes[TOKENS] == 1:
            # XLA reads the head without packing it.
            shard = dataclasses.replace(shard, kernels=None)
        found = product(shard, self.result, x, self.projection, self.classes, self.dtype)
        return {self.result: found}

    def jvp(self, x: Arrays, dx: Arrays) -> Pair:
        return super().jvp(x, dx) if self._joins_tokens(x, dx) else self.separately(x, dx)

    def separately(self, x: Arrays, dx: Arrays) -> Pair:
        wide = dataclasses.replace(self, dtype=sum_dtype(self.dtype))
        total = dx.get("addend")
        for name in omit(dx, ["addend"]):
            total = wide(**{**x, name: dx[name], "addend": total})[self.result]
        assert total is not None
        return self(**x), {self.result: total.astype(self.dtype)}

    def forward(self, x: Arrays, dx: Arrays) -> Pair:
        """The two terms of a head's tangent, as one product over twice the tokens."""
        if not self._joins_tokens(x, dx):
            return self.separately(x, dx)
        both = {
            "logits": _stacked(dx["logits"], x["logits"]),
            "hidden": _stacked(x["hidden"], dx["hidden"]),
            KEPT: _stacked(x[KEPT], x[KEPT]),
        }
        return self(**x), self(**pick(x, ["scale"]), **both, addend=dx.get("addend"))

    def _joins_tokens(self, x: Arrays, dx: Arrays) -> bool:
        """With few tokens, copying both terms' factors takes less room than a second f32 head."""
        if set(omit(dx, ["addend"])) != {"logits", "hidden"}:
            return False
        tokens, depth = x["hidden"].shape
        return not is_symbolic(tokens, depth) and 4 * tokens <= depth

    def transpose(self, known: Arrays, linear: Types, cotangents: Arrays) -> Arrays:
        cotangent = cotangents[self.result]
        factors = omit(known, ["addend"])
        found = {"addend": cotangent}
        for name in omit(linear, ["addend"]):
            if name == "scale":
                wide = dataclasses.replace(self, dtype=linear[name].dtype)
                found[name] = (wide(**factors)[self.result] * cotangent.astype(wide.dtype)).sum()
            else:
                other = dataclasses.replace(self, result=name, dtype=linear[name].dtype)
                found |= other(**factors, **cotangents)
        return found


@dataclasses.dataclass(frozen=True)
class Products:
    """The way from a chunk's PARAMETERS to its logits, and back."""

    projection: Projection
    chunk: Chunk

    @property
    def wide(self) -> np.dtype:
        return sum_dtype(self.projection.dtype)

    def prepare(self, name: str, array: Array) -> Array:
        """An input, or a derivative of one, as the products take it. See `Body.prepare`."""
        source = origin(name).replace("targets", "logits")
        by_xla = not has_product_kernel(self.chunk.shard)
        dtype = self.projection.dtype
        if source in ("hidden", "head") and (by_xla or dtype == F16):
            # See `Product` for the derivatives that fp16 cannot take.
            exact = name == origin(name) or dtype in (BF16, array.dtype)
            array = array.astype(dtype if exact else self.wide)
        if not by_xla or source not in ("head", "bias", "logits"):
            return array

        classes = self.chunk.vocabulary
        axis = self.projection.class_axis(source)
        any_gradient = any(isinstance(derivative, Vjp) for derivative in self.chunk.derivatives)
        if source == "head" and classes.is_padded and any_gradient:
            array = jnp.where(classes.is_real(array.shape, axis), array, 0)
        if self.chunk.shard.platform != "cuda" or is_symbolic(classes.length):
            return array
        # Tensor cores need aligned rows. XLA would pad and slice the logits instead, in each chunk.
        multiple = 128 if classes.length % 8 and classes.length > 4096 else 8
        padding = [(0, 0)] * array.ndim
        padding[axis] = (0, -classes.length % multiple)
        return jnp.pad(array, padding)

    def logits(self, x: Arrays) -> Array:
        logits = self._product("logits", self.wide, **pick(x, ["hidden", "head", KEPT]))
        return logits + x["bias"].astype(self.wide)[None] if "bias" in x else logits

    def gradients(
        self,
        x: Arrays,
        d_logits: Array,
        totals: Mapping[str, Array | None],
        scale: Array | None = None,
    ) -> Arrays:
        """Those that `totals` names, times `scale` and added to it."""
        found = {}
        for name, other in (("hidden", "head"), ("head", "hidden")):
            if name in totals:
                dtype = self.chunk.gradient_dtype(name, self.wide)
                factors = {"logits": d_logits, **pick(x, [other, KEPT])}
                found[name] = self._product(
                    name, dtype, scale=scale, addend=totals[name], **factors
                )
        if "bias" in totals:
            d_bias = jnp.where(x[KEPT][:, None], d_logits, 0).sum(0, self.wide)
            d_bias = d_bias if scale is None else d_bias * scale
            found |= added({"bias": d_bias}, pick(totals, ["bias"]))
        return found

    def gradients_in_units(
        self, x: Arrays, d_logits: Array, units: Array, totals: Mapping[str, Array | None]
    ) -> Arrays:
        """The same, when each row of fp16 `d_logits` counts in its own power of two."""
        units = units[:, None]
        found: Arrays = {}
        if "hidden" in totals:
            factors = pick(x, ["head", KEPT])
            d_hidden = units * self._product("hidden", self.wide, logits=d_logits, **factors)
            found |= added({"hidden": d_hidden}, pick(totals, ["hidden"]))
        if "head" in totals:
            # The sum runs over the tokens, so their units move to the other factor.
            hidden = units * jnp.where(x[KEPT][:, None], x["hidden"], 0).astype(self.wide)
            unit = fp16_unit(abs(hidden).max(initial=0))
            x = x | {"hidden": (hidden / unit).astype(F16)}
            found |= self.gradients(x, d_logits, pick(totals, ["head"]), scale=unit)
        if "bias" in totals:
            found |= self.gradients(x, units * d_logits.astype(self.wide), pick(totals, ["bias"]))
        return found

    def _product(self, result: str, dtype: np.dtype, **operands: Array | None) -> Array:
        return Product(result, self.projection, self.chunk.vocabulary, dtype)(**operands)[result]


def _stacked(first: Array, second: Array) -> Array:
    dtype = first.dtype if first.dtype == second.dtype else sum_dtype(first.dtype, second.dtype)
    return jnp.concatenate([first.astype(dtype), second.astype(dtype)])


def copies_held(shard: Shard, derivatives: Sequence[Derivative]) -> int:
    """For `Body.floats_held`. On the way back, XLA holds rows like `hidden` beside its products."""
    any_gradient = any(isinstance(derivative, Vjp) for derivative in derivatives)
    return 2 * shard.sizes["depth"] if any_gradient and not has_product_kernel(shard) else 0


def fp16_unit(bound: Array) -> Array:
    """A power of two in which `bound` comes to the top of fp16's range."""
    return magnitude(bound) / 2**14
