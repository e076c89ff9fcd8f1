"""Gives the demo's transformer a large table of hashed bigrams, which a `TableSet` trains."""

import dataclasses
import functools
import statistics
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from tqdm import tqdm

import jaxlp
from examples import text, training
from examples.transformer import TABLE, Params, Transformer

HELD_OUT_BATCHES = 50


@dataclasses.dataclass(frozen=True)
class Run:
    heads: int
    batch: int
    length: int
    rate: float
    steps: int


class State(NamedTuple):
    params: Params
    moments: Any
    tables: dict[str, Any]


@dataclasses.dataclass(frozen=True)
class WithRows(Transformer):
    """Adds rows that were looked up elsewhere to those of its own table."""

    rows: dict[str, Array] = dataclasses.field(default_factory=dict)

    def embed(self, table: Array, ids: Array) -> Array:
        return sum(self.rows.values(), super().embed(table, ids))


def features(tables: jaxlp.TableSet, batch: Array) -> dict[str, Array]:
    """For each input, a hash of it and the one before. The first has none, so it is padding."""
    ids = batch[:, :-1].astype(jnp.uint32)
    hashes = ids[:, :-1] * np.uint32(2654435761) + ids[:, 1:]
    return {
        name: jnp.pad((hashes % rows).astype(jnp.int32), ((0, 0), (1, 0)), constant_values=-1)
        for name, (rows, _) in tables.shapes.items()
    }


def loss(run: Run, params: Params, rows: dict[str, Array], batch: Array) -> Array:
    return WithRows(run.heads, rows=rows).loss(params, batch)


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=2)
def step(run: Run, tables: jaxlp.TableSet, state: State, batch: Array) -> State:
    """Both parts of the gradient are clipped together, to a norm of 1."""
    ids = features(tables, batch)
    rows = tables.lookup(state.tables, ids)
    dense, sparse = jax.grad(loss, (1, 2))(run, state.params, rows, batch)
    norm = jnp.hypot(optax.tree.norm(dense), tables.gradient_norm(ids, sparse))
    dense, sparse = optax.tree.scale(jnp.minimum(1, 1 / norm), (dense, sparse))
    updates, moments = optax.adam(run.rate).update(dense, state.moments)
    params = optax.apply_updates(state.params, updates)
    return State(params, moments, tables.update(state.tables, ids, sparse))


@functools.partial(jax.jit, static_argnums=(0, 1))
def evaluate(run: Run, tables: jaxlp.TableSet, state: State, batch: Array) -> Array:
    return loss(run, state.params, tables.lookup(state.tables, features(tables, batch)), batch)


def compare(run: Run, params: Params, ids: np.ndarray, rows: int) -> None:
    """Both start as the same function, since the new table starts from zeros."""
    parts = text.hold_out_a_tenth(ids, run.length)
    table = jaxlp.Table(rows, params[TABLE].shape[1], init_std=0)
    optimizer = jaxlp.optim.adam(run.rate, row_wise=True)
    sets = {
        "without": jaxlp.TableSet({}),
        "with bigrams": jaxlp.TableSet(
            {"pair": table}, {"pair": ("pair", None)}, optimizer=optimizer
        ),
    }
    for name, tables in sets.items():
        batches = (text.batches(part, run.batch, run.length) for part in parts)
        print(f"{name:14}{_trained(run, tables, params, *batches)}")


def _trained(
    run: Run,
    tables: jaxlp.TableSet,
    params: Params,
    batches: Iterator[np.ndarray],
    held_out: Iterator[np.ndarray],
) -> str:
    moments = optax.adam(run.rate).init(params)
    state = State(jax.tree.map(jnp.copy, params), moments, tables.init(jax.random.key(0)))
    compiled = step.lower(run, tables, state, next(batches)).compile()

    def advance() -> State:
        nonlocal state
        state = compiled(state, next(batches))
        return state

    for _ in tqdm(range(run.steps), unit="step"):
        jax.block_until_ready(advance())
    losses = (float(evaluate(run, tables, state, next(held_out))) for _ in range(HELD_OUT_BATCHES))
    quality = f"held-out loss {statistics.fmean(losses):.3f}"
    return f"{quality}, {training.cost_of_call(compiled, advance, repeats=9)}"
