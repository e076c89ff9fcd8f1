"""Sampled gradients through a head. They are estimates, and every other contender's are exact."""

import functools
from typing import Any

import jax
import torch

import jaxlp
from bench import linear_cross_entropy, linear_in_jax, linear_post_training, post_training, workload
from bench.linear_in_jax import GPT2_HEAD
from bench.published import EXACT, FEWER_SAMPLES, SAMPLED
from bench.workload import DEVICE, Function, Suite, Workload

_SAMPLES = {"jaxlp": 256, FEWER_SAMPLES: 64, EXACT: None}
# Normal logits of this deviation have about the entropy of distilgpt2's on real text, 4 nats.
_DEVIATION = 4.0


def _logits(samples: int | None, hidden: jax.Array, head: jax.Array) -> jaxlp.Logits:
    key = jax.random.key(0) if samples else None
    return jaxlp.Logits(hidden, head, gradient_samples=samples, key=key)


def _peaked(tokens: int, depth: int, classes: int) -> list[torch.Tensor]:
    """Hidden states, a head, and labels from its own softmax. Others would flatter the error."""
    hidden, head = workload.hidden_and_head(tokens, depth, classes, _DEVIATION)
    wide = head.float()
    labels = [(x.float() @ wide.T).softmax(-1).multinomial(1) for x in hidden.split(1024)]
    return [hidden, head, torch.cat(labels)[:, 0]]


def _workload(
    sizes: tuple[int, int, int],
    ours: Function,
    oracle: Function,
    in_jax: dict[str, Function],
    in_torch: dict[str, Function],
) -> Workload:
    """`ours` takes a `Logits` and labels, and `oracle` a tensor of logits and labels."""

    def with_samples(samples: int | None, hidden: Any, head: Any, labels: Any) -> Any:
        return ours(_logits(samples, hidden, head), labels)

    hidden, head, labels = _peaked(*sizes)
    exact = linear_post_training.exact_gradient(
        lambda head, hidden, labels: oracle(hidden @ head.T, labels), head, hidden, labels
    )
    losses = in_jax | {name: functools.partial(with_samples, m) for name, m in _SAMPLES.items()}
    return Workload(
        [hidden, head, labels],
        2 * (hidden.nbytes + head.nbytes),
        exact,
        {name: jax.value_and_grad(loss, (0, 1)) for name, loss in losses.items()},
        in_torch,
        flops=3 * 2 * len(hidden) * head.numel(),
    )


def _cross_entropy(sizes: tuple[int, int, int], against_torch: bool) -> Workload:
    in_torch = linear_cross_entropy.torch_peers() if against_torch else {}
    oracle = torch.nn.functional.cross_entropy
    return _workload(sizes, jaxlp.cross_entropy, oracle, linear_in_jax.losses(DEVICE), in_torch)


def _log_probs(sizes: tuple[int, int, int]) -> Workload:
    peers = linear_post_training.LOG_PROBS_IN_JAX
    return _workload(
        sizes,
        post_training.policy_loss(post_training.log_probs_in_jaxlp),
        post_training.policy_loss(post_training.log_probs_in_torch),
        {name: post_training.policy_loss(form) for name, form in peers.items()},
        in_torch={},
    )


def suite() -> Suite:
    small, large = (1024, *GPT2_HEAD), (1024, 2048, 128256)
    if DEVICE == "cuda":
        small, large = (16384, *GPT2_HEAD), (4096, 4096, 128256)
    rows = (
        ("gradients", small, functools.partial(_cross_entropy, against_torch=True)),
        ("gradients", large, functools.partial(_cross_entropy, against_torch=DEVICE == "cuda")),
        ("log-probs, entropy and gradients", large, _log_probs),
    )
    return {
        "{} {}, {} x {} x {}".format(SAMPLED, name, *sizes): functools.partial(build, sizes)
        for name, sizes, build in rows
    }
