"""Work on some of a head's classes: those that masks leave, or those that `take` names.

The contender without masks does other work, so its error means nothing.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import torch

import jaxlp
from bench import post_training, workload
from bench.linear_in_jax import GPT2_HEAD, f32_logits
from bench.published import BY_LOG_PROBS, UNMASKED
from bench.workload import DEVICE, Function, Suite, Workload

_EXCLUDED, _K, _TAKEN = 1000, 100, 64


def _without(excluded: jax.Array, hidden: jax.Array, head: jax.Array) -> jax.Array:
    logits = f32_logits(hidden, head)
    return logits.at[jnp.arange(len(hidden))[:, None], excluded].set(-jnp.inf)


def _with_gradients(losses: dict[str, Function]) -> dict[str, Function]:
    return {name: jax.value_and_grad(loss, (0, 1)) for name, loss in losses.items()}


def _linear_gradients(tokens: int, depth: int, classes: int) -> Workload:
    """Each word of `allowed` has both kinds of bits, which is the most work. Labels are 0."""
    labels = jnp.zeros(tokens, jnp.int32)

    def ours(hidden: Any, head: Any, allowed: Any, excluded: Any) -> jax.Array:
        logits = jaxlp.Logits(hidden, head, allowed=allowed, excluded=excluded)
        return jaxlp.cross_entropy(logits, labels)

    def plain(hidden: Any, head: Any, allowed: Any, excluded: Any) -> jax.Array:
        bits = (allowed[..., None] >> jnp.arange(32)).reshape(tokens, -1)[:, :classes] & 1
        logits = jnp.where(bits == 1, _without(excluded, hidden, head), -jnp.inf)
        return -jax.nn.log_softmax(logits)[:, 0].mean()

    def unmasked(hidden: Any, head: Any, *_: Any) -> jax.Array:
        return jaxlp.linear_cross_entropy(hidden, head, labels)

    hidden, head = workload.hidden_and_head(tokens, depth, classes)
    allowed = workload.draw_ids("uniform", 2**31, tokens, -(-classes // 32)).int() | 1
    excluded = 1 + workload.draw_ids("uniform", classes - 1, tokens, _EXCLUDED)
    bits = (allowed[..., None] >> torch.arange(32, device=DEVICE).int()).flatten(1)[:, :classes] & 1
    logits = (hidden.double() @ head.double().T).masked_fill(bits == 0, -torch.inf)
    d_logits = logits.scatter(-1, excluded, -torch.inf).softmax(-1)
    d_logits[:, 0] -= 1
    return Workload(
        [hidden, head, allowed, excluded],
        2 * (hidden.nbytes + head.nbytes) + allowed.nbytes,
        d_logits.T @ hidden.double() / tokens,
        _with_gradients({"jaxlp": ours, UNMASKED: unmasked, "JAX": plain}),
        flops=3 * 2 * tokens * head.numel(),
    )


def _search(tokens: int, depth: int, classes: int) -> Workload:
    def ours(hidden: Any, head: Any, excluded: Any) -> Any:
        return post_training.top_in_jaxlp(jaxlp.Logits(hidden, head, excluded=excluded), _K)

    def plain(hidden: Any, head: Any, excluded: Any) -> Any:
        return post_training.top_in_jax(_without(excluded, hidden, head), _K)

    def in_torch(hidden: torch.Tensor, head: torch.Tensor, excluded: torch.Tensor) -> Any:
        return post_training.top_in_torch((hidden @ head.T).scatter_(-1, excluded, -torch.inf), _K)

    def in_f32(hidden: torch.Tensor, head: torch.Tensor, excluded: torch.Tensor) -> Any:
        return in_torch(hidden.float(), head.float(), excluded)

    hidden, head = workload.hidden_and_head(tokens, depth, classes)
    excluded = workload.draw_ids("uniform", classes, tokens, _EXCLUDED)
    _, exact = in_torch(hidden[:16].double(), head.double(), excluded[:16])
    return Workload(
        [hidden, head, excluded],
        hidden.nbytes + head.nbytes,
        exact,
        {"jaxlp": ours, UNMASKED: lambda hidden, head, _: ours(hidden, head, None), "JAX": plain},
        {"PyTorch in f32": in_f32} if DEVICE == "cpu" else {"PyTorch": in_torch},
        flops=2 * tokens * head.numel(),
    )


def _take(tokens: int, depth: int, classes: int) -> Workload:
    """The loss is that of each token's first id, among its ids."""

    def ours(hidden: Any, head: Any, ids: Any) -> Any:
        return jaxlp.Logits(hidden, head).take(ids)

    def by_log_probs(hidden: Any, head: Any, ids: Any) -> Any:
        return jaxlp.log_probs(jaxlp.Logits(hidden, head), ids).values

    def plain(hidden: Any, head: Any, ids: Any) -> Any:
        return jnp.einsum("td,tmd->tm", hidden, head[ids], preferred_element_type=jnp.float32)

    def loss(take: Function, *arrays: Any) -> jax.Array:
        return -jax.nn.log_softmax(take(*arrays))[:, 0].mean()

    def in_torch(hidden: torch.Tensor, head: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        logits = (torch.nn.functional.embedding(ids, head) * hidden[:, None]).sum(-1)
        return -logits.log_softmax(-1)[:, 0].mean()

    hidden, head = workload.hidden_and_head(tokens, depth, classes)
    ids = workload.draw_ids("uniform", classes, tokens, _TAKEN)
    *_, exact = workload.with_gradients(in_torch, 2)(hidden.double(), head.double(), ids)
    forms: dict[str, Function] = {"jaxlp": ours, BY_LOG_PROBS: by_log_probs, "JAX": plain}
    peers = workload.eager_and_compiled(in_torch)
    return Workload(
        [hidden, head, ids],
        2 * (hidden.nbytes + head.nbytes),
        exact,
        _with_gradients({name: functools.partial(loss, take) for name, take in forms.items()}),
        {name: workload.with_gradients(peer, 2) for name, peer in peers.items()},
    )


def suite() -> Suite:
    tokens = 1024 if DEVICE == "cpu" else 8192
    rows = (
        ("masked linear gradients", _linear_gradients, (tokens, *GPT2_HEAD)),
        (f"masked top {_K}, {_EXCLUDED} excluded", _search, (256, 64, 1_000_000)),
        (f"take {_TAKEN} and gradients", _take, (tokens, *GPT2_HEAD)),
    )
    return {
        "{}, {} x {} x {}".format(name, *sizes): functools.partial(build, *sizes)
        for name, build, sizes in rows
    }
