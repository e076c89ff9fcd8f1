"""The loss alone, with its gradient, and with its tangent."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax
import torch

import jaxlp
from bench import workload
from bench.workload import DEVICE, Function, Suite, Workload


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

    logits = workload.normal(rows, classes, dtype=dtype, scale=2)
    inputs = [logits, workload.draw_ids("uniform", classes, rows)]
    in_jax, in_torch = _in_jax(softcap), workload.eager_and_compiled(loss)
    if mode == "loss":
        exact = exact_mean(loss)
    elif mode == "loss and gradient":
        in_jax = {name: jax.value_and_grad(f) for name, f in in_jax.items()}
        in_torch = {name: workload.with_gradients(f) for name, f in in_torch.items()}
        _, sample = workload.with_gradients(loss)(logits[:64].double(), inputs[1][:64])
        exact = sample * len(sample) / rows
    else:
        inputs.append(logits + workload.normal(rows, classes, dtype=dtype))
        in_jax = {name: _with_tangent(jax.jvp, f) for name, f in in_jax.items()}
        in_torch = workload.eager_and_compiled(_with_tangent(torch.func.jvp, loss))
        exact = exact_mean(lambda *chunk: in_torch["PyTorch"](*chunk)[1])
    least_bytes = logits.nbytes * (1 if mode == "loss" else 2)
    return Workload(inputs, least_bytes, exact, in_jax, in_torch if against_torch else {})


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
        shapes += [(rows, 32768, {}), (rows, 128256, {"against_torch": True})]

    workloads: Suite = {}
    for count, classes, options in shapes:
        note = ", softcap" if "softcap" in options else ""
        note += f", {options['dtype']}".replace("torch.", "") if "dtype" in options else ""
        tangent = ["loss and tangent"] if "against_torch" in options else []
        for mode in ["loss", "loss and gradient", *tangent]:
            name = f"{mode}, {count} x {classes}{note}"
            workloads[name] = functools.partial(_workload, mode, count, classes, **options)
    return workloads
