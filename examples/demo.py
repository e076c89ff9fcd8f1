"""Trains a small language model in bf16 with f32 master weights, and compares it with plain JAX."""

import argparse
import statistics

import jax
import jax.numpy as jnp
import optax

from examples import bigrams, text, training, transformer
from examples.transformer import TABLE, PlainTransformer, Transformer

BATCH, LENGTH, WIDTH, LAYERS, HEADS, RATE = 32, 32, 128, 2, 4, 2e-3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    text.add_file_argument(parser)
    parser.add_argument("--steps", type=training.positive, default=600)
    parser.add_argument(
        "--bigrams",
        type=training.positive,
        metavar="ROWS",
        help="instead, train with and without a table of hashed bigrams, of so many rows",
    )
    arguments = parser.parse_args()
    ids, classes = text.encode(text.read(arguments.file))
    batches = text.batches(ids, BATCH, LENGTH)
    print(f"{len(ids)} tokens, {classes} classes, on {jax.devices()[0].device_kind}")

    model, plain = Transformer(HEADS), PlainTransformer(HEADS)
    params = transformer.init(classes, LENGTH, WIDTH, LAYERS)
    if arguments.bigrams:
        run = bigrams.Run(HEADS, BATCH, LENGTH, RATE, arguments.steps)
        bigrams.compare(run, params, ids, arguments.bigrams)
        return

    params, losses = training.run(
        training.make_step(model.loss, RATE), params, batches, arguments.steps
    )
    tenth = max(len(losses) // 10, 1)
    means = (statistics.fmean(losses[i : i + tenth]) for i in range(0, len(losses), tenth))
    print("Loss:", " ".join(f"{mean:.2f}" for mean in means))

    batch = jnp.asarray(next(batches))
    gradient = jax.jit(jax.grad(model.loss))(params, batch)
    direction = jax.tree.map(jnp.sign, gradient)
    _, slope = jax.jit(lambda p, d: jax.jvp(lambda p: model.loss(p, batch), (p,), (d,)))(
        params, direction
    )
    along = optax.tree.vdot(gradient, direction)
    print(f"Directional derivative: {slope:.2f} in forward mode, {along:.2f} from the gradient")

    print("Beside plain JAX. The error is that of the table's gradient, against f32 ends:")
    exact = jax.jit(jax.grad(PlainTransformer(HEADS, ends=jnp.float32).loss))(params, batch)[TABLE]
    for name, each in (("jaxlp", model), ("plain JAX", plain)):
        found = jax.jit(jax.grad(each.loss))(params, batch)[TABLE]
        error = jnp.linalg.norm(found - exact) / jnp.linalg.norm(exact)
        cost = training.cost(training.make_step(each.loss, RATE), params, batch)
        print(f"  {name:10}{cost}, error {error:.2%}")


if __name__ == "__main__":
    main()
