"""The loss alone, with its gradient and with its tangent, and its Hessian-vector product."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax
import torch

import jaxlp
from bench import alternatives, liger, workload
from bench.workload import DEVICE, Function, Suite, Workload

# How many arrays like the logits each mode has to read or write.
_ARRAYS_MOVED = {
    "loss": 1,
    "loss and gradient": 2,
    "loss and tangent": 2,
    "loss Hessian product": 3,
}


def _in_jax(softcap: float | None) -> dict[str, Function]:
    def plain(logits: jax.Array, labels: jax.Array) -> jax.Array:
        z = logits if softcap is None else softcap * jnp.tanh(logits / softcap)
        return optax.softmax_cross_entropy_with_integer_labels(z, labels).mean()

    return {
        "jaxlp": functools.partial(jaxlp.cross_entropy, softcap=softcap),
        "optax": plain,
        "optax in f32": lambda logits, labels: plain(logits.astype(jnp.float32), labels),
    }


def _with_tangent(jvp: Function, loss: Function) -> Function:
    return lambda logits, labels, tangent: jvp(lambda x: loss(x, labels), (logits,), (tangent,))


def _hessian_product(jvp: Function, grad: Function, loss: Function) -> Function:
    return lambda *inputs: _with_tangent(jvp, grad(loss))(*inputs)[1]


def _workload(
    mode: str,
    rows: int,
    classes: int,
    dtype: torch.dtype = torch.bfloat16,
    softcap: float | None = None,
    against_torch: bool = False,
) -> Workload:
    def loss(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        z = logits if softcap is None else softcap * torch.tanh(logits / softcap)
        return torch.nn.functional.cross_entropy(z, labels)

    def exact_mean(function: Function) -> torch.Tensor:
        chunks = zip(*(x.split(2**24 // classes) for x in inputs), strict=True)
        return (
            sum(function(x.double(), y, *(t.double() for t in ts)) * len(y) for x, y, *ts in chunks)
            / rows
        )

    def exact_first_rows(function: Function) -> torch.Tensor:
        logits, labels, *tangent = (x[:64] for x in inputs)
        found = function(logits.double(), labels, *(t.double() for t in tangent))
        return found * len(found) / rows

    logits = workload.normal(rows, classes, dtype=dtype, scale=2)
    inputs = [logits, workload.draw_ids("uniform", classes, rows)]
    if mode in ("loss and tangent", "loss Hessian product"):
        inputs.append(logits + workload.normal(rows, classes, dtype=dtype))
    in_jax, in_liger = _in_jax(softcap), {}
    if mode == "loss":
        in_torch = workload.eager_and_compiled(loss)
        in_liger = {"Liger": liger.cross_entropy(softcap, with_gradient=False)}
        exact = exact_mean(loss)
    elif mode == "loss and gradient":
        in_jax = {name: jax.value_and_grad(f) for name, f in in_jax.items()}
        in_torch = workload.eager_and_compiled(loss)
        in_torch = {name: workload.with_gradients(f) for name, f in in_torch.items()}
        in_liger = {"Liger": liger.cross_entropy(softcap, with_gradient=True)}
        exact = exact_first_rows(torch.func.grad(loss))
    elif mode == "loss and tangent":
        in_jax = {name: _with_tangent(jax.jvp, f) for name, f in in_jax.items()}
        in_torch = workload.eager_and_compiled(_with_tangent(torch.func.jvp, loss))
        exact = exact_mean(lambda *chunk: in_torch["PyTorch"](*chunk)[1])
    else:
        in_jax = {name: _hessian_product(jax.jvp, jax.grad, f) for name, f in in_jax.items()}
        product = _hessian_product(torch.func.jvp, torch.func.grad, loss)
        in_torch = workload.eager_and_compiled(product)
        exact = exact_first_rows(product)
    if not against_torch:
        in_torch = {}
    if against_torch or softcap:
        in_torch |= liger.on_a_gpu(in_liger)
    return Workload(
        inputs,
        _ARRAYS_MOVED[mode] * logits.nbytes,
        exact,
        in_jax,
        in_torch,
        alternatives=alternatives.for_short_rows(classes),
    )


def suite() -> Suite:
    rows = 2048 if DEVICE == "cpu" else 8192
    shapes: list[tuple[int, int, dict[str, Any]]] = [
        (rows, 50257, {"against_torch": True}),
        (rows * 512, 10, {}),
        (rows * 32, 1000, {}),
        (rows // 4, 262144, {}),
        (8, 262144, {}),
        (rows, 50257, {"dtype": torch.float16}),
        (rows, 50257, {"dtype": torch.float32}),
        (rows, 50257, {"softcap": 30.0}),
    ]
    if DEVICE == "cpu":
        shapes.append((10 * rows, 50257, {}))
    else:
        shapes += [
            (rows * 128, 64, {}),
            (128, 50257, {}),
            (rows, 32768, {}),
            (rows, 128256, {"against_torch": True}),
            (rows, 128256, {"softcap": 30.0}),
        ]

    workloads: Suite = {}
    for count, classes, options in shapes:
        note = ", softcap" if "softcap" in options else ""
        note += f", {options['dtype']}".replace("torch.", "") if "dtype" in options else ""
        modes = list(_ARRAYS_MOVED) if "against_torch" in options else ["loss", "loss and gradient"]
        for mode in modes:
            name = f"{mode}, {count} x {classes}{note}"
            workloads[name] = functools.partial(_workload, mode, count, classes, **options)
    return workloads
