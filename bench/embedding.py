"""The lookup and its gradient."""

import functools

import jax
import jax.numpy as jnp
import torch

import jaxlp
from bench import workload
from bench.workload import DEVICE, Function, Suite, Workload


def _take(table: jax.Array, ids: jax.Array) -> jax.Array:
    return table[ids]


def _lookup(table: torch.Tensor, ids: torch.Tensor, against_torch: bool) -> Workload:
    in_torch = workload.eager_and_compiled(lambda t, i: torch.nn.functional.embedding(i, t))
    return Workload(
        [table, ids],
        (len(ids) + len(ids.unique())) * table[0].nbytes,
        table[ids[:64]].double(),
        {"jaxlp": jaxlp.embedding, "JAX": _take},
        in_torch if against_torch else {},
    )


def _gradient(table: torch.Tensor, ids: torch.Tensor, against_torch: bool) -> Workload:
    def transpose(lookup: Function) -> Function:
        def run(cotangent: jax.Array, ids: jax.Array) -> jax.Array:
            zeros = jnp.zeros(table.shape, cotangent.dtype)
            return jax.vjp(lambda t: lookup(t, ids), zeros)[1](cotangent)[0]

        return run

    def backward(cotangent: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        return torch.ops.aten.embedding_dense_backward(cotangent, ids, len(table), -1, False)

    cotangent = workload.normal(len(ids), table.shape[1], dtype=table.dtype, mean=0.5)
    in_jax = {
        "jaxlp": transpose(jaxlp.embedding),
        "JAX": transpose(_take),
        "JAX in f32": transpose(lambda t, i: t.astype(jnp.float32)[i].astype(t.dtype)),
    }
    return Workload(
        [cotangent, ids],
        cotangent.nbytes + table.nbytes,
        backward(cotangent.double(), ids),
        in_jax,
        workload.eager_and_compiled(backward) if against_torch else {},
    )


def _workload(
    build: Function, count: int, distribution: str, rows: int, width: int, dtype: str
) -> Workload:
    table = workload.normal(rows, width, dtype=getattr(torch, dtype))
    against_torch = dtype == "bfloat16" and (count == 16384 or width in (100, 300))
    return build(table, workload.draw_ids(distribution, rows, count), against_torch)


def suite() -> Suite:
    cases = [
        (16384, "Zipf", 50257, 768, "bfloat16"),
        (16384, "uniform", 50257, 768, "bfloat16"),
        (16384, "equal", 50257, 768, "bfloat16"),
        (163840, "Zipf", 50257, 768, "bfloat16"),
        (16384, "Zipf", 50257, 768, "float16"),
        (16384, "Zipf", 50257, 768, "float32"),
        # Widths of word vectors, which are not whole 16-byte packs, each beside one that is.
        *((163840, "Zipf", 50257, width, "bfloat16") for width in (100, 104, 300, 304)),
    ]
    if DEVICE == "cuda":
        cases += [(65536, kind, 50257, 768, "bfloat16") for kind in ("uniform", "equal")]
        cases.append((16384, "Zipf", 128256, 4096, "bfloat16"))
    workloads: Suite = {}
    for case in cases:
        shape = "{} {} ids, {} x {}, {}".format(*case).removesuffix(", bfloat16")
        workloads[f"lookup, {shape}"] = functools.partial(_workload, _lookup, *case)
        workloads[f"lookup gradient, {shape}"] = functools.partial(_workload, _gradient, *case)
    return workloads
