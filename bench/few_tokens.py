"""A step of decoding: the logits of a few tokens, and their top classes.

Reading the head once is the least that either takes.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import torch

import jaxlp
from bench import post_training, workload
from bench.linear_in_jax import GPT2_HEAD, f32_logits
from bench.workload import DEVICE, Function, Suite, Workload

_TOKENS = 1, 8, 64
_K = 50

# The plain products. On a CPU, XLA widens the whole head for some of them and not for others.
_IN_JAX: dict[str, Function] = {
    "JAX": lambda hidden, head: jnp.dot(hidden, head.T, preferred_element_type=jnp.float32),
    "JAX with einsum": f32_logits,
}


def _in_torch(finish: Function) -> dict[str, Function]:
    """On a CPU without bf16 instructions, it can pay to widen the head first."""

    def in_f32(hidden: torch.Tensor, head: torch.Tensor) -> Any:
        return finish(hidden.float() @ head.float().T)

    peers = workload.eager_and_compiled(lambda hidden, head: finish(hidden @ head.T))
    return peers | {"PyTorch in f32": in_f32} if DEVICE == "cpu" else peers


def _dense(hidden: torch.Tensor, head: torch.Tensor) -> Workload:
    def ours(hidden: jax.Array, head: jax.Array) -> jax.Array:
        return jaxlp.Logits(hidden, head).dense()

    exact = hidden.double() @ head.double().T
    return Workload(
        [hidden, head],
        hidden.nbytes + head.nbytes + 4 * exact.numel(),
        exact,
        {"jaxlp": ours, **_IN_JAX},
        _in_torch(lambda logits: logits),
    )


def _top(hidden: torch.Tensor, head: torch.Tensor) -> Workload:
    def ours(hidden: jax.Array, head: jax.Array) -> Any:
        return post_training.top_in_jaxlp(jaxlp.Logits(hidden, head), _K)

    def plain(product: Function, hidden: jax.Array, head: jax.Array) -> Any:
        return post_training.top_in_jax(product(hidden, head), _K)

    in_jax = {name: functools.partial(plain, product) for name, product in _IN_JAX.items()}
    top_in_torch = functools.partial(post_training.top_in_torch, k=_K)
    _, exact = top_in_torch(hidden.double() @ head.double().T)
    return Workload(
        [hidden, head],
        hidden.nbytes + head.nbytes,
        exact,
        {"jaxlp": ours, **in_jax},
        _in_torch(top_in_torch),
    )


def suite() -> Suite:
    name = "few tokens, {}, {} x {} x {}".format
    return {
        name(job, tokens, *GPT2_HEAD): functools.partial(
            workload.on_a_head, build, tokens, *GPT2_HEAD
        )
        for job, build in (("logits", _dense), (f"top {_K}", _top))
        for tokens in _TOKENS
    }
