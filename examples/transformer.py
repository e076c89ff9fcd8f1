"""A GPT-2 with a tied table, whose two ends come from jaxlp or from plain JAX."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

import jaxlp

# Named as in GPT-2's checkpoints. They stay f32, and are cast where they are used.
Params = dict[str, Array]
TABLE = "wte.weight"
Cache = list[tuple[Array, ...]]  # The keys and values of each layer.


def init(classes: int, length: int, width: int, layers: int, seed: int = 0) -> Params:
    keys = iter(jax.random.split(jax.random.key(seed), 2 + 4 * layers))
    params = {
        name: 0.02 * jax.random.normal(next(keys), (rows, width))
        for name, rows in ((TABLE, classes), ("wpe.weight", length))
    }
    for name in ("ln_f", *(f"h.{i}.ln_{j}" for i in range(layers) for j in (1, 2))):
        params |= {f"{name}.weight": jnp.ones(width), f"{name}.bias": jnp.zeros(width)}
    shapes = {
        "attn.c_attn": (1, 3),
        "attn.c_proj": (1, 1),
        "mlp.c_fc": (1, 4),
        "mlp.c_proj": (4, 1),
    }
    for layer in range(layers):
        for name, (inputs, outputs) in shapes.items():
            params[f"h.{layer}.{name}.weight"] = 0.02 * jax.random.normal(
                next(keys), (inputs * width, outputs * width)
            )
            params[f"h.{layer}.{name}.bias"] = jnp.zeros(outputs * width)
    return params


@dataclasses.dataclass(frozen=True)
class Transformer:
    """`dtype` is that of the activations. A batch is `[size, length + 1]` ids."""

    heads: int
    dtype: Any = jnp.bfloat16
    # With AVX2, XLA aborts on the gradient of bf16 attention over some very short texts.
    attends_in_f32: bool = dataclasses.field(default=False, kw_only=True)

    def embed(self, table: Array, ids: Array) -> Array:
        return jaxlp.embedding(table, ids, dtype=self.dtype)

    def score(self, hidden: Array, table: Array, labels: Array) -> Array:
        return jaxlp.linear_cross_entropy(hidden, table, labels)

    def loss(self, params: Params, batch: Array) -> Array:
        return self.score(self.hidden(params, batch[:, :-1]), params[TABLE], batch[:, 1:])

    def logits(self, params: Params, ids: Array) -> jaxlp.Logits:
        """Nothing is multiplied by the table yet."""
        return jaxlp.Logits(self.hidden(params, ids), params[TABLE])

    def hidden(self, params: Params, ids: Array) -> Array:
        hidden, _ = self.extend(params, ids)
        return hidden

    def empty_cache(self, params: Params, size: int, length: int) -> Cache:
        shape = size, length, self.heads, params[TABLE].shape[1] // self.heads
        return [(jnp.zeros(shape, self.dtype),) * 2 for _ in range(_layers(params))]

    def extend(
        self, params: Params, ids: Array, cache: Cache | None = None, start: Array | int = 0
    ) -> tuple[Array, Cache]:
        """The hidden states of the positions from `start` on. `cache` holds the earlier ones."""

        def norm(name: str, x: Array) -> Array:
            centred = x.astype(jnp.float32) - x.mean(-1, jnp.float32, keepdims=True)
            standard = centred * jax.lax.rsqrt((centred**2).mean(-1, keepdims=True) + 1e-5)
            weight, bias = (params[f"{name}.{part}"][None, None] for part in ("weight", "bias"))
            return (standard * weight + bias).astype(self.dtype)

        def dense(name: str, x: Array) -> Array:
            weight, bias = (
                params[f"{name}.{part}"].astype(self.dtype) for part in ("weight", "bias")
            )
            return x @ weight + bias[None, None]

        size, length = ids.shape
        positions = jax.lax.dynamic_slice_in_dim(params["wpe.weight"], start, length)
        x = self.embed(params[TABLE], ids) + positions[None].astype(self.dtype)
        extended = []
        for number in range(_layers(params)):
            layer = f"h.{number}"
            qkv = dense(f"{layer}.attn.c_attn", norm(f"{layer}.ln_1", x))
            q, *seen = jnp.unstack(qkv.reshape(size, length, 3, self.heads, -1), axis=2)
            if cache is not None:
                pairs = zip(cache[number], seen, strict=True)
                seen = [jax.lax.dynamic_update_slice_in_dim(*pair, start, 1) for pair in pairs]
            extended.append(tuple(seen))
            inputs = [
                each.astype(jnp.float32) if self.attends_in_f32 else each for each in (q, *seen)
            ]
            mixed = _attend(start, *inputs).reshape(x.shape).astype(self.dtype)
            x += dense(f"{layer}.attn.c_proj", mixed)
            inner = jax.nn.gelu(dense(f"{layer}.mlp.c_fc", norm(f"{layer}.ln_2", x)))
            x += dense(f"{layer}.mlp.c_proj", inner)
        return norm("ln_f", x), extended


def _layers(params: Params) -> int:
    return sum(name.endswith("ln_1.bias") for name in params)


def _attend(start: Array | int, q: Array, k: Array, v: Array) -> Array:
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k).astype(jnp.float32) * q.shape[-1] ** -0.5
    is_past = jnp.arange(k.shape[1])[None] <= start + jnp.arange(q.shape[1])[:, None]
    scores = jnp.where(is_past[None, None], scores, -jnp.inf)
    return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores).astype(v.dtype), v)


@dataclasses.dataclass(frozen=True)
class PlainTransformer(Transformer):
    """The same model as Flax and optax compute it. `ends` overrides the dtype of the two ends."""

    ends: Any = None

    def embed(self, table: Array, ids: Array) -> Array:
        return table.astype(self.ends or self.dtype)[ids].astype(self.dtype)

    def score(self, hidden: Array, table: Array, labels: Array) -> Array:
        dtype = self.ends or self.dtype
        logits = hidden.astype(dtype) @ table.astype(dtype).T
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(
            dtype=jnp.float32
        )


def plain_log_softmax(logits: jaxlp.Logits) -> Array:
    """What plain JAX does with the result of `Transformer.logits`: it holds all the logits."""
    return jax.nn.log_softmax(jnp.einsum("...d,vd->...v", logits.x, logits.head))
