"""Drawing a class for each token, with its log-probability among the classes that a filter leaves.

Draws differ between contenders, so each is checked by its class's logit less that log-probability.
That is the logsumexp of the survivors.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import torch

import jaxlp
from bench import workload
from bench.linear_in_jax import GPT2_HEAD, f32_logits
from bench.published import BY_SORT, PRODUCT_ALONE
from bench.workload import Function, Suite, Workload

_TOP_P, _TOP_K = 0.95, 50
_TOKENS = 1, 8, 64
# With the first, `top_p` keeps about 1% of the classes, as with a real model. With the second, 74%.
_DEVIATIONS = {"peaked": 4.0, "flat": 1.0}


def _in_jaxlp(logits: jaxlp.Logits, **filters: Any) -> Any:
    drawn = jaxlp.sample(jax.random.key(0), logits, **filters)
    return drawn.ids, logits.take(drawn.ids[:, None])[:, 0] - drawn.filtered_log_probs


# The ways to draw from logits in which the filter has put -inf.


def _by_gumbel(logits: jax.Array) -> Any:
    return jax.random.categorical(jax.random.key(0), logits), jax.nn.logsumexp(logits, -1)


def _by_sums(logits: jax.Array) -> Any:
    top = logits.max(-1, keepdims=True)
    ends = jnp.cumsum(jnp.exp(logits - top), -1)
    points = jax.random.uniform(jax.random.key(0), top.shape) * ends[:, -1:]
    return (ends <= points).sum(-1), top[:, 0] + jnp.log(ends[:, -1])


def _by_multinomial(logits: torch.Tensor) -> Any:
    probabilities = logits.softmax(-1)
    ids = probabilities.multinomial(1)
    return ids, (logits.gather(-1, ids) - probabilities.gather(-1, ids).log())[:, 0]


def _by_sums_in_torch(logits: torch.Tensor) -> Any:
    probabilities = logits.softmax(-1)
    ends = probabilities.cumsum(-1)
    ids = torch.searchsorted(ends, torch.rand_like(ends[:, :1]) * ends[:, -1:])
    return ids, (logits.gather(-1, ids) - probabilities.gather(-1, ids).log())[:, 0]


# The ways to apply `top_p`.


def _cut_by_sort(logits: jax.Array) -> jax.Array:
    descending = -jnp.sort(-logits, stable=False)
    probabilities = jax.nn.softmax(descending)
    survives = jnp.cumsum(probabilities, -1) - probabilities < _TOP_P
    floor = jnp.where(survives, descending, jnp.inf).min(-1, keepdims=True)
    return jnp.where(logits >= floor, logits, -jnp.inf)


def _cut_by_bisection(logits: jax.Array) -> jax.Array:
    probabilities = jax.nn.softmax(logits)
    orders = probabilities.view(jnp.int32)

    def try_bit(turn: jax.Array, floor: jax.Array) -> jax.Array:
        higher = floor | 1 << (29 - turn)  # No probability has a higher bit.
        share = jnp.where(orders >= higher, probabilities, 0).sum(-1, keepdims=True)
        return jnp.where(share >= _TOP_P, higher, floor)

    floor = jax.lax.fori_loop(0, 30, try_bit, jnp.zeros_like(orders[:, :1]))
    return jnp.where(orders >= floor, logits, -jnp.inf)


def _cut_in_torch(logits: torch.Tensor) -> torch.Tensor:
    """It leaves the logits sorted."""
    descending = logits.sort(-1, descending=True).values
    probabilities = descending.softmax(-1)
    return descending.masked_fill(probabilities.cumsum(-1) - probabilities >= _TOP_P, -torch.inf)


_CUTS: dict[str, tuple[dict[str, Any], dict[str, Function], Function]] = {
    "no filter": ({}, {"JAX": lambda logits: logits}, lambda logits: logits),
    f"top_p {_TOP_P}": (
        {"top_p": _TOP_P},
        {BY_SORT: _cut_by_sort, "JAX by bisection": _cut_by_bisection},
        _cut_in_torch,
    ),
    f"top_k {_TOP_K}": (
        {"top_k": _TOP_K},
        {"JAX": lambda logits: jax.lax.top_k(logits, _TOP_K)[0]},
        lambda logits: logits.topk(_TOP_K).values,
    ),
}


def _chained(*steps: Function) -> Function:
    first, *later = steps
    return lambda *inputs: functools.reduce(lambda x, step: step(x), later, first(*inputs))


def _workload(
    cut: str, inputs: list[torch.Tensor], in_jax: Function, in_torch: Callable[..., torch.Tensor]
) -> Workload:
    """`in_jax` and `in_torch` make f32 logits from the inputs."""
    filters, jax_cuts, torch_cut = _CUTS[cut]
    contenders = {"jaxlp": lambda *arrays: _in_jaxlp(jaxlp.Logits(*arrays), **filters)}
    for name, jax_cut in jax_cuts.items():
        contenders[name] = _chained(in_jax, jax_cut, _by_gumbel)
        contenders[f"{name} with sums"] = _chained(in_jax, jax_cut, _by_sums)
    if len(inputs) > 1:
        contenders[PRODUCT_ALONE] = lambda *arrays: jaxlp.Logits(*arrays).dense()

    with_sums = workload.eager_and_compiled(_chained(in_torch, torch_cut, _by_sums_in_torch))
    peers = {f"{name} with sums": function for name, function in with_sums.items()}
    peers["PyTorch"] = _chained(in_torch, torch_cut, _by_multinomial)

    def checked(results: Any) -> Any:
        is_product = isinstance(results, jax.Array)
        return _by_sums(_cut_by_bisection(results)) if is_product else results

    first, *head = (x.double() for x in inputs)
    exact = torch_cut(first @ head[0].T if head else first).logsumexp(-1)
    least_bytes = sum(x.nbytes for x in inputs)
    return Workload(inputs, least_bytes, exact, contenders, peers, checked=checked)


def _of_array(cut: str, deviation: float) -> Workload:
    logits = workload.normal(_TOKENS[-1], GPT2_HEAD[1], dtype=torch.float32, scale=deviation)
    return _workload(cut, [logits], lambda logits: logits, lambda logits: logits)


def _of_head(cut: str, tokens: int) -> Workload:
    def in_torch(hidden: torch.Tensor, head: torch.Tensor) -> torch.Tensor:
        return (hidden @ head.T).float()

    inputs = workload.hidden_and_head(tokens, *GPT2_HEAD, _DEVIATIONS["peaked"])
    return _workload(cut, inputs, f32_logits, in_torch)


def suite() -> Suite:
    no_filter, top_p, top_k = _CUTS
    rows: Suite = {}
    for cut, kind in ((top_p, "peaked"), (top_p, "flat"), (top_k, "peaked"), (no_filter, "peaked")):
        name = f"draw, {cut}, {_TOKENS[-1]} x {GPT2_HEAD[1]} {kind}, float32"
        rows[name] = functools.partial(_of_array, cut, _DEVIATIONS[kind])
    for tokens in _TOKENS:
        name = "draw from a head, {}, {} x {} x {}".format(top_p, tokens, *GPT2_HEAD)
        rows[name] = functools.partial(_of_head, top_p, tokens)
    return rows
