"""How the exported functions in this folder were made. They are stored data: never replace them.

It ran on the first build of jaxlp 0.3.0, with jax 0.10.2 and flatbuffers:

    python -m tests.stored.version2.make
"""

import functools
import pathlib

import jax
import numpy as np

import jaxlp

FOLDER = pathlib.Path(__file__).parent
LABELS = np.int32([0, 36, -100])
IDS = np.int32([[3, 3], [0, 36], [5, -100]])
BAGS = {"ids": np.int32([2, 0, 0, -1, 1]), "offsets": np.int32([0, 2, 2, 5]), "padding_idx": -1}
SHAPE = (3, 40)  # Of both arguments of each function.


def loss(api, x, y):
    options = {"label_smoothing": 0.1, "z_loss": 0.01, "softcap": 5.0, "temperature": 0.5}
    return api.cross_entropy(x, LABELS, num_classes=37, **options)


def post_training(api, x, y):
    student = jaxlp.Logits(x, num_classes=37)
    teacher = jaxlp.Logits(y, num_classes=37, softcap=2.0)
    found = api.log_probs(student, IDS)
    total = found.entropy.sum() - found.values.sum() - api.top_k(student, 3)[0].sum()
    return total + api.cross_entropy(student, y * y) + api.divergence(student, teacher, beta=0.25)


def bags(api, x, y):
    pooled = api.embedding_bag(x, **BAGS, mode="sqrtn", weights=1 + y[0, :5] ** 2)
    pooled += api.embedding_bag(y, **BAGS, mode="max") + api.embedding(y, [2, 0, 1], max_norm=2.0)
    pooled += api.embedding_bag(jax.lax.stop_gradient(x), **BAGS, max_norm=2.0)
    return (pooled**2).sum()


def derivatives(function, api, x, y):
    step = jax.value_and_grad(functools.partial(function, api), (0, 1))
    _, slope = jax.jvp(functools.partial(function, api), (x, y), (x, y))
    second = jax.jvp(step, (x, y), (x, y))[1] if function is loss else None
    return step(x, y), slope, second


FUNCTIONS = (loss, post_training, bags)


def main():
    jax.config.update("jax_traceback_in_locations_limit", 0)  # No source paths in the bytes.
    type_ = jax.ShapeDtypeStruct(SHAPE, np.float32)
    for function in FUNCTIONS:
        jitted = jax.jit(functools.partial(derivatives, function, jaxlp))
        checks = jaxlp.export_checks()
        export = jax.export.export(jitted, platforms=("cpu", "cuda"), disabled_checks=checks)
        (FOLDER / f"{function.__name__}.bin").write_bytes(export(type_, type_).serialize())


if __name__ == "__main__":
    main()
