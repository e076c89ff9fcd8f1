"""How the exported functions in this folder were made. They are stored data: never replace them.

It ran on a build of commit b60b3d1, with jax 0.10.2 and flatbuffers:

    PYTHONPATH=THAT_CHECKOUT python tests/stored/version1/make.py
"""

import pathlib

import jax
import jax.numpy as jnp

import jaxlp

LOSS_OPTIONS = {"label_smoothing": 0.1, "softcap": 5.0, "logit_scale": 0.5, "num_classes": 37}
PADDING = -1


def loss(logits, labels, class_weights):
    return jaxlp.cross_entropy(logits, labels, class_weights=class_weights, **LOSS_OPTIONS)


def loss_tangent(logits, tangent, labels, class_weights):
    return jax.jvp(lambda x: loss(x, labels, class_weights), (logits,), (tangent,))


def loss_with_aux(logits, labels):
    return jaxlp.cross_entropy(logits, labels, reduction="none", return_aux=True)


def linear_loss(hidden, head, bias, labels):
    def value(hidden, head, bias):
        return jaxlp.linear_cross_entropy(hidden, head, labels, bias=bias)

    return jax.value_and_grad(value, (0, 1, 2))(hidden, head, bias)


def lookup(table, ids, cotangent):
    rows, pull = jax.vjp(lambda t: jaxlp.embedding(t, ids, padding_idx=PADDING), table)
    return rows, *pull(cotangent)


def bags(table, weights, ids, offsets, cotangent):
    def pool(table, weights):
        return jaxlp.embedding_bag(table, ids, offsets, weights=weights, padding_idx=PADDING)

    pooled, pull = jax.vjp(pool, table, weights)
    return pooled, *pull(cotangent)


def take_rows(table, ids):
    return jaxlp.take_rows(table, ids, padding_idx=PADDING)


def add_rows(table, rows, updates, seed):
    plain = jaxlp.add_rows(table, rows, updates)
    return plain, jaxlp.add_rows(table, rows, updates, key=jax.random.key(seed))


def types(*descriptions):
    """From texts like "float32: n, 8", in which a name is a symbolic size."""
    scope = jax.export.SymbolicScope()
    pairs = (description.split(":") for description in descriptions)
    return [
        jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape, scope=scope), jnp.dtype(dtype))
        for dtype, shape in pairs
    ]


FUNCTIONS = {
    loss: types("float32: 6, 40", "int32: 6", "float32: 37"),
    loss_tangent: types("float32: 6, 40", "float32: 6, 40", "int32: 6", "float32: 37"),
    loss_with_aux: types("bfloat16: n, v", "int32: n"),
    linear_loss: types("bfloat16: 6, 16", "float32: 40, 16", "float32: 40", "int32: 6"),
    lookup: types("float16: v, d", "int32: n", "float16: n, d"),
    bags: types("float32: 20, 8", "float32: 100", "int32: 100", "int32: 5", "float32: 4, 8"),
    take_rows: types("float32: 20, 8", "int32: 6"),
    add_rows: types("bfloat16: 4, 512", "int32: 4", "float32: 4, 512", "uint32:"),
}


def main():
    jax.config.update("jax_traceback_in_locations_limit", 0)  # No source paths in the bytes.
    for function, arguments in FUNCTIONS.items():
        exported = jax.export.export(
            jax.jit(function), platforms=("cpu", "cuda"), disabled_checks=jaxlp.export_checks()
        )(*arguments)
        data = exported.serialize(vjp_order=1 if function is loss else 0)
        pathlib.Path(__file__).with_name(f"{function.__name__}.bin").write_bytes(data)


if __name__ == "__main__":
    main()
