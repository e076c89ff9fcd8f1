"""The linear loss in jaxlp and in plain JAX. It needs no PyTorch, so `bench.scratch` shares it."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

import jaxlp

Function = Callable[..., Any]
Loss = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]
GPT2_HEAD = 768, 50257  # Its depth and its classes.
# The most tokens in a peer's chunk. PyTorch and Liger take far fewer by default, which is slower.
PEERS_CHUNK_SIZE = {"cpu": 512, "cuda": 4096}
_SMALLEST_CHUNK = 128


def f32_logits(hidden: jax.Array, head: jax.Array) -> jax.Array:
    return jnp.einsum("td,vd->tv", hidden, head, preferred_element_type=jnp.float32)


def _summed(hidden: jax.Array, head: jax.Array, labels: jax.Array) -> jax.Array:
    losses = optax.softmax_cross_entropy_with_integer_labels(hidden @ head.T, labels)
    return jnp.where(labels < 0, 0, losses).sum(dtype=jnp.float32)


def plain(hidden: jax.Array, head: jax.Array, labels: jax.Array) -> jax.Array:
    return _summed(hidden, head, labels) / (labels >= 0).sum()


def in_f32(function: Function) -> Function:
    """The function with its bf16 arguments widened first."""
    return lambda *inputs: function(
        *(x.astype(jnp.float32) if x.dtype == jnp.bfloat16 else x for x in inputs)
    )


def plain_peers(function: Function, device: str) -> dict[str, Function]:
    """On a CPU, f32 may be the faster."""
    if device == "cpu":
        return {"JAX": function, "JAX in f32": in_f32(function)}
    return {"JAX": function}


def _mapped(device: str, hidden: jax.Array, head: jax.Array, labels: jax.Array) -> jax.Array:
    eighth = max(len(hidden) // 8, _SMALLEST_CHUNK)
    size = min(eighth, PEERS_CHUNK_SIZE[device])
    chunks = hidden.reshape(-1, size, hidden.shape[-1]), labels.reshape(-1, size)
    sums = jax.lax.map(jax.checkpoint(lambda chunk: _summed(chunk[0], head, chunk[1])), chunks)
    return sums.sum() / (labels >= 0).sum()


def losses(device: str) -> dict[str, Loss]:
    """The contenders on "cpu" or "cuda", by name."""
    return {
        "jaxlp": jaxlp.linear_cross_entropy,
        **plain_peers(plain, device),
        "JAX with lax.map": functools.partial(_mapped, device),
    }


def differentiated(mode: str, loss: Function, jvp: Function, grad: Function) -> Function:
    """Takes the point, the labels, and then a tangent if `mode` needs one."""
    if mode == "value":
        return loss
    if mode == "tangent":
        return lambda x, w, y, *tangent: jvp(lambda x, w: loss(x, w, y), (x, w), tangent)
    gradients = grad(loss, (0, 1))
    if mode == "gradients":
        return gradients
    return lambda x, w, y, *tangent: jvp(lambda x, w: gradients(x, w, y)[1], (x, w), tangent)[1]
