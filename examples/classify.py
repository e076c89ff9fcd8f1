"""Tells which standard-library package a docstring comes from, by its words and its subject's name.

Three features read two tables of a `TableSet`, and each step touches only the rows that it uses.
The tables are f32, or bf16 with either way of rounding. The last are then served in int8.
"""

import argparse
import ast
import functools
import itertools
import pathlib
import re
import sysconfig
import zlib
from collections.abc import Iterable, Mapping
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
ROWS, LENGTH, BATCH = 2**20, 48, 32
SHAPES = {"words": (ROWS, 16), "pairs": (ROWS, 8)}
FEATURES = {"text": ("words", "mean"), "name": ("words", "sqrtn"), "phrases": ("pairs", "mean")}

Batch = dict[str, np.ndarray]


class Model(NamedTuple):
    state: Any  # The tables and their optimizer's moments.
    heads: dict[str, Array]


def hashed(terms: Iterable[str]) -> list[int]:
    """The ids of the first terms, padded with -1."""
    ids = [zlib.crc32(term.encode()) % ROWS for term in itertools.islice(terms, LENGTH)]
    return ids + [-1] * (LENGTH - len(ids))


def features(name: str, docstring: str) -> dict[str, list[int]]:
    words = text.words(docstring.lower())
    return {
        "text": hashed(words),
        "name": hashed(word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+", name)),
        "phrases": hashed(map(" ".join, itertools.pairwise(words))),
    }


def load() -> tuple[Batch, np.ndarray]:
    """Each distinct docstring's features and its package, shuffled."""
    found = {}
    for label, package in enumerate(PACKAGES):
        for path in sorted(pathlib.Path(sysconfig.get_path("stdlib"), package).rglob("*.py")):
            if "test" in path.parent.parts[-2:]:
                continue
            for node in ast.walk(ast.parse(path.read_bytes())):
                if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
                    found[ast.get_docstring(node) or ""] = node.name, label
    found.pop("", None)
    examples = [features(name, docstring) for docstring, (name, _) in found.items()]
    labels = np.array([label for _, label in found.values()], np.int32)
    order = np.random.default_rng(0).permutation(len(labels))
    ids = {name: np.array([x[name] for x in examples], np.int32) for name in FEATURES}
    return part(ids, order), labels[order]


def part(ids: Batch, examples: slice | np.ndarray) -> Batch:
    return {name: x[examples] for name, x in ids.items()}


def logits(pooled: dict[str, Array], heads: dict[str, Array]) -> Array:
    return jnp.stack([pooled[name] @ heads[name] for name in FEATURES]).sum(0)


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def step(tables: jaxlp.TableSet, model: Model, batch: Batch, labels: Array) -> Model:
    def loss(pooled: dict[str, Array], heads: dict[str, Array]) -> Array:
        return jaxlp.cross_entropy(logits(pooled, heads), labels)

    pooled = tables.lookup(model.state, batch, dtype=jnp.float32)
    d_pooled, d_heads = jax.grad(loss, (0, 1))(pooled, model.heads)
    heads = jax.tree.map(lambda head, gradient: head - gradient, model.heads, d_heads)
    return Model(tables.update(model.state, batch, d_pooled), heads)


def train(
    ids: Batch, labels: np.ndarray, dtype: Any, stochastic: bool, epochs: int
) -> tuple[dict[str, Array], dict[str, Array]]:
    """The tables and the heads. The first quarter of the examples is held out."""
    optimizer = jaxlp.optim.adagrad(0.02, row_wise=True)
    rounding = "stochastic" if stochastic else "nearest"
    tables = jaxlp.TableSet(SHAPES, FEATURES, optimizer=optimizer, dtype=dtype, rounding=rounding)
    rng = np.random.default_rng(0)
    # Words that training never meets keep their first rows, so those start small.
    arrays = {name: 0.01 * rng.standard_normal(shape, np.float32) for name, shape in SHAPES.items()}
    heads = {
        name: jnp.asarray(rng.standard_normal((SHAPES[table][1], len(PACKAGES)), np.float32))
        for name, (table, _) in FEATURES.items()
    }
    model = Model(tables.from_arrays(arrays), heads)

    for start in epochs * list(range(len(labels) // 4, len(labels) - BATCH, BATCH)):
        examples = slice(start, start + BATCH)
        model = step(tables, model, part(ids, examples), labels[examples])
    return tables.to_arrays(model.state), model.heads


def held_out_accuracy(
    tables: Mapping[str, Array | jaxlp.Quantized],
    heads: dict[str, Array],
    ids: Batch,
    labels: np.ndarray,
) -> float:
    held = slice(len(labels) // 4)
    pooled = {
        name: jaxlp.embedding_bag(
            tables[table], ids[name][held], mode=mode, padding_idx=-1, dtype=jnp.float32
        )
        for name, (table, mode) in FEATURES.items()
    }
    return float((logits(pooled, heads).argmax(-1) == labels[held]).mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=training.positive, default=10)
    epochs = parser.parse_args().epochs
    ids, labels = load()
    largest = np.bincount(labels).max() / len(labels)
    print(f"{len(labels)} docstrings; the largest package has {largest:.1%}")

    def report(name: str, tables: Mapping[str, Any], heads: dict[str, Array]) -> None:
        accuracy = held_out_accuracy(tables, heads, ids, labels)
        mebibytes = sum(table.nbytes for table in tables.values()) / 2**20
        print(f"{name:18}{accuracy:.1%} held-out accuracy, {mebibytes:.0f} MiB of tables")

    for name, dtype, stochastic in (
        ("f32", jnp.float32, False),
        ("bf16, nearest", jnp.bfloat16, False),
        ("bf16, stochastic", jnp.bfloat16, True),
    ):
        tables, heads = train(ids, labels, dtype, stochastic, epochs)
        report(name, tables, heads)
    served = {name: jaxlp.quantize(table, jnp.int8) for name, table in tables.items()}
    report("served in int8", served, heads)


if __name__ == "__main__":
    main()
