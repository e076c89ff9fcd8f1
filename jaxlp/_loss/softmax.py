"""The statistics of a softmax over rows of logits, and their first and second derivatives."""

import dataclasses
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np

from jaxlp._core.arithmetic import scaled
from jaxlp._core.modes import Pair, TwoModes
from jaxlp._core.signature import Shard
from jaxlp._core.types import INT32, Arrays, Types, jvp_of, omit, pick, sum_dtype
from jaxlp._loss import kernels, plain
from jaxlp._loss.on_rows import LinearOnRows, OnRows
from jaxlp._loss.shards import in_all_classes, merged, own_operands
from jaxlp._loss.types import ROWS, SUMS, TANGENT, RowOptions

CONSTANTS = ("max", "argmax")
_MATRICES = ("logits", "targets")


def softmax(x: Arrays, options: RowOptions) -> Arrays:
    """The statistics of whole rows, also where the caller splits the classes."""
    own = Softmax(options)(**pick(x, ROWS))
    return merged(held_constant(own), x, options, options.classes.axes)


def held_constant(statistics: Arrays) -> Arrays:
    return statistics | {"max": jax.lax.stop_gradient(statistics["max"])}


@dataclasses.dataclass(frozen=True)
class OnSoftmax(OnRows):
    options: RowOptions

    @property
    def rows(self) -> RowOptions:
        return self.options

    def sum_dtypes(self, x: Types) -> dict[str, np.dtype]:
        return dict.fromkeys(kernels.sums_of(x, self.options), sum_dtype(x["logits"].dtype))

    def statistics_dtypes(self, x: Types) -> dict[str, np.dtype]:
        argmax = {"argmax": INT32} if self.options.around_top else {}
        return {"max": sum_dtype(x["logits"].dtype), **argmax, **self.sum_dtypes(x)}

    def gradient_dtype(self, x: Types | Arrays) -> np.dtype:
        return self.options.gradient_dtype or x["logits"].dtype

    def run_softmax(self, shard: Shard, x: Arrays) -> Arrays:
        """The statistics, and with `d_logits` or `d_targets` the tangents of the sums."""
        shard, options = self.on(shard)
        _, dx = TANGENT.parted(x)
        kernel = kernels.with_tangent if dx else kernels.softmax
        own, d_own = TANGENT.parted(kernel(shard, own_operands(x, options), options))
        if options.around_top:
            own["argmax"] = in_all_classes(own["argmax"], options.classes)
        over = shard.mesh_axes(["classes"])
        y, dy = jvp_of(lambda own: merged(held_constant(own), x, options, over), own, d_own)
        return TANGENT.joined(y, pick(dy, d_own))

    def around_pivots(self, shard: Shard, x: Arrays) -> tuple[Shard, Arrays, RowOptions]:
        """The arguments of a kernel that is given the CONSTANTS."""
        shard, options = self.on(shard)
        return shard, own_operands(plain.with_pivots(x, x, options), options), options


@dataclasses.dataclass(frozen=True)
class Softmax(TwoModes, OnSoftmax):
    """From the ROWS to the CONSTANTS and the SUMS."""

    def result_dtypes(self, x: Types) -> Mapping[str, np.dtype]:
        return self.statistics_dtypes(x)

    def run(self, shard: Shard, x: Arrays) -> Arrays:
        return self.run_softmax(shard, x)

    def separately(self, x: Arrays, dx: Arrays) -> Pair:
        y = Softmax(self.options.unrounded)(**x)
        matrices = TANGENT.joined({}, pick(dx, _MATRICES))
        dy = SoftmaxTangent(self.options)(**x, **pick(y, CONSTANTS), **matrices) if matrices else {}
        return y, self._completed(x, dx, y, dy)

    def forward(self, x: Arrays, dx: Arrays) -> Pair:
        matrices = TANGENT.joined({}, pick(dx, _MATRICES))
        if not matrices:
            return self.separately(x, dx)
        y, dy = TANGENT.parted(SoftmaxWithTangent(self.options)(**x, **matrices))
        return y, self._completed(x, dx, y, dy)

    def _completed(self, x: Arrays, dx: Arrays, y: Arrays, dy: Arrays) -> Arrays:
        """Adds the zeros, and what a tangent of `stretch` contributes."""
        dy = {name: jnp.zeros_like(y[name]) for name in ("max", *pick(y, SUMS))} | dy
        if "stretch" in dx:
            for name, slope in self._slopes_in_stretch(x, held_constant(y)).items():
                dy[name] += slope * dx["stretch"]
        return dy

    def _slopes_in_stretch(self, x: Arrays, y: Arrays) -> Arrays:
        x = own_operands(plain.with_pivots(x, y, self.options), self.options)
        ones = {"stretch": jnp.ones_like(x["stretch"])}
        _, slopes = jvp_of(lambda x: plain.sums(x, self.options), x, ones)
        if not self.options.around_top:
            return pick(slopes, ["rest"])
        # Mostly only `rest` is used, and this form of its slope needs no pass over the logits.
        return {"rest": -scaled(x["row_scale"], y["moment"]), "moment": slopes["moment"]}


@dataclasses.dataclass(frozen=True)
class SoftmaxWithTangent(OnSoftmax):
    """`Softmax` and `SoftmaxTangent` in one pass."""

    def result_dtypes(self, x: Types) -> Mapping[str, np.dtype]:
        return TANGENT.joined(self.statistics_dtypes(x), self.sum_dtypes(x))

    def run(self, shard: Shard, x: Arrays) -> Arrays:
        return self.run_softmax(shard, x)

    def jvp(self, x: Arrays, dx: Arrays) -> Pair:
        def in_two_passes(x: Arrays) -> Arrays:
            y, dy = Softmax(self.options).separately(*TANGENT.parted(x))
            return TANGENT.joined(y, pick(dy, SUMS))

        return jvp_of(in_two_passes, x, dx)


@dataclasses.dataclass(frozen=True)
class SoftmaxTangent(LinearOnRows, OnSoftmax):
    """From `d_logits` and `d_targets` to the tangents of the sums. It also takes the CONSTANTS."""

    def is_linear(self, name: str) -> bool:
        return name.startswith(TANGENT.prefix)

    def result_dtypes(self, x: Types) -> Mapping[str, np.dtype]:
        return self.sum_dtypes(x)

    def run(self, shard: Shard, x: Arrays) -> Arrays:
        if shard.kernels is None:  # This form can be differentiated and transposed again.
            return self._run_plain(shard, x)
        _, dy = TANGENT.parted(self.run_softmax(shard, omit(x, CONSTANTS)))
        return dy

    def _run_plain(self, shard: Shard, x: Arrays) -> Arrays:
        shard, x, options = self.around_pivots(shard, held_constant(x))
        _, dy = jvp_of(lambda x: plain.sums(x, options), *TANGENT.parted(x))
        return {name: shard.sum(array, ["classes"]) for name, array in dy.items()}

    def transpose(self, known: Arrays, linear: Types, cotangents: Arrays) -> Arrays:
        x, _ = TANGENT.parted(known)
        _, moving = TANGENT.parted(linear)
        found: Arrays = {}
        for name in moving:
            found |= SoftmaxGradient(self.options, of=name)(**x, **cotangents)
        return found


@dataclasses.dataclass(frozen=True)
class SoftmaxGradient(LinearOnRows, OnSoftmax):
    """From the cotangents of some sums to `d_logits` or `d_targets`. It takes the CONSTANTS too."""

    of: str = "logits"

    def is_linear(self, name: str) -> bool:
        return name in SUMS

    def result_dtypes(self, x: Types | Arrays) -> Mapping[str, np.dtype]:
        dtype = self.gradient_dtype(x) if self.of == "logits" else x[self.of].dtype
        return {TANGENT.prefix + self.of: dtype}

    def run(self, shard: Shard, x: Arrays) -> Arrays:
        ((name, dtype),) = self.result_dtypes(x).items()
        return {name: kernels.gradient(*self.around_pivots(shard, x), self.of, dtype)}

    def jvp(self, x: Arrays, dx: Arrays) -> Pair:
        dx = omit(dx, CONSTANTS)
        if self.options.around_top or "stretch" in dx or "logits" not in dx:
            return super().jvp(x, dx) if dx else (self(**x), {})
        found = SoftmaxCurvature(self.options)(**TANGENT.joined(x, pick(dx, ["logits", *SUMS])))
        return self(**x), {"d_logits": found["curvature"]}

    def transpose(self, known: Arrays, linear: Types, cotangents: Arrays) -> Arrays:
        tangent = {name: array.astype(known[self.of].dtype) for name, array in cotangents.items()}
        return SoftmaxTangent(self.options.unrounded)(**omit(known, SUMS), **tangent)


@dataclasses.dataclass(frozen=True)
class SoftmaxCurvature(OnSoftmax):
    """The tangent of `SoftmaxGradient`, from `d_logits` and the tangents of its cotangents."""

    def result_dtypes(self, x: Types) -> Mapping[str, np.dtype]:
        return {"curvature": self.gradient_dtype(x)}

    def run(self, shard: Shard, x: Arrays) -> Arrays:
        found = kernels.curvature(*self.around_pivots(shard, x), self.gradient_dtype(x))
        return {"curvature": found}

    def transpose(self, known: Arrays, linear: Types, cotangents: Arrays) -> Arrays:
        others, moving = TANGENT.parted(linear)
        if others:
            return super().transpose(known, linear, cotangents)
        x, _ = TANGENT.parted(known)
        direction = cotangents["curvature"].astype(x["logits"].dtype)
        found = SoftmaxTangent(self.options.unrounded)(**omit(x, SUMS), d_logits=direction)
        symmetric = SoftmaxCurvature(self.options.unrounded)(**x, d_logits=direction)
        found["logits"] = symmetric["curvature"]
        return TANGENT.joined({}, pick(found, moving))
