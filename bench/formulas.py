"""The post-training losses for a compiler, `jax.jit` or `torch.compile`.

They are arranged for few passes over the logits. The usual forms, on top of `log_softmax`, are
slower under both.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import torch

from bench.workload import DEVICE, Function


@dataclasses.dataclass(frozen=True)
class Formulas:
    """Functions of logits `[tokens, classes]`, written once over a library's operations."""

    numpy: Any
    constant: Function
    arange: Function

    def _exponentials(self, logits: Any) -> tuple[Any, Any, Any]:
        """The logits less their row's maximum, the exponentials of those, and their sums."""
        shifted = logits - self.constant(self.numpy.amax(logits, -1))[:, None]
        exponentials = self.numpy.exp(shifted)
        return shifted, exponentials, exponentials.sum(-1)

    def log_probs(self, logits: Any, ids: Any) -> tuple[Any, Any]:
        """Those of `ids`, and the entropies."""
        shifted, exponentials, total = self._exponentials(logits)
        picked = self.numpy.where(self.arange(logits.shape[1]) == ids[:, None], shifted, 0).sum(-1)
        log_total = self.numpy.log(total)
        return picked - log_total, log_total - (exponentials * shifted).sum(-1) / total

    def kl(self, student: Any, teacher: Any) -> Any:
        s, _, s_total = self._exponentials(student)
        t, t_exponentials, t_total = self._exponentials(teacher)
        gap = (t_exponentials * (t - s)).sum(-1) / t_total
        return (gap + self.numpy.log(s_total / t_total)).mean()

    def jsd(self, student: Any, teacher: Any) -> Any:
        s, s_exponentials, s_total = self._exponentials(student)
        t, t_exponentials, t_total = self._exponentials(teacher)
        p, log_p = s_exponentials / s_total[:, None], s - self.numpy.log(s_total)[:, None]
        q, log_q = t_exponentials / t_total[:, None], t - self.numpy.log(t_total)[:, None]
        # The derivatives through the mixture cancel. It does not underflow on these inputs.
        log_mixture = self.constant(self.numpy.log((p + q) / 2))
        return (p * (log_p - log_mixture) + q * (log_q - log_mixture)).sum(-1).mean() / 2

    def soft_targets(self, logits: Any, targets: Any) -> Any:
        shifted, _, total = self._exponentials(logits)
        return (self.numpy.log(total) * targets.sum(-1) - (targets * shifted).sum(-1)).mean()


IN_JAX = Formulas(jnp, jax.lax.stop_gradient, jnp.arange)
IN_TORCH = Formulas(torch, torch.detach, lambda stop: torch.arange(stop, device=DEVICE))
