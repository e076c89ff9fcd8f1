"""Log-probabilities with entropy, a JSD and top-k, from hidden states and a head."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import torch

import jaxlp
from bench import liger, post_training, workload
from bench.formulas import IN_JAX
from bench.linear_in_jax import GPT2_HEAD, plain_peers
from bench.post_training import K, policy_loss
from bench.workload import DEVICE, Function, Suite, Workload

_CHUNKS = 4  # Of `lax.map`.
_TOKENS_IN_F64 = 1024


def _logits(hidden: jax.Array, head: jax.Array) -> jax.Array:
    return (hidden @ head.T).astype(jnp.float32)


def _in_chunks(function: Function, *per_token: jax.Array) -> Any:
    """The results for each chunk of the tokens, stacked."""
    chunks = [x.reshape(_CHUNKS, -1, *x.shape[1:]) for x in per_token]
    return jax.lax.map(jax.checkpoint(lambda chunk: function(*chunk)), chunks)


def exact_gradient(loss: Function, head: torch.Tensor, *per_token: torch.Tensor) -> torch.Tensor:
    """Of the mean `loss(head, *per_token)` in the head."""
    head = head.double()
    total = torch.zeros_like(head)
    for chunk in zip(*(x.split(_TOKENS_IN_F64) for x in per_token), strict=True):
        wide = [x.double() if x.is_floating_point() else x for x in chunk]
        _, gradient = workload.with_gradients(loss)(head, *wide)
        total += gradient * len(wide[0])
    return total / len(per_token[0])


def _with_gradients(
    inputs: list[torch.Tensor],
    exact: torch.Tensor,
    in_jax: dict[str, Function],
    in_liger: Function,
    products: int,
) -> Workload:
    """The first two inputs are the hidden states and the head, and they get gradients."""
    hidden, head, *_ = inputs
    return Workload(
        inputs,
        sum(x.nbytes for x in (*inputs, hidden, head)),
        exact,
        {name: jax.value_and_grad(f, (0, 1)) for name, f in in_jax.items()},
        liger.on_a_gpu({"Liger": workload.with_gradients(in_liger, 2)}),
        flops=products * 2 * len(hidden) * head.numel(),
    )


def _plain_log_probs(hidden: jax.Array, head: jax.Array, ids: jax.Array) -> Any:
    return IN_JAX.log_probs(_logits(hidden, head), ids)


def _mapped_log_probs(hidden: jax.Array, head: jax.Array, ids: jax.Array) -> Any:
    return _in_chunks(lambda x, y: _plain_log_probs(x, head, y), hidden, ids)


LOG_PROBS_IN_JAX = {**plain_peers(_plain_log_probs, DEVICE), "JAX with lax.map": _mapped_log_probs}


def _log_probs(hidden: torch.Tensor, head: torch.Tensor) -> Workload:
    def fused(hidden: jax.Array, head: jax.Array, ids: jax.Array) -> Any:
        return post_training.log_probs_in_jaxlp(jaxlp.Logits(hidden, head), ids)

    def oracle(head: torch.Tensor, hidden: torch.Tensor, ids: torch.Tensor) -> Any:
        return post_training.log_probs_in_torch(hidden @ head.T, ids)

    ids = workload.draw_ids("uniform", len(head), len(hidden))
    forms = {"jaxlp": fused, **LOG_PROBS_IN_JAX}
    return _with_gradients(
        [hidden, head, ids],
        exact_gradient(policy_loss(oracle), head, hidden, ids),
        {name: policy_loss(form) for name, form in forms.items()},
        policy_loss(liger.linear_log_probs),
        products=3,
    )


def _jsd(hidden: torch.Tensor, head: torch.Tensor) -> Workload:
    """In the functions here, `x` and `w` are the student's hidden states and head."""

    def fused(x: jax.Array, w: jax.Array, teacher_x: jax.Array, teacher_w: jax.Array) -> Any:
        return jaxlp.divergence(jaxlp.Logits(x, w), jaxlp.Logits(teacher_x, teacher_w), beta=0.5)

    def plain(x: jax.Array, w: jax.Array, teacher_x: jax.Array, teacher_w: jax.Array) -> Any:
        return IN_JAX.jsd(_logits(x, w), _logits(teacher_x, teacher_w))

    def mapped(x: jax.Array, w: jax.Array, teacher_x: jax.Array, teacher_w: jax.Array) -> Any:
        return _in_chunks(lambda s, t: plain(s, w, t, teacher_w), x, teacher_x).mean()

    def oracle(w: torch.Tensor, x: torch.Tensor, teacher_x: torch.Tensor) -> torch.Tensor:
        return post_training.jsd_in_torch(x @ w.T, teacher_x @ teacher_head.double().T)

    teacher_hidden = hidden + workload.normal(*hidden.shape, scale=0.5)
    teacher_head = head + workload.normal(*head.shape, scale=0.5 * head.shape[1] ** -0.5)
    return _with_gradients(
        [hidden, head, teacher_hidden, teacher_head],
        exact_gradient(oracle, head, hidden, teacher_hidden),
        {"jaxlp": fused, **plain_peers(plain, DEVICE), "JAX with lax.map": mapped},
        liger.linear_jsd,
        products=4,
    )


def _top(hidden: torch.Tensor, head: torch.Tensor) -> Workload:
    def fused(hidden: jax.Array, head: jax.Array) -> Any:
        return post_training.top_in_jaxlp(jaxlp.Logits(hidden, head))

    def plain(hidden: jax.Array, head: jax.Array) -> Any:
        return post_training.top_in_jax(hidden @ head.T)

    def mapped(hidden: jax.Array, head: jax.Array) -> Any:
        return [found.reshape(-1, K) for found in _in_chunks(lambda x: plain(x, head), hidden)]

    _, exact = post_training.top_in_torch(hidden[:64].double() @ head.double().T)
    return Workload(
        [hidden, head],
        hidden.nbytes + head.nbytes,
        exact,
        {"jaxlp": fused, **plain_peers(plain, DEVICE), "JAX with lax.map": mapped},
        flops=2 * len(hidden) * head.numel(),
    )


def suite() -> Suite:
    sizes = (512 if DEVICE == "cpu" else 8192), *GPT2_HEAD
    jobs = {
        "log-probs, entropy and gradients": _log_probs,
        "JSD and gradients": _jsd,
        f"top {K}": _top,
    }
    return {
        "linear {}, {} x {} x {}".format(name, *sizes): functools.partial(
            workload.on_a_head, build, *sizes
        )
        for name, build in jobs.items()
    }
