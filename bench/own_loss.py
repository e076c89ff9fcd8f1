"""From hidden states and a head: losses that a user writes, and the Fisher product."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import torch

import jaxlp
from bench import linear_cross_entropy, linear_in_jax, workload
from bench.linear_in_jax import GPT2_HEAD
from bench.workload import DEVICE, Function, Suite, Workload

_TOKENS_IN_F64 = 1024


def _cross_entropy(hidden: torch.Tensor, head: torch.Tensor) -> Workload:
    """The same work as the row of the built-in loss with this shape."""

    def mapped(hidden: jax.Array, head: jax.Array, labels: jax.Array) -> jax.Array:
        logits = jaxlp.Logits(hidden, head)
        return jaxlp.map_logits(jaxlp.cross_entropy, logits, labels, reduction="mean")

    def of_logits(z: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return z.softmax(-1) - torch.nn.functional.one_hot(labels, len(head))

    labels = workload.draw_ids("uniform", len(head), len(hidden))
    losses = linear_in_jax.losses(DEVICE) | {"jaxlp": mapped}
    return Workload(
        [hidden, head, labels],
        2 * (hidden.nbytes + head.nbytes),
        _exact_in_the_head(of_logits, hidden, head, labels),
        {name: jax.value_and_grad(loss, (0, 1)) for name, loss in losses.items()},
        linear_cross_entropy.torch_peers(),
        flops=3 * 2 * len(hidden) * head.numel(),
    )


def _fisher_product(hidden: torch.Tensor, head: torch.Tensor) -> Workload:
    def fused(*x: jax.Array) -> Any:
        found = jaxlp.fisher_product(jaxlp.Logits(*x[:2]), jaxlp.Logits(*x[2:]))
        return found.x, found.head

    def plain(dtype: Any, *x: jax.Array) -> Any:
        def logits(hidden: jax.Array, head: jax.Array) -> jax.Array:
            return (hidden.astype(dtype) @ head.astype(dtype).T).astype(jnp.float32)

        z, push = jax.linearize(logits, *x[:2])
        p, dz = jax.nn.softmax(z), push(*x[2:])
        curved = p * (dz - (p * dz).sum(-1, keepdims=True)) / len(z)
        return jax.linear_transpose(push, *x[:2])(curved)

    def of_logits(z: torch.Tensor, x: torch.Tensor, dx: torch.Tensor) -> torch.Tensor:
        p, dz = z.softmax(-1), dx.double() @ head.double().T + x.double() @ d_head.double().T
        return p * (dz - (p * dz).sum(-1, keepdim=True))

    d_hidden, d_head = hidden.roll(1, 0), head.roll(1, 0)
    forms: dict[str, Function] = {"jaxlp": fused, "JAX": functools.partial(plain, jnp.bfloat16)}
    if DEVICE == "cpu":
        forms["JAX in f32"] = functools.partial(plain, jnp.float32)
    return Workload(
        [hidden, head, d_hidden, d_head],
        3 * (hidden.nbytes + head.nbytes),
        _exact_in_the_head(of_logits, hidden, head, hidden, d_hidden),
        forms,
        flops=5 * 2 * len(hidden) * head.numel(),
    )


def _exact_in_the_head(
    of_logits: Function, hidden: torch.Tensor, head: torch.Tensor, *per_token: torch.Tensor
) -> torch.Tensor:
    """The mean over the tokens of what `of_logits` gives, pulled back to the head."""
    head = head.double()
    total = torch.zeros_like(head)
    for x, *rest in zip(*(a.split(_TOKENS_IN_F64) for a in (hidden, *per_token)), strict=True):
        total += of_logits(x.double() @ head.T, *rest).T @ x.double()
    return total / len(hidden)


def suite() -> Suite:
    sizes = (1024 if DEVICE == "cpu" else 16384), *GPT2_HEAD
    jobs = {"gradients by map_logits": _cross_entropy, "Fisher product": _fisher_product}
    return {
        "linear {}, {} x {} x {}".format(name, *sizes): functools.partial(
            workload.on_a_head, build, *sizes
        )
        for name, build in jobs.items()
    }
