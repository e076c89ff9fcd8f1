"""Fine-tunes a pretrained GPT-2 on a text file, and estimates the Hessian's top eigenvalue."""

import argparse
from typing import Any

import jax
import jax.numpy as jnp
import optax

from examples import text, training
from examples.gpt2 import check_length, load
from examples.transformer import Params, PlainTransformer, Transformer

RATE = 5e-5


def top_eigenvalue(loss: training.Loss, params: Params, batch: Any, iterations: int) -> list[float]:
    """Power iteration, with forward-over-reverse products. Returns each round's estimate."""

    @jax.jit
    def iterate(params: Params, vector: Params) -> tuple[Params, jax.Array]:
        unit = optax.tree.scale(1 / optax.tree.norm(vector), vector)
        _, product = jax.jvp(lambda p: jax.grad(loss)(p, batch), (params,), (unit,))
        return product, optax.tree.vdot(unit, product)

    vector, estimates = optax.tree.random_like(jax.random.key(0), params), []
    for _ in range(iterations):
        vector, estimate = iterate(params, vector)
        estimates.append(float(estimate))
    return estimates


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    text.add_file_argument(parser)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    for name, default in (("steps", 20), ("batch", 4), ("length", 128), ("iterations", 8)):
        parser.add_argument(f"--{name}", type=training.positive, default=default)
    arguments = parser.parse_args()
    corpus = text.read(arguments.file)
    params, heads, encode = load(arguments.model)
    check_length(arguments.length, params)
    batches = text.batches(encode(corpus), arguments.batch, arguments.length)
    model, probe = Transformer(heads), next(batches)

    before = jax.jit(model.loss)(params, probe)
    params, _ = training.run(training.make_step(model.loss, RATE), params, batches, arguments.steps)
    print(f"Loss on one batch: {before:.3f} before, {jax.jit(model.loss)(params, probe):.3f} after")
    estimates = top_eigenvalue(
        Transformer(heads, jnp.float32).loss, params, probe[:1], arguments.iterations
    )
    print("Eigenvalue of largest size, by iteration:", " ".join(f"{x:.1f}" for x in estimates))
    for name, each in (("jaxlp", model), ("plain JAX", PlainTransformer(heads))):
        cost = training.cost(training.make_step(each.loss, RATE), params, probe, repeats=3)
        print(f"{name:10}{cost}")


if __name__ == "__main__":
    main()
