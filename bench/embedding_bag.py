"""Pooling, its gradient, and a whole row-sparse step."""

import functools

import jax
import jax.numpy as jnp
import torch

import jaxlp
from bench import workload
from bench.workload import Function, Suite, Workload

WIDTH, LENGTH, RATE = 128, 32, 2**-6
_pool = functools.partial(torch.nn.functional.embedding_bag, mode="sum")


def _plain(table: jax.Array, ids: jax.Array) -> jax.Array:
    return table[ids].sum(-2)


def _forward(table: torch.Tensor, ids: torch.Tensor) -> Workload:
    least_bytes = (len(ids.unique()) + len(ids)) * table[0].nbytes
    in_jax = {"jaxlp": jaxlp.embedding_bag, "JAX": _plain}
    in_torch = workload.eager_and_compiled(lambda t, i: _pool(i, t))
    return Workload([table, ids], least_bytes, table[ids[:64]].double().sum(-2), in_jax, in_torch)


def _max(table: torch.Tensor, ids: torch.Tensor) -> Workload:
    in_jax: dict[str, Function] = {
        "jaxlp": functools.partial(jaxlp.embedding_bag, mode="max"),
        "JAX": lambda t, i: t[i].max(-2),
    }
    in_torch = workload.eager_and_compiled(lambda t, i: _pool(i, t, mode="max"))
    exact = table[ids[:64]].double().amax(-2)
    return Workload([table, ids], _forward(table, ids).least_bytes, exact, in_jax, in_torch)


def _ragged(table: torch.Tensor, ids: torch.Tensor) -> Workload:
    def plain(table: jax.Array, ids: jax.Array, offsets: jax.Array) -> jax.Array:
        bags = jnp.repeat(
            jnp.arange(len(offsets) - 1), jnp.diff(offsets), total_repeat_length=len(ids)
        )
        return jax.ops.segment_sum(table[ids], bags, len(offsets) - 1, indices_are_sorted=True)

    def in_torch(table: torch.Tensor, ids: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
        return _pool(ids, table, offsets, include_last_offset=True)

    offsets = workload.draw_ids("uniform", ids.numel(), len(ids) + 1).sort().values
    offsets[0], offsets[-1] = 0, ids.numel()
    inputs, least_bytes = [table, ids.ravel(), offsets], _forward(table, ids).least_bytes
    exact = in_torch(table.double(), *inputs[1:])
    return Workload(
        inputs,
        least_bytes,
        exact,
        {"jaxlp": jaxlp.embedding_bag, "JAX": plain},
        {"PyTorch": in_torch},
    )


def _torch_gradient(
    table: torch.Tensor, ids: torch.Tensor, cotangent: torch.Tensor
) -> tuple[torch.Tensor, ...]:
    leaf = table.detach().requires_grad_()
    pooled = _pool(ids, leaf)
    return pooled.detach(), *torch.autograd.grad(pooled, leaf, cotangent)


def _gradient(table: torch.Tensor, ids: torch.Tensor) -> Workload:
    """Includes the forward pass, which PyTorch cannot leave out."""

    def both(pool: Function) -> Function:
        def run(table: jax.Array, ids: jax.Array, cotangent: jax.Array) -> tuple[jax.Array, ...]:
            pooled, pull = jax.vjp(lambda t: pool(t, ids), table)
            return pooled, *pull(cotangent)

        return run

    cotangent = workload.normal(len(ids), WIDTH, mean=0.5)
    in_jax = {
        "jaxlp": both(jaxlp.embedding_bag),
        "JAX": both(_plain),
        "JAX in f32": both(lambda t, i: _plain(t.astype(jnp.float32), i).astype(t.dtype)),
    }
    _, exact = _torch_gradient(table.double(), ids, cotangent.double())
    least_bytes = _forward(table, ids).least_bytes + cotangent.nbytes + table.nbytes
    return Workload(
        [table, ids, cotangent], least_bytes, exact, in_jax, {"PyTorch": _torch_gradient}
    )


def _step(table: torch.Tensor, ids: torch.Tensor) -> Workload:
    """Gradient descent on half the squares of the pooled bags, in place."""

    def sparse(table: jax.Array, ids: jax.Array) -> jax.Array:
        rows, values, local_ids = jaxlp.take_rows(table, ids)
        pooled, pull = jax.vjp(lambda values: jaxlp.embedding_bag(values, local_ids), values)
        return jaxlp.add_rows(table, rows, *pull(-RATE * pooled))

    def dense(table: jax.Array, ids: jax.Array) -> jax.Array:
        pooled, pull = jax.vjp(lambda t: _plain(t, ids), table)
        return table + pull(-RATE * pooled)[0]

    def in_torch(table: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        leaf = table.detach().requires_grad_()
        pooled = _pool(ids, leaf, sparse=True)
        return table.add_(torch.autograd.grad(pooled, leaf, -RATE * pooled.detach())[0])

    updates, early = (
        -RATE * table[ids].double().sum(-2, keepdim=True).expand(-1, LENGTH, -1),
        ids < 10**6,
    )
    exact = table[: 10**6].double().index_add_(0, ids[early], updates[early])
    del updates
    in_jax, least_bytes = {"jaxlp": sparse, "JAX": dense}, 2 * len(ids.unique()) * table[0].nbytes
    return Workload([table, ids], least_bytes, exact, in_jax, {"PyTorch": in_torch}, in_place=True)


def _workload(build: Function, bags: int, distribution: str, rows: int) -> Workload:
    return build(workload.normal(rows, WIDTH), workload.draw_ids(distribution, rows, bags, LENGTH))


def suite() -> Suite:
    jobs = {
        "bags": _forward,
        "ragged bags": _ragged,
        "bags and gradient": _gradient,
        "sparse step": _step,
    }
    cases = [(job, 8192, kind, 10**6) for job in jobs for kind in ("uniform", "Zipf")]
    jobs["max bags"] = _max
    cases.append(("max bags", 8192, "Zipf", 10**6))
    cases += [("sparse step", 8, "uniform", rows) for rows in (10**6, 10**7)]
    return {
        f"{job}, {bags} x {LENGTH} {kind} ids, {rows} x {WIDTH}": functools.partial(
            _workload, jobs[job], bags, kind, rows
        )
        for job, bags, kind, rows in cases
    }
