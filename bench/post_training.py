"""Log-probabilities with entropy, divergences, soft targets and top-k, on an array of logits."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import torch

import jaxlp
from bench import liger, workload
from bench.formulas import IN_JAX, IN_TORCH
from bench.linear_in_jax import in_f32
from bench.workload import DEVICE, Function, Suite, Workload

K = 64
ENTROPY_BONUS = 0.1
_CHECKED_ROWS = 64


def policy_loss(log_probs: Function) -> Function:
    """A scalar of the log-probabilities and entropies that a function of either library returns."""

    def loss(*inputs: Any) -> Any:
        values, entropy = log_probs(*inputs)
        return -(values + ENTROPY_BONUS * entropy).mean()

    return loss


def log_probs_in_jaxlp(logits: jax.Array | jaxlp.Logits, ids: jax.Array) -> tuple[Any, Any]:
    found = jaxlp.log_probs(logits, ids)
    return found.values, found.entropy


def log_probs_in_torch(logits: torch.Tensor, ids: torch.Tensor) -> tuple[torch.Tensor, ...]:
    log_p = logits.log_softmax(-1)
    return log_p.gather(-1, ids[:, None])[:, 0], -(log_p.exp() * log_p).sum(-1)


def _kl_in_torch(student: torch.Tensor, teacher: torch.Tensor) -> torch.Tensor:
    log_s, log_t = student.log_softmax(-1), teacher.log_softmax(-1)
    return torch.nn.functional.kl_div(log_s, log_t, reduction="batchmean", log_target=True)


def jsd_in_torch(student: torch.Tensor, teacher: torch.Tensor) -> torch.Tensor:
    log_s, log_t = student.log_softmax(-1), teacher.log_softmax(-1)
    s, t = log_s.exp(), log_t.exp()
    log_m = ((s + t) / 2).log()
    return (s * (log_s - log_m) + t * (log_t - log_m)).sum(-1).mean() / 2


def top_in_jaxlp(logits: jax.Array | jaxlp.Logits, k: int = K) -> tuple[jax.Array, jax.Array]:
    """Like the next two, it returns the classes first, since the last result is the checked one."""
    values, classes = jaxlp.top_k(logits, k)
    return classes, values


def top_in_jax(logits: jax.Array, k: int = K) -> tuple[jax.Array, jax.Array]:
    if DEVICE == "cpu":  # XLA selects from f32 there, but sorts whole rows of any other type.
        logits = logits.astype(jnp.float32)
    top, classes = jax.lax.top_k(logits, k)
    return classes, top - jax.nn.logsumexp(logits, -1, keepdims=True)


def top_in_torch(logits: torch.Tensor, k: int = K) -> tuple[torch.Tensor, torch.Tensor]:
    top, classes = logits.topk(k)
    return classes, top - logits.logsumexp(-1, keepdim=True)


def _mean_of_top(top: Function) -> Function:
    return lambda logits: top(logits)[1].mean()


def _ids(logits: torch.Tensor) -> list[torch.Tensor]:
    return [workload.draw_ids("uniform", logits.shape[1], len(logits))]


def _teacher(logits: torch.Tensor) -> list[torch.Tensor]:
    return [logits + workload.normal(*logits.shape)]


def _close_teacher(logits: torch.Tensor) -> list[torch.Tensor]:
    """The KL is about 0.005, against 0.5 for `_teacher`. jaxlp then takes one more pass."""
    return [logits + workload.normal(*logits.shape, scale=0.1)]


def _soft_targets(logits: torch.Tensor) -> list[torch.Tensor]:
    return [teacher.softmax(-1) for teacher in _teacher(logits)]


def _nothing(_logits: torch.Tensor) -> list[torch.Tensor]:
    return []


@dataclasses.dataclass(frozen=True)
class _Job:
    """Functions of the logits, and of the inputs that `draw` makes for them.

    `in_torch` is the usual form, which suits eager PyTorch. In float64 it is the oracle.
    """

    draw: Function
    in_jaxlp: Function
    in_jax: Function
    in_torch: Function
    for_torch_compile: Function
    in_liger: Function | None = None
    with_gradient: bool = True


_KL = _Job(
    draw=_teacher,
    in_jaxlp=jaxlp.divergence,
    in_jax=IN_JAX.kl,
    in_torch=_kl_in_torch,
    for_torch_compile=IN_TORCH.kl,
    in_liger=liger.kl,
)
_JOBS = {
    "log-probs, entropy and gradient": _Job(
        draw=_ids,
        in_jaxlp=policy_loss(log_probs_in_jaxlp),
        in_jax=policy_loss(IN_JAX.log_probs),
        in_torch=policy_loss(log_probs_in_torch),
        for_torch_compile=policy_loss(IN_TORCH.log_probs),
    ),
    "KL and gradient": _KL,
    "small KL and gradient": dataclasses.replace(_KL, draw=_close_teacher),
    "JSD and gradient": _Job(
        draw=_teacher,
        in_jaxlp=functools.partial(jaxlp.divergence, beta=0.5),
        in_jax=IN_JAX.jsd,
        in_torch=jsd_in_torch,
        for_torch_compile=IN_TORCH.jsd,
        in_liger=liger.jsd,
    ),
    "soft targets and gradient": _Job(
        draw=_soft_targets,
        in_jaxlp=jaxlp.cross_entropy,
        in_jax=IN_JAX.soft_targets,
        in_torch=torch.nn.functional.cross_entropy,
        for_torch_compile=IN_TORCH.soft_targets,
    ),
    f"top {K}": _Job(
        draw=_nothing,
        in_jaxlp=top_in_jaxlp,
        in_jax=top_in_jax,
        in_torch=top_in_torch,
        for_torch_compile=top_in_torch,
        with_gradient=False,
    ),
    f"top {K} and gradient": _Job(
        draw=_nothing,
        in_jaxlp=_mean_of_top(top_in_jaxlp),
        in_jax=_mean_of_top(top_in_jax),
        in_torch=_mean_of_top(top_in_torch),
        for_torch_compile=_mean_of_top(top_in_torch),
    ),
}


def _workload(job: _Job, rows: int, classes: int, against_torch: bool) -> Workload:
    logits = workload.normal(rows, classes, scale=2)
    if job.draw is _nothing:
        # The libraries break ties differently, so a gap has to settle which classes are on top.
        top, places = logits.topk(K)
        logits.scatter_(-1, places, top + 0.25)
    inputs = [logits, *job.draw(logits)]
    sample = [x[:_CHECKED_ROWS] for x in inputs]
    sample = [x.double() if x.is_floating_point() else x for x in sample]
    least_bytes = sum(x.nbytes for x in inputs)

    in_jax = {"jaxlp": job.in_jaxlp, "JAX": job.in_jax, "JAX in f32": in_f32(job.in_jax)}
    in_torch: dict[str, Function] = {}
    if against_torch:
        in_torch = workload.eager_and_compiled(job.for_torch_compile) | {"PyTorch": job.in_torch}
    if job.in_liger:
        in_torch |= liger.on_a_gpu({"Liger": job.in_liger})
    if not job.with_gradient:
        return Workload(inputs, least_bytes, job.in_torch(*sample)[-1], in_jax, in_torch)
    _, gradient = workload.with_gradients(job.in_torch)(*sample)
    return Workload(
        inputs,
        least_bytes + logits.nbytes,
        gradient * len(gradient) / rows,
        {name: jax.value_and_grad(f) for name, f in in_jax.items()},
        {name: workload.with_gradients(f) for name, f in in_torch.items()},
    )


def suite() -> Suite:
    rows = 2048 if DEVICE == "cpu" else 8192
    cases = [(name, rows, 50257, True) for name in _JOBS]
    if DEVICE == "cuda":  # So few rows have to be cut into parts.
        cases.append((f"top {K}", 8, 262144, False))
    return {
        f"{name}, {count} x {classes}": functools.partial(
            _workload, _JOBS[name], count, classes, against_torch
        )
        for name, count, classes, against_torch in cases
    }
