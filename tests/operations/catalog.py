"""Every operation that has derivatives. The suites of transformations and tools run on these."""

import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized

import jaxlp
from tests import oracle, quantized_oracle, sample_oracle, support, table_oracle
from tests.support import F32

OPTIONS = {"label_smoothing": 0.1, "z_loss": 0.01, "softcap": 3.0, "logit_scale": 0.8}
LOOKUP = {"padding_idx": -1, "max_norm": 1.5}


@dataclasses.dataclass(frozen=True)
class Operation:
    """Each function takes the arguments by name, and returns one array.

    Attributes:
      function: takes `jaxlp` or `jaxlp.reference` first.
      exact: in NumPy, for complex numbers too.
      draw: small random arguments, from a test case.
      moving: the arguments to differentiate.
      kernels: the custom calls of its value.
      shapes: of the arguments, with symbolic sizes.
      allowance: for gradients, from tests/allowances.py.
      higher_allowance: the same for whole Hessians.
      takes_turns: it shares its rules with several others, and is slow to compile.
    """

    function: Callable
    exact: Callable
    draw: Callable
    moving: tuple
    kernels: set
    shapes: dict
    allowance: str | None = None
    higher_allowance: str = "f32 higher derivative"
    takes_turns: bool = False


def _positive(case, shape):
    return 1 + case.rng.random(shape, F32)


def _draw_targets(case, tokens, classes):
    labels = case.integers(tokens, classes)
    labels[case.rng.integers(tokens)] = -100
    weights, class_weights = _positive(case, tokens), _positive(case, classes)
    return {"labels": labels, "weights": weights, "class_weights": class_weights}


def _linear(tokens, depth, classes, reduction):
    def draw(case):
        shapes = {"hidden": (tokens, depth), "head": (classes, depth), "bias": classes}
        point = {name: case.normal(shape) for name, shape in shapes.items()}
        return point | _draw_targets(case, tokens, classes)

    def exact(hidden, head, **x):
        return oracle.LinearCrossEntropy(oracle.f64(hidden), head, **x, **options).loss

    options = {"reduction": reduction, **OPTIONS}
    return Operation(
        lambda api, **x: api.linear_cross_entropy(**x, chunk_size=2, **options),
        exact,
        draw,
        ("hidden", "head", "bias", "weights"),
        {"softmax", *support.product_kernels()},
        {"hidden": "n, d", "head": "v, d", "bias": "v", **_TARGET_SHAPES},
    )


def _bags(ragged, mode):
    def draw(case):
        shape = (2, 6) if ragged else (3, 4)
        x = {"table": case.normal((5, 3)), "ids": case.integers(shape, 6) - 1}
        if mode != "max":
            x["weights"] = _positive(case, shape)
        if ragged:
            steps = [[1, *case.rng.permutation(lengths)] for lengths in ([0, 5], [2, 2])]
            x["offsets"] = np.cumsum(steps, -1, dtype=np.int32)
        return x

    def exact(table, ids, weights=None, offsets=None):
        pooled = oracle.Bags(table, ids, oracle.bounds_of(ids, offsets), weights, **options).pooled
        return pooled.reshape(2, 2, -1) if ragged else pooled

    options = {"mode": mode, "padding_idx": -1}
    return Operation(
        lambda api, **x: api.embedding_bag(**x, **options),
        exact,
        draw,
        ("table",) if mode == "max" else ("table", "weights"),
        {"max_rows" if mode == "max" else "pool_rows"},
        {"table": "v, d", "ids": "m, n", "weights": "m, n", "offsets": "m, b + 1"},
        "weights of a mean" if mode in ("mean", "sqrtn") else None,
    )


def _side(x, prefix="", **options):
    """A `Logits`, and the same in NumPy."""
    if prefix + "head" not in x:
        return jaxlp.Logits(x[prefix + "logits"], **options), lambda: x[prefix + "logits"]
    hidden, head = x[prefix + "hidden"], x[prefix + "head"]
    logits = jaxlp.Logits(hidden, head, chunk_size=2, **options)
    return logits, lambda: oracle.f64(hidden) @ oracle.f64(head).T


def _soft_targets(api, x):
    logits, exact = _side(x, softcap=3.0)
    options = {"label_smoothing": x.get("smoothing", 0.1), "z_loss": 0.01, "mask": x["mask"]}
    if api:
        return api.cross_entropy(logits, x["targets"], **options)
    return oracle.CrossEntropy(exact(), x["targets"], softcap=3.0, **options).loss


def _log_probs(api, x):
    logits, exact = _side(x, logit_scale=0.8)
    if api:
        found = api.log_probs(logits, x["ids"], temperature=x["temperature"])
    else:
        found = oracle.LogProbs(exact(), x["ids"], temperature=x["temperature"], logit_scale=0.8)
    return (found.entropy + found.lse).reshape(-1, 1) - found.values


def _divergence(api, x):
    student, exact = _side(x, softcap=3.0)
    classes = x["head"].shape[0] if "head" in x else x["logits"].shape[-1]
    teacher, other_exact = _side(x, "other_", num_classes=classes)
    temperature = x.get("temperature", 1.0)
    if api:
        return api.divergence(student, teacher, beta=0.3, temperature=temperature)
    student = oracle.Softmax(exact(), softcap=3.0, temperature=temperature)
    teacher = oracle.Softmax(other_exact(), num_classes=classes, temperature=temperature)
    return oracle.Divergence(student, teacher, beta=0.3).loss


def _top_k(api, x):
    logits, exact = _side(x)
    options = {"k": 2, "temperature": x.get("temperature", 1.0)}
    values, _ = api.top_k(logits, **options) if api else oracle.top_k(exact(), **options)
    return -values


def _masked_take(classes):
    """Some logits, beside the total of those that a mask leaves. `debug_infs` needs them finite."""

    def function(api, x):
        logits, exact = _side(x, softcap=3.0)
        ids, excluded = x["ids"], x["labels"][:, None]
        if api:
            logits = dataclasses.replace(logits, excluded=excluded)
            return jnp.exp(logits.take(ids)) + api.log_probs(logits).lse[:, None]
        z = sample_oracle.masked(3 * np.tanh(oracle.f64(exact()) / 3), excluded=excluded)
        return np.exp(np.take_along_axis(z, ids, -1)) + oracle.Softmax(z).lse[:, None]

    def draw(case):
        x = {"hidden": case.normal((3, 2)), "head": case.normal((classes, 2))}
        labels = case.rng.permutation(np.int32([-1, 0, 0]))
        return x | {"ids": 1 + case.integers((3, 2), classes - 1), "labels": labels}

    operation = _post_training(classes, function, {"mask", "dot_rows"}, "hidden", "head")
    return dataclasses.replace(operation, draw=draw)


def _draw_quantized(case, rows):
    matrix = quantized_oracle.draw(case, (rows, 2), quantized_oracle.INT4, (rows, 1), (1, 2))
    return vars(matrix)


_QUANTIZED_SHAPES = {"values": "v, 2", "scales": "v, 1", "zero_points": "1, 2"}


def _quantized_head(classes):
    """With a low rank."""

    def function(api, hidden, u, b, labels, **head):
        logits = jaxlp.Logits(hidden, jaxlp.Quantized(**head), low_rank=(u, b), chunk_size=2)
        return api.cross_entropy(logits, labels)

    def exact(hidden, u, b, labels, **head):
        z = oracle.f64(hidden) @ quantized_oracle.exact(jaxlp.Quantized(**head)).T
        return oracle.CrossEntropy(z + oracle.f64(u) @ oracle.f64(b).T, labels).loss

    def draw(case):
        shapes = {"hidden": (3, 2), "u": (3, 1), "b": (classes, 1)}
        x = {name: case.normal(shape) for name, shape in shapes.items()}
        return x | _draw_quantized(case, classes) | {"labels": case.integers(3, classes)}

    shapes = {"hidden": "n, 2", "u": "n, r", "b": "v, r", "labels": "n", **_QUANTIZED_SHAPES}
    kernels = {"softmax", *support.product_kernels()}
    allowance = "f32 gradient that changes sign"
    return Operation(
        function, exact, draw, ("hidden", "u", "b"), kernels, shapes, allowance, takes_turns=True
    )


def _quantized_bags():
    def function(api, ids, weights, **table):
        return api.embedding_bag(jaxlp.Quantized(**table), ids, weights=weights, padding_idx=-1)

    def exact(ids, weights, **table):
        table = quantized_oracle.exact(jaxlp.Quantized(**table))
        return oracle.Bags(table, ids, oracle.bounds_of(ids, None), weights, padding_idx=-1).pooled

    def draw(case):
        bags = {"weights": _positive(case, (3, 2)), "ids": case.integers((3, 2), 6) - 1}
        return bags | _draw_quantized(case, 5)

    shapes = {"ids": "m, n", "weights": "m, n", **_QUANTIZED_SHAPES}
    return Operation(function, exact, draw, ("weights",), {"pool_rows"}, shapes, takes_turns=True)


def _own_loss(api, x):
    """A focal loss, and a term with a scale that the function closes over."""
    logits, exact = _side(x, softcap=3.0)
    if api:

        def loss(z, label, factor):
            nll = api.cross_entropy(z, label)
            spread = jax.nn.softplus(x["smoothing"].astype(z.dtype) * z).mean()
            return factor.astype(z.dtype) * jnp.expm1(-nll) ** 2 * nll + spread

        options = {"mask": x["mask"], "reduction": "mean" if "head" in x else "none"}
        return api.map_logits(loss, logits, x["labels"], x["temperature"], **options)
    nll = oracle.CrossEntropy(exact(), x["labels"], softcap=3.0, reduction="none").loss
    z = 3 * np.tanh(oracle.f64(exact()) / 3)
    spread = np.log1p(np.exp(x["smoothing"] * z)).mean(-1)
    losses = (x["temperature"] * np.expm1(-nll) ** 2 * nll + spread) * x["mask"]
    return losses.sum() / x["mask"].sum() if "head" in x else losses


def _fisher_product(api, x):
    """The logarithm of the tangent's quadratic form, which is then as large as a loss."""
    names = ("hidden", "head") if "head" in x else ("logits",)
    tangent = [x["d_" + name] for name in names]
    options = {"temperature": x["temperature"], "mask": x["mask"]}
    if api:
        sides = (jaxlp.Logits(*a, chunk_size=2) for a in ([x[n] for n in names], tangent))
        found = jax.tree.leaves(api.fisher_product(*sides, **options))
    elif "head" in x:
        point = x["hidden"], x["head"], 0
        found = oracle.linear_fisher_product(point, (*tangent, 0), **options)[:2]
    else:
        found = [oracle.fisher_product(x["logits"], *tangent, **options)]
    form = functools.reduce(
        operator.add, ((a * b).sum() for a, b in zip(found, tangent, strict=True))
    )
    return jnp.log1p(form.astype(x["temperature"].dtype)) if api else np.log1p(form)


def _post_training(classes, function, kernels, *names, constant=()):
    """`function` takes the API, or None for the oracle, and the arguments with these names."""
    shapes = _shapes_of_logits(classes)

    def draw(case):
        x = {name: case.normal(shape) for name, (shape, _) in shapes.items()}
        x |= {name: _positive(case, x[name].shape) for name in ("targets", "temperature")}
        x |= {
            "smoothing": x["temperature"][0] / 4,
            "mask": case.rng.permutation(np.int32([0, 1, 1])),
        }
        x["ids"] = case.integers((3, 2), classes)
        x["ids"][case.rng.integers(3)] = -100
        if "labels" in constant:
            x["labels"] = case.integers(3, classes)
        x |= {name: case.normal(x[name[2:]].shape) for name in names if name.startswith("d_")}
        return {name: np.asarray(x[name]) for name in (*names, *constant)}

    return Operation(
        lambda api, **x: function(api, x),
        lambda **x: function(None, x),
        draw,
        names,
        kernels | (support.product_kernels() if "head" in names else set()),
        {"labels": "n"}
        | {d + name: each for d in ("", "d_") for name, (_, each) in shapes.items()},
        "f32 gradient that changes sign",
        takes_turns=True,
    )


def _shapes_of_logits(classes):
    """Each argument's shape, and the same with symbolic sizes."""
    padded = classes + 1
    return {
        "logits": ((3, classes), f"n, {classes}"),
        "hidden": ((3, 2), "n, d"),
        "head": ((classes, 2), f"{classes}, d"),
        "other_logits": ((3, padded), f"n, {padded}"),
        "other_hidden": ((3, 1), "n, e"),
        "other_head": ((padded, 1), f"{padded}, e"),
        "targets": ((3, classes), f"n, {classes}"),
        "ids": ((3, 2), "n, m"),
        "temperature": (3, "n"),
        "mask": (3, "n"),
        "smoothing": ((), ""),
    }


def _taken(api, table, ids):
    _, values, local_ids = api.take_rows(table, ids, padding_idx=-1)
    return api.embedding(values, local_ids, padding_idx=-1)


def _looked_up(table, ids):
    return np.where(ids[:, None] < 0, 0, table[ids])


def _with_rows_set(table, rows, values):
    stored = dict(zip(rows, values, strict=True))
    return np.array([stored.get(number, row) for number, row in enumerate(table)])


def _draw_lookup(case):
    return {"table": case.normal((4, 3)), "ids": case.integers(7, 5) - 1}


FEATURES = {"fixed": ("t", "sum"), "ragged": ("t", "sum")}
ADAGRAD = {"learning_rate": 0.5, "eps": 1.0, "row_wise": True, "weight_decay": 0.5}


def _table_set(api, table):
    optimizer = jaxlp.optim.adagrad(**ADAGRAD)
    tables = api.TableSet({"t": (3, 2)}, FEATURES, optimizer=optimizer, dtype=table.dtype)
    return tables, tables.from_arrays({"t": table})


def _two_features(lookup, ids, offsets, weights):
    pooled = lookup({"fixed": ids, "ragged": jaxlp.Bags(ids, offsets, weights)})
    return pooled["fixed"] + pooled["ragged"].sum(1)


def _set_lookup(api, table, **x):
    tables, state = _table_set(api, table)
    return _two_features(functools.partial(tables.lookup, state), **x)


def _exact_set_lookup(table, **x):
    return _two_features(table_oracle.Tables({"t": table}, FEATURES).lookup, **x)


def _set_update(api, table, ids, gradients):
    tables, state = _table_set(api, table)
    return tables.to_arrays(tables.update(state, {"fixed": ids}, {"fixed": gradients}))["t"]


def _set_norm(api, ids, weights, gradients):
    tables = api.TableSet({"t": (3, 2)}, optimizer=jaxlp.optim.sgd(1))
    return tables.gradient_norm({"t": jaxlp.Bags(ids, None, weights)}, {"t": gradients})


def _exact_set_norm(ids, weights, gradients):
    tables = table_oracle.Tables({"t": np.zeros((3, 2))}, {"t": ("t", "sum")})
    return tables.gradient_norm({"t": jaxlp.Bags(ids, None, weights)}, {"t": gradients})


def _exact_set_update(table, ids, gradients):
    tables = table_oracle.Tables({"t": table}, FEATURES, "adagrad", **ADAGRAD)
    return tables.update({"fixed": ids}, {"fixed": gradients})["t"]


def _draw_set(case):
    return {"table": case.normal((3, 2)), "ids": case.integers((2, 3), 4) - 1}


_TARGET_SHAPES = {"labels": "n", "weights": "n", "class_weights": "v"}
# Only the CPU has it. A GPU and its emulator leave `set_rows` to XLA.
_ON_CPU_KERNELS = jax.default_backend() == "cpu" and not support.ON_EMULATOR
_SET_KERNELS = {"set_rows"} if _ON_CPU_KERNELS else set()


def of_logits(classes):
    """The functions of logits, with about this many classes."""
    build = functools.partial(_post_training, classes)
    head = "hidden", "head"
    own = "smoothing", "temperature"
    fisher = {"softmax", "softmax_curvature"}
    return {
        "cross_entropy": Operation(
            lambda api, **x: api.cross_entropy(**x, **OPTIONS),
            lambda **x: oracle.CrossEntropy(**x, **OPTIONS).loss,
            lambda case: {
                "logits": case.normal((4, classes + 2)),
                **_draw_targets(case, 4, classes + 2),
            },
            ("logits", "weights"),
            {"softmax"},
            {"logits": "n, v", **_TARGET_SHAPES},
        ),
        # Its gradients are smaller than its logits, and the next one's are larger.
        "linear_loss": _linear(7, 2, classes + 2, "mean"),
        "linear_loss_of_few_tokens": _linear(3, 4, classes, "sum"),
        "linear_loss_per_token": _linear(5, 2, classes + 1, "none"),
        "soft_targets": build(
            _soft_targets, {"softmax"}, "logits", "targets", "smoothing", constant=["mask"]
        ),
        "head_soft_targets": build(_soft_targets, {"softmax"}, *head, "targets", constant=["mask"]),
        "log_probs": build(_log_probs, {"softmax"}, "logits", "temperature", constant=["ids"]),
        "head_log_probs": build(_log_probs, {"softmax"}, *head, "temperature", constant=["ids"]),
        "divergence": dataclasses.replace(
            build(_divergence, {"divergence"}, "logits", "other_logits", "temperature"),
            higher_allowance="f32 higher derivative of a divergence",
        ),
        "head_divergence": build(_divergence, {"divergence"}, *head, "other_hidden", "other_head"),
        "top_k": build(_top_k, {"top_k"}, "logits", "temperature"),
        "head_top_k": build(_top_k, {"top_k"}, *head),
        "head_masked_take": _masked_take(classes),
        "own_loss": build(_own_loss, {"softmax"}, "logits", *own, constant=["labels", "mask"]),
        "head_own_loss": build(_own_loss, {"softmax"}, *head, *own, constant=["labels", "mask"]),
        "fisher_product": build(
            _fisher_product, fisher, "logits", "d_logits", "temperature", constant=["mask"]
        ),
        "head_fisher_product": build(
            _fisher_product, fisher, *head, "d_hidden", "d_head", constant=["temperature", "mask"]
        ),
    }


OPERATIONS = {
    **of_logits(classes=3),
    "embedding": Operation(
        lambda api, **x: api.embedding(**x, **LOOKUP),
        lambda table, ids: oracle.Bags(table, ids, [(i, i + 1) for i in range(7)], **LOOKUP).pooled,
        _draw_lookup,
        ("table",),
        {"gather"},
        {"table": "v, d", "ids": "n"},
        "across a limited row",
    ),
    "bags": _bags(ragged=False, mode="sum"),
    "ragged_bags": _bags(ragged=True, mode="sqrtn"),
    "max_bags": _bags(ragged=False, mode="max"),
    "quantized_bags": _quantized_bags(),
    "quantized_head": _quantized_head(classes=3),
    "take_rows": Operation(
        _taken, _looked_up, _draw_lookup, ("table",), {"gather"}, {"table": "v, d", "ids": "n"}
    ),
    "add_rows": Operation(
        lambda api, **x: api.add_rows(**x),
        lambda table, rows, updates: table + (np.arange(4)[:, None] == rows) @ updates,
        lambda case: {
            "table": case.normal((4, 2)),
            "rows": case.integers(5, 6) - 1,
            "updates": case.normal((5, 2)),
        },
        ("table", "updates"),
        {"add_rows"},
        {"table": "v, d", "rows": "n", "updates": "n, d"},
    ),
    "set_rows": Operation(
        lambda api, **x: api.set_rows(**x),
        _with_rows_set,
        lambda case: {
            "table": case.normal((4, 2)),
            "rows": case.integers(5, 6) - 1,
            "values": case.normal((5, 2)),
        },
        ("table", "values"),
        _SET_KERNELS,
        {"table": "v, d", "rows": "n", "values": "n, d"},
    ),
    "table_set_lookup": Operation(
        _set_lookup,
        _exact_set_lookup,
        lambda case: {
            **_draw_set(case),
            "offsets": case.integers((2, 2), 2) + np.int32([0, 2]),
            "weights": _positive(case, (2, 3)),
        },
        ("table", "weights"),
        {"pool_rows"},
        {"table": "3, 2", "ids": "b, n", "offsets": "b, k + 1", "weights": "b, n"},
    ),
    "table_set_update": Operation(
        _set_update,
        _exact_set_update,
        lambda case: {**_draw_set(case), "gradients": _positive(case, (2, 2))},
        ("table", "gradients"),
        {"step_rows"},
        {"table": "3, 2", "ids": "b, n", "gradients": "b, 2"},
    ),
    "table_set_gradient_norm": Operation(
        _set_norm,
        _exact_set_norm,
        lambda case: {
            "ids": _draw_set(case)["ids"],
            "weights": _positive(case, (2, 3)),
            "gradients": _positive(case, (2, 2)),
        },
        ("weights", "gradients"),
        {"row_squares"},
        {"ids": "b, n", "weights": "b, n", "gradients": "b, 2"},
    ),
}


def for_each_operation(*cases, turns=None):
    """Parameterizes a test over `(operation, case)`, or over the operations alone.

    Operations that take turns get only that many of the cases each, and all of them between them.
    """
    if not cases:
        return parameterized.named_parameters(*OPERATIONS.items())
    wheel = itertools.cycle(cases)
    return parameterized.named_parameters(
        (f"{name}_{case}", operation, case)
        for name, operation in OPERATIONS.items()
        for case in (itertools.islice(wheel, turns) if turns and operation.takes_turns else cases)
    )
