"""The projection and the loss together: gradients, tangent and Hessian-vector product."""

import dataclasses
import functools

import jax
import torch

from bench import alternatives, liger, linear_in_jax, tokamax_loss, workload
from bench.linear_in_jax import GPT2_HEAD
from bench.workload import DEVICE, Function, Suite, Workload

_PEERS_CHUNK_SIZE = linear_in_jax.PEERS_CHUNK_SIZE[DEVICE]


def _in_torch(hidden: torch.Tensor, head: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.cross_entropy(hidden @ head.T, labels)


def _in_torch_chunks(
    hidden: torch.Tensor, head: torch.Tensor, labels: torch.Tensor
) -> torch.Tensor:
    from torch.nn import LinearCrossEntropyOptions  # Without it, this peer is recorded as missing.

    options = LinearCrossEntropyOptions(batch_chunk_size=_PEERS_CHUNK_SIZE, chunking_method=None)
    return torch.nn.functional.linear_cross_entropy(hidden, head, labels, options=options)


def _torch_in_f32(loss: Function) -> Function:
    return lambda hidden, head, labels: loss(hidden.float(), head.float(), labels)


def torch_peers() -> dict[str, Function]:
    """On a CPU f32 may be the faster. Without bf16 instructions, bf16 takes minutes."""
    losses: dict[str, Function] = {}
    if DEVICE == "cuda" or torch.ops.mkldnn._is_mkldnn_bf16_supported():
        losses |= workload.eager_and_compiled(_in_torch)
        losses["PyTorch chunked"] = _in_torch_chunks
    if DEVICE == "cpu":
        in_f32 = workload.eager_and_compiled(_torch_in_f32(_in_torch))
        in_f32["PyTorch chunked"] = _torch_in_f32(_in_torch_chunks)
        losses |= {f"{name} in f32": loss for name, loss in in_f32.items()}
    return {name: workload.with_gradients(loss, 2) for name, loss in losses.items()}


def _liger_peers() -> dict[str, Function]:
    large = functools.partial(liger.linear_gradients, chunk_size=_PEERS_CHUNK_SIZE)
    return liger.on_a_gpu({"Liger": liger.linear_gradients, "Liger in large chunks": large})


def _workload(
    mode: str, tokens: int, depth: int, classes: int, ignored: int, against_torch: bool
) -> Workload:
    point = workload.hidden_and_head(tokens, depth, classes)
    labels = workload.draw_ids("uniform", classes, tokens)
    labels[:ignored] = -100
    tangent = [] if mode == "gradients" else [x + x.roll(1, 0) for x in point]

    def value_and_grad(loss: Function, argnums: tuple[int, ...]) -> Function:
        return lambda *x: torch.func.grad_and_value(loss, argnums)(*x)[::-1]

    oracle = linear_in_jax.differentiated(mode, _in_torch, torch.func.jvp, value_and_grad)
    wide, exact = [x.double() for x in point + tangent], torch.zeros((), dtype=torch.float64)
    for part in torch.arange(ignored, tokens).split(1024):
        results = oracle(
            wide[0][part], wide[1], labels[part], *([wide[2][part], wide[3]] if tangent else [])
        )
        exact = exact + jax.tree.leaves(results)[-1] * len(part) / (tokens - ignored)

    losses = linear_in_jax.losses(DEVICE)
    if mode == "gradients":
        losses |= tokamax_loss.losses(DEVICE, any_ignored=ignored > 0)
    in_jax = {
        name: linear_in_jax.differentiated(mode, f, jax.jvp, jax.value_and_grad)
        for name, f in losses.items()
    }
    flops = (9 if mode == "Hessian product" else 3) * 2 * (tokens - ignored) * depth * classes
    least_bytes = 2 * sum(x.nbytes for x in point)
    in_torch = torch_peers() if against_torch else {}
    other_ways = alternatives.for_products()
    if mode == "gradients":
        in_torch |= _liger_peers()
        other_ways |= alternatives.for_chunks(any_ignored=ignored > 0)
    return Workload(
        [*point, labels, *tangent],
        least_bytes,
        exact,
        in_jax,
        in_torch,
        flops,
        alternatives=other_ways,
    )


def _in_sweep(tokens: int) -> Workload:
    whole = _workload("gradients", tokens, *GPT2_HEAD, ignored=0, against_torch=True)
    return dataclasses.replace(whole, alternatives={})


def suite() -> Suite:
    tokens = 1024 if DEVICE == "cpu" else 16384
    cases = [
        ("gradients", tokens, *GPT2_HEAD, 0, True),
        ("gradients", tokens, *GPT2_HEAD, tokens // 2, False),
        ("tangent", tokens, *GPT2_HEAD, 0, False),
        ("Hessian product", tokens, *GPT2_HEAD, 0, False),
    ]
    if DEVICE == "cuda":
        cases += [
            ("gradients", 4096, 4096, 128256, 0, True),
            ("gradients", 4096, 4096, 128256, 2048, False),
            ("gradients", 32768, 4096, 128256, 0, False),
        ]
    workloads: Suite = {
        "linear {}, {} x {} x {}".format(*case)
        + (", half ignored" if case[4] else ""): functools.partial(_workload, *case)
        for case in cases
    }
    # With the first row, these show how time and memory grow with the batch.
    for batch in (tokens // 8, tokens // 4, tokens // 2, 2 * tokens):
        name = "linear gradients, {} x {} x {}".format(batch, *GPT2_HEAD)
        workloads[name] = functools.partial(_in_sweep, batch)
    return workloads
