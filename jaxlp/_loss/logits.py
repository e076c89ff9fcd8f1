"""What a model's output layer means."""

import dataclasses
import functools
import json
from collections.abc import Hashable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlp._core import arguments
from jaxlp._core.arguments import Data, compiled
from jaxlp._core.specs import out_sharding, plainly_typed, spec_of
from jaxlp._core.split import Split
from jaxlp._core.types import F64, Arrays, Shape, is_symbolic, sum_dtype
from jaxlp._loss.plain import shaped
from jaxlp._loss.types import Projection, Shaping

_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Logits:
    """Describes a model's logits, or the hidden states and the head that make them.

    Every function that takes an array of logits also takes a `Logits`. It is a pytree, so a model
    can return it in place of an array. Making one computes nothing. It stands for::

        z = softcap * tanh(logit_scale * (x @ head.T + bias) / softcap)

    Without a cap, `z` is `logit_scale * (x @ head.T + bias)`. With a head, the functions make `z`
    for a chunk of tokens at a time, and only `dense` holds all of it. The products take `x`'s dtype
    and accumulate in f32. The last five attributes are static, so they cannot be traced.

    Attributes:
      x: `[..., V]` logits, or `[..., D]` hidden states if there is a head.
      head: `[V, D]` or `[D, V]` floats. It may be in f32 beside 16-bit hidden states, and then gets
        an f32 gradient.
      bias: `[V]` floats, which need a head. `logit_scale` and a temperature scale them too.
      layout: `"vd"` for a `[V, D]` head such as an embedding table, or `"dv"` for a `[D, V]` head
        such as the kernel of a Flax `Dense` layer.
      logit_scale: A factor on the logits.
      softcap: A positive bound on the size of `z`, or `None` for no cap. A logit of `-inf` stays a
        masked class.
      num_classes: How many of the `V` columns are classes, by default all. Later columns are
        padding, which is not read and has a zero gradient.
      chunk_size: How many tokens' f32 logits to hold at once. By default they take up to 1.5 GiB on
        a GPU and 208 MiB on a CPU.

    Example:
      >>> hidden, head = jnp.ones((1, 2)), jnp.eye(3, 2)
      >>> logits = jaxlp.Logits(hidden, head, num_classes=2)
      >>> logits.shape, logits.dense().tolist()
      ((1, 3), [[1.0, 1.0, -inf]])
      >>> print(f"{jaxlp.cross_entropy(logits, jnp.array([0])):.4f}")  # This is log(2).
      0.6931
    """

    x: Data
    head: Data | None = None
    _: dataclasses.KW_ONLY
    bias: Data | None = None
    layout: str = dataclasses.field(default="vd", metadata=_STATIC)
    logit_scale: float = dataclasses.field(default=1.0, metadata=_STATIC)
    softcap: float | None = dataclasses.field(default=None, metadata=_STATIC)
    num_classes: int | None = dataclasses.field(default=None, metadata=_STATIC)
    chunk_size: int | None = dataclasses.field(default=None, metadata=_STATIC)

    def __post_init__(self) -> None:
        # The arrays are checked when they are used, since JAX puts other things in their place.
        arguments.choice("layout", self.layout, "vd", "dv")
        scale = arguments.number("logit_scale", self.logit_scale)
        softcap = arguments.optional_positive("softcap", self.softcap)
        if softcap is not None and abs(scale) / softcap > 1e38:
            raise ValueError(
                f"softcap must be at least logit_scale / 1e38; got {softcap} and {scale}"
            )
        chunk_size = arguments.optional_integer("chunk_size", self.chunk_size)
        if chunk_size is not None and chunk_size < 1:
            raise ValueError(f"chunk_size must be positive or None; got {chunk_size}")
        set_field = functools.partial(object.__setattr__, self)
        set_field("logit_scale", scale)
        set_field("softcap", softcap)
        set_field("num_classes", arguments.optional_integer("num_classes", self.num_classes))
        set_field("chunk_size", chunk_size)

    @property
    def shape(self) -> Shape:
        """The shape `[..., V]` of the logits, with their padding."""
        source = Source.of(dataclasses.replace(self, num_classes=None))
        return (*source.tokens, source.classes.length)

    def dense(self) -> Array:
        """Returns all of `z` in f32, or in f64 for f64 inputs, with `-inf` in the padding."""
        return _dense(Source.of(self))


jax.export.register_pytree_node_serialization(
    Logits,
    serialized_name="jaxlp.Logits",
    serialize_auxdata=lambda options: json.dumps(options).encode(),
    deserialize_auxdata=lambda text: tuple(json.loads(text)),
)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Source:
    """Logits that have been checked.

    Attributes:
      arrays: `logits`, or `hidden`, `head` and maybe `bias`.
    """

    arrays: Arrays
    classes: Split = dataclasses.field(metadata=_STATIC)
    shaping: Shaping = dataclasses.field(metadata=_STATIC)
    projection: Projection | None = dataclasses.field(metadata=_STATIC)
    chunk_size: int | None = dataclasses.field(metadata=_STATIC)

    @classmethod
    def of(
        cls, value: Logits | Data, vocab_axis_name: Hashable | None = None, name: str = "logits"
    ) -> "Source":
        logits = value if isinstance(value, Logits) else Logits(value)
        projection = None
        if logits.head is None:
            arrays = {"logits": _check_array(name, logits)}
            width = arrays["logits"].shape[-1]
        else:
            arrays, projection = _check_head(logits.x, logits.head, logits.bias, logits.layout)
            width = arrays["head"].shape[projection.class_axis("head")]
        classes = _real_classes(arguments.vocabulary(vocab_axis_name, width), logits.num_classes)
        shaping = Shaping(logits.logit_scale, logits.softcap)
        return cls(arrays, classes, shaping, projection, logits.chunk_size)

    @property
    def rows(self) -> Array:
        """The array that has a row for each token."""
        return self.arrays["hidden" if self.projection else "logits"]

    @property
    def tokens(self) -> Shape:
        return self.rows.shape[:-1]

    @property
    def wide(self) -> np.dtype:
        """The dtype of results."""
        return sum_dtype(self.projection.dtype if self.projection else self.rows.dtype)

    def unshaped(self, kept: Array | None = None) -> Array:
        """All of this device's logits before their scale and cap. Those not `kept` are finite."""
        rows = self.rows if kept is None else jnp.where(kept[..., None], self.rows, 0)
        if self.projection is None:
            return rows.astype(self.wide)
        head = plainly_typed(self.arrays["head"])
        real = self.classes.is_real(head.shape, self.projection.class_axis("head"))
        head = _rounded(jnp.where(real, head, 0).astype(self.wide), self.projection.dtype)
        logits = jnp.einsum(
            f"...d,{self.projection.layout}->...v",
            rows.astype(self.wide),
            head,
            precision=self.projection.precision,
            out_sharding=out_sharding(spec_of(rows)[:-1], rows, head),
        )
        if "bias" not in self.arrays:
            return logits
        bias = plainly_typed(self.arrays["bias"]).astype(self.wide)
        return logits + jax.lax.broadcast_to_rank(bias, logits.ndim)


@compiled()
def _dense(source: Source) -> Array:
    logits = source.unshaped()
    return shaped(logits, source.classes.is_real(logits.shape, -1), source.shaping)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _rounded(x: Array, dtype: np.dtype) -> Array:
    """Rounds a value, but not its gradient. Without the barrier, XLA may skip that."""
    return jax.lax.optimization_barrier(x.astype(dtype)).astype(x.dtype)


_rounded.defjvp(lambda dtype, primals, tangents: (_rounded(primals[0], dtype), tangents[0]))


def _check_array(name: str, logits: Logits) -> Array:
    array = arguments.float_array(name, logits.x)
    if array.ndim == 0 or array.shape[-1] == 0:
        raise ValueError(f"{name} must have shape [..., V] with V > 0; got {array.shape}")
    if logits.bias is not None:
        raise ValueError("bias needs a head; without one, add it to the logits")
    return array


def _check_head(
    hidden: Data, head: Data, bias: Data | None, layout: str
) -> tuple[Arrays, Projection]:
    hidden = arguments.float_array("hidden", hidden)
    head = arguments.matrix("head", head)
    classes, depth = head.shape if layout == "vd" else head.shape[::-1]
    if classes == 0:
        raise ValueError(f"head must have at least one class; got shape {head.shape}")
    if hidden.shape[-1:] != (depth,):
        raise ValueError(
            f"hidden must have shape [..., {depth}] for a head of shape {head.shape} and "
            f"layout {layout!r}; got {hidden.shape}"
        )
    arrays = {"hidden": hidden, "head": head}
    if bias is not None:
        arrays["bias"] = arguments.parameter("bias", bias)
        if arrays["bias"].shape != (classes,):
            raise ValueError(f"bias must have shape ({classes},); got {arrays['bias'].shape}")

    any_f64 = any(array.dtype == F64 for array in arrays.values())
    # The products are traced later, when this setting may have ended.
    precision = jax.config.values["jax_default_matmul_precision"] or "default"
    return arrays, Projection(layout, F64 if any_f64 else hidden.dtype, head.dtype, precision)


def _real_classes(vocabulary: Split, num_classes: int | None) -> Split:
    if not num_classes:
        return vocabulary
    most = arguments.MAX_COUNT if is_symbolic(vocabulary.total) else vocabulary.total
    if not 0 < num_classes <= most:
        raise ValueError(
            f"num_classes must be in [1, {vocabulary.total}], the vocabulary; got {num_classes}"
        )
    return dataclasses.replace(vocabulary, total=num_classes)
