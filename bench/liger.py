"""Liger's kernels as peers on a GPU. `make gpu-peers` fetches the release that this is written for.

Each function imports Liger when it is first called, so that without it the peer is recorded as
missing.
"""

import functools

import torch

from bench import workload
from bench.workload import DEVICE, Function


def on_a_gpu(peers: dict[str, Function]) -> dict[str, Function]:
    return peers if DEVICE == "cuda" else {}


def cross_entropy(softcap: float | None, with_gradient: bool) -> Function:
    def loss(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        from liger_kernel.functional import cross_entropy

        return cross_entropy(logits, labels, softcap=softcap)[0]

    if not with_gradient:
        return loss
    # The gradient overwrites the logits, which all contenders share. Liger gets a copy once, and is
    # not charged for it. Only its first result is checked; later calls start from a gradient.
    own_copy = functools.cache(torch.clone)
    return lambda logits, labels: workload.with_gradients(loss)(own_copy(logits), labels)


def kl(student: torch.Tensor, teacher: torch.Tensor) -> torch.Tensor:
    from liger_kernel.functional import kl_div

    log_s, log_t = student.log_softmax(-1), teacher.log_softmax(-1)
    return kl_div(log_s, log_t, reduction="batchmean", log_target=True)


def jsd(student: torch.Tensor, teacher: torch.Tensor) -> torch.Tensor:
    from liger_kernel.functional import jsd

    return jsd(student.log_softmax(-1), teacher.log_softmax(-1), beta=0.5)


def linear_gradients(
    hidden: torch.Tensor, head: torch.Tensor, labels: torch.Tensor, chunk_size: int | None = None
) -> tuple[torch.Tensor, ...]:
    """The forward pass finds the gradients, which the backward pass would only hand over."""
    from liger_kernel.ops.fused_linear_cross_entropy import fused_linear_cross_entropy_forward

    # A chunk's logits may be this many times as large as `hidden`.
    allowance = 1 if chunk_size is None else max(chunk_size * len(head) // hidden.numel(), 1)
    with torch.no_grad():
        loss, *_, d_hidden, d_head, _d_bias = fused_linear_cross_entropy_forward(
            hidden,
            head,
            labels,
            compute_gradients=True,
            weight_requires_grad=True,
            chunk_mem_const=allowance,
        )
    return loss, d_hidden, d_head


def linear_log_probs(
    hidden: torch.Tensor, head: torch.Tensor, ids: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Log-probabilities and entropies. On Hopper this one also needs nvidia-cutlass-dsl."""
    from liger_kernel.ops import LigerFusedLinearScaledCrossEntropyFunction as Fused

    nll, entropy = Fused.apply(hidden, head, ids, return_entropy=True)
    return -nll, entropy


def linear_jsd(
    hidden: torch.Tensor,
    head: torch.Tensor,
    teacher_hidden: torch.Tensor,
    teacher_head: torch.Tensor,
) -> torch.Tensor:
    from liger_kernel.functional import fused_linear_jsd

    return fused_linear_jsd(hidden, head, teacher_hidden, teacher_head, jsd_beta=0.5)
