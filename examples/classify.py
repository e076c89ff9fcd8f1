"""Tells which standard-library package a docstring comes from, by its bag of n-grams.

Each step touches only the rows it uses. The table is f32, bf16, or bf16 with stochastic rounding.
"""

import argparse
import ast
import functools
import itertools
import pathlib
import sysconfig
import zlib
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxlp
from examples import text, training

PACKAGES = (
    "asyncio",
    "email",
    "http",
    "importlib",
    "logging",
    "multiprocessing",
    "unittest",
    "urllib",
    "xml",
)
ROWS, WIDTH, LENGTH, BATCH, RATE = 2**20, 16, 96, 32, 0.02


class Model(NamedTuple):
    table: Array
    squares: Array  # Adagrad's sum of squared gradients: one number a row.
    head: Array


def n_grams(document: str) -> list[int]:
    """Hashed words and pairs of words, padded with -1."""
    words = text.words(document.lower())[: LENGTH // 2]
    ids = [
        zlib.crc32(gram.encode()) % ROWS
        for gram in (*words, *map(" ".join, itertools.pairwise(words)))
    ]
    return ids + [-1] * (LENGTH - len(ids))


def load() -> tuple[np.ndarray, np.ndarray]:
    """Each distinct docstring's ids and its package, shuffled."""
    labels = {}
    for label, package in enumerate(PACKAGES):
        for path in sorted(pathlib.Path(sysconfig.get_path("stdlib"), package).rglob("*.py")):
            if "test" in path.parent.parts[-2:]:
                continue
            for node in ast.walk(ast.parse(path.read_bytes())):
                if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
                    labels[ast.get_docstring(node) or ""] = label
    labels.pop("", None)
    order = np.random.default_rng(0).permutation(len(labels))
    return np.array([*map(n_grams, labels)], np.int32)[order], np.array(
        [*labels.values()], np.int32
    )[order]


def logits(table: Array, head: Array, ids: Array) -> Array:
    return jaxlp.embedding_bag(table, ids, mode="mean", padding_idx=-1, dtype=jnp.float32) @ head


@functools.partial(jax.jit, donate_argnums=0)
def step(model: Model, ids: Array, labels: Array, key: Array | None) -> Model:
    rows, values, local_ids = jaxlp.take_rows(model.table, ids, dtype=jnp.float32, padding_idx=-1)

    def loss(values: Array, head: Array) -> Array:
        return jaxlp.cross_entropy(logits(values, head, local_ids), labels)

    d_values, d_head = jax.grad(loss, (0, 1))(values, model.head)
    squares = jaxlp.add_rows(model.squares, rows, (d_values**2).mean(-1, keepdims=True))
    updates = (
        -RATE * d_values * jax.lax.rsqrt(jaxlp.embedding(squares, rows, padding_idx=ROWS) + 1e-12)
    )
    return Model(
        jaxlp.add_rows(model.table, rows, updates, key=key), squares, model.head - 10 * d_head
    )


def held_out_accuracy(
    ids: np.ndarray, labels: np.ndarray, dtype: Any, stochastic: bool, epochs: int
) -> float:
    held = len(ids) // 4
    keys = jax.random.split(jax.random.key(0))
    model = Model(
        (0.01 * jax.random.normal(keys[0], (ROWS, WIDTH))).astype(dtype),
        jnp.zeros((ROWS, 1)),
        jax.random.normal(keys[1], (WIDTH, len(PACKAGES))),
    )
    starts = epochs * list(range(held, len(ids) - BATCH, BATCH))
    for number, start in enumerate(starts):
        batch = slice(start, start + BATCH)
        model = step(
            model, ids[batch], labels[batch], jax.random.key(number) if stochastic else None
        )
    return float(
        (
            logits(model.table, model.head, jnp.asarray(ids[:held])).argmax(-1) == labels[:held]
        ).mean()
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=training.positive, default=10)
    epochs = parser.parse_args().epochs
    ids, labels = load()
    print(
        f"{len(ids)} docstrings; the largest package has {np.bincount(labels).max() / len(ids):.1%}"
    )
    for name, dtype, stochastic in (
        ("f32", jnp.float32, False),
        ("bf16", jnp.bfloat16, False),
        ("bf16, stochastic", jnp.bfloat16, True),
    ):
        accuracy = held_out_accuracy(ids, labels, dtype, stochastic, epochs)
        print(f"{name:18}{accuracy:.1%} held-out accuracy")


if __name__ == "__main__":
    main()
