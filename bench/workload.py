"""What a benchmark consists of, and the random inputs that they draw."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import torch

DEVICE = "cuda" if jax.default_backend() == "gpu" else "cpu"
Function = Callable[..., Any]
# Values to give to jaxlp's private variables while it lowers a program, by their dotted names.
Settings = dict[str, object]


@dataclasses.dataclass(frozen=True)
class Workload:
    """One job, and each library's way to do it.

    Attributes:
      inputs: tensors or dictionaries of them, which JAX reads in place.
      least_bytes: each input read once and each result written once.
      exact: the last result in float64, or its first rows.
      in_jax: functions to jit, by name. One is named "jaxlp".
      in_torch: functions to call as they are, by name. A peer of either kind that raises
        `ImportError` is recorded as missing.
      flops: for work that is bound by arithmetic.
      in_place: the result takes the place of the first input.
      checked: takes from a JAX function's results the part that `exact` stands for.
      alternatives: other ways to lower the function named "jaxlp". They do not count as peers.
      for_jax: makes the arguments of JAX's functions from the inputs, for types that tensors lack.
    """

    inputs: Sequence[Any]
    least_bytes: int
    exact: torch.Tensor
    in_jax: dict[str, Function]
    in_torch: dict[str, Function] = dataclasses.field(default_factory=dict)
    flops: int = 0
    in_place: bool = False
    checked: Function = lambda results: results
    alternatives: dict[str, Settings] = dataclasses.field(default_factory=dict)
    for_jax: Function = lambda *inputs: list(inputs)


# Workloads by name. Each is built only when its turn comes.
Suite = dict[str, Callable[[], Workload]]


def normal(
    *shape: int, dtype: torch.dtype = torch.bfloat16, mean: float = 0, scale: float = 1
) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device=DEVICE).normal_(mean, scale)


def hidden_and_head(
    tokens: int, depth: int, classes: int, deviation: float = 1
) -> list[torch.Tensor]:
    """Their logits have this deviation."""
    return [normal(tokens, depth), normal(classes, depth, scale=deviation * depth**-0.5)]


def on_a_head(build: Function, tokens: int, depth: int, classes: int) -> Workload:
    return build(*hidden_and_head(tokens, depth, classes))


def draw_ids(distribution: str, rows: int, *shape: int) -> torch.Tensor:
    if distribution == "Zipf":
        ranks = (torch.rand(shape, device=DEVICE) * math.log(rows)).exp().long() - 1
        return torch.randperm(rows, device=DEVICE)[ranks]
    return torch.randint({"uniform": rows, "equal": 1}[distribution], shape, device=DEVICE)


def eager_and_compiled(function: Function) -> dict[str, Function]:
    torch.compiler.reset()
    # On an Ice Lake, the loops that PyTorch 2.13 compiles with 512-bit vectors give wrong results
    # and corrupt the heap. Its matrix products keep their width.
    lacks_bf16 = torch.cpu._is_avx512_supported() and not torch.cpu._is_avx512_bf16_supported()
    options: dict[str, Any] = {"cpp.simdlen": 256} if lacks_bf16 else {}
    compiled = torch.compile(function, dynamic=False, options=options)
    return {"PyTorch": function, "torch.compile": compiled}


def with_gradients(loss: Function, count: int = 1) -> Function:
    """A PyTorch loss's value, then its gradients in the first `count` arguments."""

    def run(*inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        leaves = [x.detach().requires_grad_() for x in inputs[:count]]
        value = loss(*leaves, *inputs[count:])
        return value.detach(), *torch.autograd.grad(value, leaves)

    return run
