"""A step of a table set: look up, and update with the gradient of half the squares."""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

import jaxlp
from bench import workload
from bench.published import GIVEN_NORM, UNCLIPPED
from bench.workload import DEVICE, Function, Suite, Workload
from jaxlp._rows.tables.group import STRIPES, Group, stored_rows
from jaxlp._rows.tables.state import as_state, groups_of

ROWS = {f"t{i:02}": round(rows) for i, rows in enumerate(np.geomspace(10, 2e6, 26))}
LENGTHS = dict(zip(ROWS, [*5 * (1, 2, 4, 8, 16), 6], strict=True))  # 161 ids an example.
CHECKED = "t19"  # The table whose error is measured.
HASHED_ROWS, HEADS = 4_000_000, 8
MANY_ROWS = {f"t{i}": 100 + 7 * i for i in range(1000)}
RATE, EPS, B1, B2 = 2**-10, 1e-8, 0.9, 0.999
OPTIMIZERS = {
    "SGD": jaxlp.optim.sgd(RATE),
    "row-wise Adagrad": jaxlp.optim.adagrad(RATE, eps=EPS, row_wise=True),
    "Adam": jaxlp.optim.adam(RATE, b1=B1, b2=B2, eps=EPS),
}
Tensors = dict[str, torch.Tensor]
State = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class _Peer:
    """One that keeps its own tables."""

    step: Callable[[], None]
    checked_table: torch.Tensor

    def __call__(self, *_inputs: Any) -> torch.Tensor:
        self.step()
        return self.checked_table


def _fused(tables: jaxlp.TableSet, state: State, batch: dict[str, jax.Array]) -> State:
    pooled = tables.lookup(state, batch, dtype=jnp.float32)
    return tables.update(state, batch, pooled)


def _clipped(
    tables: jaxlp.TableSet, state: State, batch: dict[str, jax.Array], norm: float | None = None
) -> State:
    pooled = tables.lookup(state, batch, dtype=jnp.float32)
    factor = jnp.minimum(1, 1 / (norm or tables.gradient_norm(batch, pooled)))
    return tables.update(state, batch, {name: factor * x for name, x in pooled.items()})


def _scatter(
    group: Group, optimizer: str, clips: bool, state: State, batch: dict[str, jax.Array]
) -> State:
    """Plain JAX on the same matrix. For SGD, that is a gather and a scatter."""
    old = groups_of(state)[group.name]
    table, spans = old.tables, group.spans()
    bags = [stored_rows(ids, spans[name], group.row_count) for name, ids in batch.items()]
    pooled = [table[ids].astype(jnp.float32).sum(1) for ids in bags]
    ids = jnp.concatenate([ids.ravel() for ids in bags])
    terms = jnp.concatenate([x.repeat(i.shape[1], 0) for x, i in zip(pooled, bags, strict=True)])
    if optimizer == "SGD":
        new = dataclasses.replace(
            old, tables=table.at[ids].add((-RATE * terms).astype(table.dtype))
        )
    else:
        rows, places = jnp.unique(ids, return_inverse=True, size=ids.size, fill_value=len(table))
        gradient = jax.ops.segment_sum(terms, places, ids.size)
        if clips:
            gradient *= jnp.minimum(1, 1 / jnp.linalg.norm(gradient))
        taken = jax.tree.map(lambda x: x[rows], old)
        rule, rates = OPTIMIZERS[optimizer].rule, OPTIMIZERS[optimizer].rates(state["step"])
        moved = rule.stepped(taken, gradient, rule.factors(rates, state["step"]))
        new = jax.tree.map(lambda x, values: x.at[rows].set(values.astype(x.dtype)), old, moved)
    return as_state(state["step"] + 1, {group.name: new})


def _fbgemm(optimizer: str, arrays: Tensors, batch: Tensors) -> _Peer:
    """At its fastest: ids joined beforehand and not checked, f32 results, rounding to nearest."""
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as ops

    kinds = {
        "SGD": ops.OptimType.EXACT_SGD,
        "row-wise Adagrad": ops.OptimType.EXACT_ROWWISE_ADAGRAD,
    }
    module = ops.SplitTableBatchedEmbeddingBagsCodegen(
        [(*x.shape, ops.EmbeddingLocation.HOST, ops.ComputeDevice.CPU) for x in arrays.values()],
        weights_precision=ops.SparseType.FP16,
        optimizer=kinds[optimizer],
        learning_rate=RATE,
        eps=EPS,
        stochastic_rounding=False,
        bounds_check_mode=ops.BoundsCheckMode.NONE,
    )
    own = dict(zip(arrays, module.split_embedding_weights(), strict=True))
    for name, table in own.items():
        table.copy_(arrays[name])
    ids = torch.cat([x.ravel() for x in batch.values()])
    lengths = torch.cat([torch.full([len(x)], x.shape[1]) for x in batch.values()])
    offsets = torch.nn.functional.pad(lengths.cumsum(0), (1, 0))

    def step() -> None:
        pooled = module(ids, offsets)
        pooled.backward(pooled.detach())

    return _Peer(step, own[CHECKED])


def _sparse_adam(arrays: Tensors, batch: Tensors) -> _Peer:
    """In f32, since its moments have the tables' type."""
    own = {name: x.float().requires_grad_() for name, x in arrays.items()}
    optimizer = torch.optim.SparseAdam(own.values(), RATE, (B1, B2), EPS)

    def pool(ids: torch.Tensor, table: torch.Tensor) -> torch.Tensor:
        if ids.shape[1] == 1:
            return torch.nn.functional.embedding(ids, table, sparse=True)
        return torch.nn.functional.embedding_bag(ids, table, mode="sum", sparse=True)

    def step() -> None:
        optimizer.zero_grad()
        pooled = [pool(ids, own[name]) for name, ids in batch.items()]
        torch.autograd.backward(pooled, [x.detach() for x in pooled])
        optimizer.step()

    return _Peer(step, own[CHECKED].detach())


def _exact(optimizer: str, table: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    """One table after the first step."""
    table = table.double()
    terms = table[ids].sum(1).repeat_interleave(ids.shape[1], 0)
    gradient = torch.zeros_like(table).index_add_(0, ids.ravel(), terms)
    if optimizer == "SGD":
        return table - RATE * gradient
    squares = gradient**2 if optimizer == "Adam" else (gradient**2).mean(1, keepdim=True)
    return table - RATE * gradient / (squares.sqrt() + EPS)


def _least_bytes(state: State, batch: Tensors, width: int) -> int:
    """Each row that is named is read twice and written once, and its moments go both ways."""
    row_bytes = {
        part: sum(x[0].nbytes for x in state[part].values()) for part in state.keys() - {"step"}
    }
    named = sum(len(ids.unique()) for ids in batch.values())
    ids_and_bags = sum(4 * (ids.numel() + len(ids) * width) for ids in batch.values())
    return named * (row_bytes["tables"] + 2 * sum(row_bytes.values())) + 2 * ids_and_bags


def _step(optimizer: str, tables: jaxlp.TableSet, batch: Tensors, clips: bool = False) -> Workload:
    """`batch` holds bags. A feature that is not pooled has bags of one id, which jaxlp drops."""
    start = tables.init(jax.random.key(0))
    state, arrays = jax.tree.map(torch.from_dlpack, (start, tables.to_arrays(start)))
    group = _group(tables)

    def ours(step: Function, state: State, batch: dict[str, jax.Array]) -> State:
        ids = {n: x if tables.features[n][1] else x[..., 0] for n, x in batch.items()}
        return step(tables, state, ids)

    in_jax: dict[str, Function] = {
        "jaxlp": functools.partial(ours, _clipped if clips else _fused),
        "JAX": functools.partial(_scatter, group, optimizer, clips),
    }
    in_torch: dict[str, Function] = {}
    if clips:  # Which no fused peer can.
        in_jax[UNCLIPPED] = functools.partial(ours, _fused)
        in_jax[GIVEN_NORM] = functools.partial(ours, functools.partial(_clipped, norm=2))
    elif optimizer == "Adam":  # Which FBGEMM's CPU build lacks.
        in_torch["PyTorch"] = _sparse_adam(arrays, batch)
    elif DEVICE == "cpu":
        # It is built at its first call, where an ImportError records the peer as missing.
        fbgemm = functools.cache(lambda: _fbgemm(optimizer, arrays, batch))
        in_torch["FBGEMM in PyTorch"] = lambda *inputs: fbgemm()(*inputs)
    return Workload(
        [state, batch],
        _least_bytes(state, batch, group.width),
        _exact(optimizer, arrays[CHECKED], batch[CHECKED]),  # A clip hardly changes a first step.
        in_jax,
        in_torch,
        in_place=True,
        checked=jax.jit(lambda state: tables.to_arrays(state)[CHECKED]),
    )


def _group(tables: jaxlp.TableSet) -> Group:
    (width,) = {width for _, width in tables.shapes.values()}
    return Group(width, tuple((name, rows) for name, (rows, _) in tables.shapes.items()))


def _pooled(
    optimizer: str, examples: int, distribution: str, width: int, dtype: str, clips: bool = False
) -> Workload:
    shapes = {name: (rows, width) for name, rows in ROWS.items()}
    tables = jaxlp.TableSet(shapes, optimizer=OPTIMIZERS[optimizer], dtype=dtype)
    batch = {n: workload.draw_ids(distribution, ROWS[n], examples, LENGTHS[n]) for n in ROWS}
    return _step(optimizer, tables, batch, clips)


def _hashed(tokens: int, width: int, clips: bool) -> Workload:
    shapes, features = {CHECKED: (HASHED_ROWS, width)}, {CHECKED: (CHECKED, None)}
    tables = jaxlp.TableSet(shapes, features, optimizer=OPTIMIZERS["Adam"])
    ids = workload.draw_ids("uniform", HASHED_ROWS, tokens * HEADS, 1)
    return _step("Adam", tables, {CHECKED: ids}, clips)


def _many_tables() -> jaxlp.TableSet:
    shapes = {name: (rows, 16) for name, rows in MANY_ROWS.items()}
    return jaxlp.TableSet(shapes, optimizer=OPTIMIZERS["Adam"])


def _step_of_many(examples: int) -> Workload:
    batch = {n: workload.draw_ids("uniform", rows, examples, 2) for n, rows in MANY_ROWS.items()}
    found = _step("Adam", _many_tables(), batch)
    return dataclasses.replace(found, in_jax={"jaxlp": found.in_jax["jaxlp"]})


def _many_to_arrays() -> Workload:
    tables = _many_tables()
    group = _group(tables)
    matrix = workload.normal(*group.shape)

    def plain(matrix: Any) -> dict[str, Any]:
        rows = matrix.reshape(STRIPES, -1, group.width).swapaxes(0, 1).reshape(group.shape)
        return {name: rows[span.start : span.stop] for name, span in group.spans().items()}

    def ours(matrix: jax.Array) -> dict[str, jax.Array]:
        return tables.to_arrays({"tables": {group.name: matrix}})

    exact = plain(matrix)[max(MANY_ROWS)].double()
    return Workload([matrix], 2 * matrix.nbytes, exact, {"jaxlp": ours, "JAX": plain})


def suite() -> Suite:
    adagrad = "row-wise Adagrad"
    adam = "Adam", 2048, "Zipf", 32, "bfloat16"
    cases = [(adagrad, 2048, "Zipf", 32, "float16"), adam]
    if DEVICE == "cpu":
        cases += [
            (adagrad, 2048, "uniform", 32, "float16"),
            (adagrad, 2048, "Zipf", 128, "float16"),
            (adagrad, 20480, "Zipf", 32, "float16"),
            ("SGD", 2048, "Zipf", 32, "float16"),
        ]
    else:  # Large enough for memory, and not launches, to set the pace.
        pairs = itertools.product(("SGD", adagrad), ("Zipf", "uniform"))
        cases += [(optimizer, 20480, ids, 128, "bfloat16") for optimizer, ids in pairs]
    pooled = "{}, {} x 161 {} ids, 26 tables x {} in {}".format
    hashed = f"Adam, 16384 x {HEADS} hashed ids, {HASHED_ROWS} x 64"
    rows: Suite = {f"table step, {pooled(*c)}": functools.partial(_pooled, *c) for c in cases}
    rows[f"unpooled step, {hashed}"] = functools.partial(_hashed, 16384, 64, clips=False)
    rows[f"clipped step, {hashed}"] = functools.partial(_hashed, 16384, 64, clips=True)
    for case in cases[:2]:
        rows[f"clipped step, {pooled(*case)}"] = functools.partial(_pooled, *case, clips=True)
    rows["1000 tables, step, Adam, 64 x 2 ids each"] = functools.partial(_step_of_many, 64)
    rows["1000 tables, to_arrays"] = _many_to_arrays
    return rows
