"""What a model's output layer means."""

import dataclasses
import functools
import json
from collections.abc import Hashable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlp._core import arguments
from jaxlp._core.arguments import Data, compiled
from jaxlp._core.jax_internals.tracing import setting
from jaxlp._core.loop.loop import in_chunks
from jaxlp._core.sharding.specs import out_sharding, resharded, spec_of, varying_axes
from jaxlp._core.sharding.split import Split
from jaxlp._core.types import F64, Shape, Size, is_symbolic
from jaxlp._loss.dense import Dense
from jaxlp._loss.function import PerToken, RowFunction, Sides
from jaxlp._loss.head.body import Inputs
from jaxlp._loss.head.head import AnyLogits, Head, Sampling
from jaxlp._loss.head.operands import Projection
from jaxlp._loss.head.sampled import applying
from jaxlp._loss.head.sparsify import MOST_SLOTS
from jaxlp._loss.head_arguments import check_head_arrays, check_low_rank
from jaxlp._loss.indexing import token_index
from jaxlp._loss.mask_arguments import check_masks, cut_masks, ids_of_tokens
from jaxlp._loss.shaping import Shaping
from jaxlp._loss.take import take
from jaxlp._rows.quantized import Quantized, read_dtype

_Value = TypeVar("_Value")
_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Logits:
    """Describes a model's logits, or the hidden states and the head that make them.

    Every function that takes an array of logits also takes a `Logits`. It is a pytree, so a model
    can return it in place of an array. Making one computes nothing. It stands for::

        z = softcap * tanh(logit_scale * (x @ head.T + bias) / softcap)

    Without a cap, `z` is `logit_scale * (x @ head.T + bias)`. It is `-inf` where `allowed` or
    `excluded` masks a class. With a head, the functions make `z` for a chunk of tokens at a time,
    and only `dense` holds all of it. The products take `x`'s dtype and accumulate in f32.

    The attributes other than arrays and `key` are static, so they cannot be traced. Masks, keys and
    quantized values are not floats, so a gradient in a whole `Logits` that has them needs
    `allow_int=True`.

    Attributes:
      x: `[..., V]` logits, or `[..., D]` hidden states if there is a head.
      head: `[V, D]` or `[D, V]` floats, or a `Quantized`. It may be in f32 beside 16-bit hidden
        states, and then gets an f32 gradient.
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
      gradient_samples: At least 8, or `None` for exact gradients. A first gradient through the head
        then uses at most this many classes of each token. It is random, and its mean is the exact
        gradient. Values, tangents and the gradient's own derivatives stay exact.
      key: One PRNG key, which `gradient_samples` needs. Each step of training needs a new one.
      allowed: `[..., ceil(V / 32)]` words in int32 or uint32, which broadcast to the tokens. Bit
        `j % 32` of word `j // 32` allows class `j`, as grammar engines write it. The words that
        only padding would use may be left out.
      excluded: `[..., M]` integers, which broadcast to the tokens. They are classes to mask.
        Negative ids are padding, and an id past the classes makes its row NaN. Inside `shard_map`,
        both masks refer to the whole vocabulary, and are equal on the devices that split it.
      low_rank: A pair `(u, b)` of floats, which adds `u @ b.T` to the head's product. `u` is
        `[..., r]`, and `b` is `[V, r]` or `[r, V]` like the head. For LoRA, `u` is `x @ a`.

    Example:
      >>> hidden, head = jnp.ones((1, 2)), jnp.eye(3, 2)
      >>> logits = jaxlp.Logits(hidden, head, num_classes=2)
      >>> logits.shape, logits.dense().tolist()
      ((1, 3), [[1.0, 1.0, -inf]])
      >>> print(f"{jaxlp.cross_entropy(logits, jnp.array([0])):.4f}")  # This is log(2).
      0.6931
    """

    x: Data
    head: Data | Quantized | None = None
    _: dataclasses.KW_ONLY
    bias: Data | None = None
    layout: str = dataclasses.field(default="vd", metadata=_STATIC)
    logit_scale: float = dataclasses.field(default=1.0, metadata=_STATIC)
    softcap: float | None = dataclasses.field(default=None, metadata=_STATIC)
    num_classes: int | None = dataclasses.field(default=None, metadata=_STATIC)
    chunk_size: int | None = dataclasses.field(default=None, metadata=_STATIC)
    gradient_samples: int | None = dataclasses.field(default=None, metadata=_STATIC)
    key: Array | None = None
    allowed: Data | None = None
    excluded: Data | None = None
    low_rank: tuple[Data, Data] | None = None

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
        samples = arguments.optional_integer("gradient_samples", self.gradient_samples)
        if samples is not None and samples < 8:
            raise ValueError(f"gradient_samples must be at least 8, or None; got {samples}")
        set_field = functools.partial(object.__setattr__, self)
        set_field("logit_scale", scale)
        set_field("softcap", softcap)
        set_field("num_classes", arguments.optional_integer("num_classes", self.num_classes))
        set_field("chunk_size", chunk_size)
        set_field("gradient_samples", samples)

    @property
    def shape(self) -> Shape:
        """The shape `[..., V]` of the logits, with their padding."""
        logits = self._arrays()
        return (*logits.tokens, logits.classes.length)

    @property
    def ndim(self) -> int:
        """The number of axes in `shape`."""
        return len(self.shape)

    @property
    def dtype(self) -> np.dtype:
        """The dtype of `dense()`."""
        return self._arrays().wide

    def __getitem__(self, index: Any) -> "Logits":
        """Cuts the tokens by integers, slices, `...` and `None`, as in `logits[:, :-1]`."""
        arrays, tokens = self._arrays(), token_index(index, self.shape)
        masks = cut_masks(self.allowed, self.excluded, arrays.rows, tokens)
        cut = dataclasses.replace(self, x=arrays.rows[tokens], **vars(masks))
        if self.low_rank is None or isinstance(arrays, Dense):
            return cut
        return dataclasses.replace(cut, low_rank=(arrays.thin.hidden[tokens], self.low_rank[1]))

    __iter__ = None  # Python would otherwise iterate by indexing.

    def dense(self) -> Array:
        """Returns all of `z` in f32, or in f64 for f64 inputs, with `-inf` in the padding."""
        return _dense(checked(self))

    def take(self, ids: Data, *, vocab_axis_name: Hashable | None = None) -> Array:
        """Returns `z` at `M` classes of each token, as `take_along_axis(self.dense(), ids, -1)`.

        With a head, it multiplies only by those classes' rows, and holds no copy of them for each
        token. It is differentiable, and `gradient_samples` does not apply to it.

        Args:
          ids: `[..., M]` integers, which broadcast to the tokens and may repeat. A negative id is
            padding, and gives `-inf`. An id past the classes gives NaN. Neither adds to a gradient.
          vocab_axis_name: Inside `shard_map`, the mesh axis that splits the columns. `ids` then
            refer to the whole vocabulary.

        Example:
          >>> logits = jaxlp.Logits(jnp.ones((1, 2)), jnp.arange(6.0).reshape(3, 2))
          >>> print(logits.take(jnp.array([[2, 0, -1]])))
          [[  9.   1. -inf]]
        """
        side = checked(unsampled(self), vocab_axis_name)
        return take(side, ids_of_tokens("ids", ids, side.tokens))

    def _arrays(self) -> AnyLogits:
        """Inside `shard_map`, `num_classes` and the masks may cover more than this device has."""
        return checked(only_floats(dataclasses.replace(self, num_classes=None)))


def _from_stored(aux_data: Any, children: Sequence[Any]) -> Logits:
    """A function that was exported before a field existed leaves it at its default."""
    fields = dataclasses.fields(Logits)
    static = (field.name for field in fields if field.metadata)
    others = (field.name for field in fields if not field.metadata)
    return Logits(
        **dict(zip(static, aux_data, strict=False)), **dict(zip(others, children, strict=False))
    )


jax.export.register_pytree_node_serialization(
    Logits,
    serialized_name="jaxlp.Logits",
    serialize_auxdata=lambda options: json.dumps(options).encode(),
    deserialize_auxdata=json.loads,
    from_children=_from_stored,
)


def unsampled(value: _Value) -> _Value:
    if not isinstance(value, Logits):
        return value
    return dataclasses.replace(value, gradient_samples=None, key=None)


def only_floats(value: _Value) -> _Value:
    if not isinstance(value, Logits):
        return value
    return dataclasses.replace(unsampled(value), allowed=None, excluded=None)


def checked(
    value: Logits | Data, vocab_axis_name: Hashable | None = None, name: str = "logits"
) -> AnyLogits:
    logits = value if isinstance(value, Logits) else Logits(value)
    shaping = Shaping(logits.logit_scale, logits.softcap)

    def classes(width: Size) -> Split:
        return _real_classes(arguments.vocabulary(vocab_axis_name, width), logits.num_classes)

    _check_sampling(logits)
    if logits.head is None:
        values = _check_array(name, logits)
        own = classes(values.shape[-1])
        masks = check_masks(logits.allowed, logits.excluded, values, own)
        return Dense(values, own, shaping, logits.chunk_size, masks=masks)

    hidden, matrix, bias = check_head_arrays(logits.x, logits.head, logits.bias, logits.layout)
    low_rank = check_low_rank(logits.low_rank, hidden, matrix, logits.layout)
    arrays = jax.tree.leaves((hidden, matrix, bias, low_rank))
    any_f64 = any(array.dtype == F64 for array in arrays)
    # The products are traced later, when this setting may have ended.
    precision = setting("jax_default_matmul_precision") or "default"
    projection = Projection(
        logits.layout, F64 if any_f64 else hidden.dtype, read_dtype(matrix), precision
    )
    own = classes(matrix.shape[projection.class_axis])
    sampling = _sampling(logits, hidden, varying_axes(hidden, *jax.tree.leaves(matrix)), own.total)
    masks = check_masks(logits.allowed, logits.excluded, hidden, own)
    return Head(
        hidden, matrix, bias, projection, own, shaping, logits.chunk_size, sampling, masks, low_rank
    )


@compiled()
def _dense(logits: AnyLogits) -> Array:
    if isinstance(logits, Dense):
        return logits.masked().shaped()
    spec = spec_of(logits.hidden)[:-1]
    kept = jnp.broadcast_to(True, logits.tokens, out_sharding=out_sharding(spec, logits.hidden))
    body = applying((logits,), False, RowFunction(_shaped))
    found = in_chunks(body, Inputs(kept, (logits,)), chunk_size=arguments.MAX_COUNT)
    return resharded(found.logits, (*spec, None))


def _shaped(sides: Sides, _: None) -> PerToken:
    return PerToken(logits=sides[0].shaped())


def _check_array(name: str, logits: Logits) -> Array:
    array = arguments.float_array(name, logits.x)
    if array.ndim == 0 or array.shape[-1] == 0:
        raise ValueError(f"{name} must have shape [..., V] with V > 0; got {array.shape}")
    if logits.bias is not None:
        raise ValueError("bias needs a head; without one, add it to the logits")
    if logits.low_rank is not None:
        raise ValueError("low_rank needs a head; without one, add its product to the logits")
    return array


def _check_sampling(logits: Logits) -> None:
    if logits.gradient_samples is not None and logits.key is None:
        raise ValueError("gradient_samples needs a key, which should be a new one at each step")
    if logits.key is not None and logits.gradient_samples is None:
        raise ValueError("key needs gradient_samples; without them nothing is random")
    if logits.key is not None and logits.head is None:
        raise ValueError("gradient_samples needs a head; the gradient of an array is always exact")


def _sampling(
    logits: Logits, hidden: Array, varying: frozenset[Hashable], classes: Size
) -> Sampling | None:
    count = logits.gradient_samples
    if count is None or logits.key is None:
        return None
    key = arguments.prng_key(logits.key)
    # Each copy of the logits would add its own estimate to the gradient.
    if others := sorted(varying_axes(key) - varying, key=str):
        raise ValueError(
            f"key must be the same along the mesh axes {others}, as the hidden states and head are"
        )
    if not is_symbolic(classes) and count >= classes:
        return None
    if count > MOST_SLOTS:
        raise ValueError(
            f"gradient_samples must be at most {MOST_SLOTS}, or else all the classes; got {count}"
        )
    return Sampling(_bits_for_each_token(key, hidden), count)


def _bits_for_each_token(key: Array, hidden: Array) -> Array:
    has_mesh = not jax.sharding.get_abstract_mesh().empty  # Without one, JAX cannot split them.
    sharding = out_sharding(spec_of(hidden)[:-1], hidden) if has_mesh else None
    own = jax.random.clone(key)  # One `Logits` may go into several calls.
    return jax.random.bits(own, hidden.shape[:-1], jnp.uint32, out_sharding=sharding)


def _real_classes(vocabulary: Split, num_classes: int | None) -> Split:
    if num_classes is None:
        return vocabulary
    most = arguments.MAX_COUNT if is_symbolic(vocabulary.total) else vocabulary.total
    if not 0 < num_classes <= most:
        raise ValueError(
            f"num_classes must be in [1, {vocabulary.total}], the vocabulary; got {num_classes}"
        )
    return dataclasses.replace(vocabulary, total=num_classes)
