"""How the files in this folder were made. They are stored data: never replace them.

It ran on the first build that had `Table`, with jax 0.10.2:

    python -m tests.stored.tables2.make
"""

import pathlib

import jax
import jax.numpy as jnp
import numpy as np

import jaxlp
from tests.stored.tables1.make import flat

FOLDER = pathlib.Path(__file__).parent
ADAM = {"learning_rate": 0.25, "b1": 0.5, "b2": 0.75, "eps": 0.125, "weight_decay": 0.25}
# Each table's rows, dtype and optimizer. All have a width of 2, and "word" is frozen.
SETTINGS = {
    "item": (70, jnp.float16, "adam", ADAM),
    "slow": (5, jnp.float16, "adam", {"learning_rate": 0.125, "eps": 1.0}),
    "tag": (3, jnp.float32, "adagrad", {"learning_rate": 0.25, "initial_accumulator_value": 9.0}),
    "user": (6, jnp.float16, "sgd", {"learning_rate": 0.125}),
    "word": (4, jnp.float16, "sgd", {"learning_rate": 0.0}),
}
FEATURES = {name: (name, None) for name in SETTINGS}
ARRAYS = {name: np.indices((rows, 2)).sum(0) + 3.0 for name, (rows, *_) in SETTINGS.items()}
BATCH = {name: np.int32([0, len(array) - 1, -1, 0]) for name, array in ARRAYS.items()}
GRADIENTS = dict.fromkeys(SETTINGS, np.arange(1, 9, dtype=np.float32).reshape(4, 2))


def table_set():
    shapes = {}
    for name, (rows, dtype, kind, numbers) in SETTINGS.items():
        optimizer = getattr(jaxlp.optim, kind)(**numbers)
        shapes[name] = jaxlp.Table(rows, 2, optimizer=optimizer, dtype=dtype, frozen=name == "word")
    return jaxlp.TableSet(shapes, FEATURES, rounding="nearest")


def step(state, batch, gradients):
    tables = table_set()
    return tables.gradient_norm(batch, gradients), tables.update(state, batch, gradients)


def main():
    jax.config.update("jax_traceback_in_locations_limit", 0)  # No source paths in the bytes.
    _, state = step(table_set().from_arrays(ARRAYS), BATCH, GRADIENTS)
    np.savez_compressed(FOLDER / "state.npz", **flat(state))
    checks = jaxlp.export_checks()
    export = jax.export.export(jax.jit(step), platforms=("cpu", "cuda"), disabled_checks=checks)
    (FOLDER / "step.bin").write_bytes(export(state, BATCH, GRADIENTS).serialize())


if __name__ == "__main__":
    main()
