"""How the files in this folder were made. They are stored data: never replace them.

It ran on the first build that had `TableSet`, with jax 0.10.2:

    python -m tests.stored.tables1.make
"""

import pathlib

import jax
import jax.numpy as jnp
import numpy as np

import jaxlp

FOLDER = pathlib.Path(__file__).parent
SHAPES = {"user": (70, 2), "item": (1500, 2), "tag": (3, 4)}
FEATURES = {"user": ("user", "sum"), "history": ("item", "mean"), "tags": ("tag", "sqrtn")}
OPTIMIZERS = {
    "adam": {"learning_rate": 0.25, "b1": 0.5, "b2": 0.75, "eps": 0.125, "weight_decay": 0.25},
    "adagrad": {"learning_rate": 0.25, "row_wise": True},
}
# No two rows of a table are equal, even in fp16.
ARRAYS = {name: np.indices(shape).sum(0) + 1.0 for name, shape in SHAPES.items()}
BATCH = {
    "user": np.int32([[0, 69], [64, -1]]),
    "history": jaxlp.Bags(np.int32([1499, 0, 1, 0]), np.int32([0, 1, 4]), np.float32([1, 1, 2, 1])),
    "tags": np.int32([[0, 2], [2, 2]]),
}
GRADIENTS = {
    name: np.arange(1, 2 * width + 1, dtype=np.float32).reshape(2, width)
    for name, width in (("user", 2), ("history", 2), ("tags", 4))
}


def table_set(optimizer):
    made = getattr(jaxlp.optim, optimizer)(**OPTIMIZERS[optimizer])
    return jaxlp.TableSet(SHAPES, FEATURES, optimizer=made, dtype=jnp.float16)


def flat(state):
    pairs = jax.tree.leaves_with_path(state)
    return {jax.tree_util.keystr(path, simple=True, separator="."): x for path, x in pairs}


def step(state, batch, gradients):
    tables = table_set("adam")
    return tables.lookup(state, batch), tables.update(state, batch, gradients)


def overwrite(table, rows, values):
    return jaxlp.set_rows(table, rows, values)


def export(function, platforms, *arguments):
    checks = jaxlp.export_checks()
    exported = jax.export.export(jax.jit(function), platforms=platforms, disabled_checks=checks)
    (FOLDER / f"{function.__name__}.bin").write_bytes(exported(*arguments).serialize())


def main():
    jax.config.update("jax_traceback_in_locations_limit", 0)  # No source paths in the bytes.
    for optimizer in OPTIMIZERS:
        tables = table_set(optimizer)
        state = tables.update(tables.from_arrays(ARRAYS), BATCH, GRADIENTS)
        np.savez_compressed(FOLDER / f"{optimizer}.npz", **flat(state))
    export(step, ("cpu", "cuda"), table_set("adam").from_arrays(ARRAYS), BATCH, GRADIENTS)
    export(
        overwrite,
        ("cpu",),
        np.zeros((3, 2), np.float32),
        np.int32([0, 0]),
        np.eye(2, dtype=np.float32),
    )


if __name__ == "__main__":
    main()
