"""Trains the demo's model on several devices, in one process or many, split in each of five ways.

On one CPU, set JAX_NUM_CPU_DEVICES=2. For many processes, start each with --coordinator.
"""

import argparse
import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, P

import jaxlp
from examples import text, training, transformer
from examples.transformer import TABLE, Params, Transformer

BATCH, LENGTH, WIDTH, HEADS, RATE = 8, 16, 32, 2, 5e-3
AXIS = "devices"

# The specs of the batch and of the table. The first three need nothing else.
SPLITS = {
    "data": (P(AXIS), P()),
    "vocabulary": (P(), P(AXIS)),
    "fsdp": (P(AXIS), P(AXIS)),
    "shard_map": (P(), P(AXIS)),
    "stages": (P(), P()),
}


@dataclasses.dataclass(frozen=True)
class ManualVocabulary(Transformer):
    """Inside `shard_map`, the two ends are told which axis splits the table."""

    def embed(self, table: Array, ids: Array) -> Array:
        return jaxlp.embedding(table, ids, dtype=self.dtype, vocab_axis_name=AXIS)

    def score(self, hidden: Array, table: Array, labels: Array) -> Array:
        return jaxlp.linear_cross_entropy(hidden, table, labels, vocab_axis_name=AXIS)


def staged_loss(model: Transformer, params: Params, batch: Array) -> Array:
    """The first device embeds and runs the layers. The last one computes the loss."""
    stage, last = jax.lax.axis_index(AXIS), jax.lax.axis_size(AXIS) - 1
    # Outside the branches, so that every device takes part in summing the gradients.
    params, batch = jax.lax.pcast((params, batch), AXIS, to="varying")

    def only_on(device: Any, compute: Any) -> Array:
        like = jax.eval_shape(compute)
        return jax.lax.cond(
            stage == device,
            compute,
            lambda: jax.lax.pcast(jnp.zeros(like.shape, like.dtype), AXIS, to="varying"),
        )

    hidden = jax.lax.ppermute(
        only_on(0, lambda: model.hidden(params, batch[:, :-1])), AXIS, [(0, last)]
    )
    return jax.lax.psum(
        only_on(last, lambda: model.score(hidden, params[TABLE], batch[:, 1:])), AXIS
    )


def set_up(split: str, dtype: Any, corpus: str, mesh: jax.sharding.Mesh) -> tuple[Any, Params, Any]:
    """A loss, its parameters and its batches. Use them under `jax.set_mesh(mesh)`."""
    ids, classes = text.encode(corpus, most=1024)
    padded = -(-classes // BATCH) * BATCH  # So whatever divides the batch divides the table too.
    params = transformer.init(padded, LENGTH, WIDTH, layers=1)
    batch_spec, table_spec = SPLITS[split]
    specs = dict.fromkeys(params, P()) | {TABLE: table_spec}

    model = Transformer(HEADS, dtype)
    manual: Any = {
        "shard_map": ManualVocabulary(HEADS, dtype).loss,
        "stages": lambda *x: staged_loss(model, *x),
    }
    loss = (
        jax.shard_map(manual[split], in_specs=(specs, P()), out_specs=P())
        if split in manual
        else model.loss
    )

    def place(value: Any, spec: P) -> Array:
        return jax.device_put(jax.device_get(value), jax.NamedSharding(mesh, spec))

    return (
        loss,
        jax.tree.map(place, params, specs),
        (place(x, batch_spec) for x in text.batches(ids, BATCH, LENGTH)),
    )


def make_mesh(devices: Any) -> jax.sharding.Mesh:
    return jax.make_mesh((len(devices),), (AXIS,), (jax.sharding.AxisType.Auto,), devices=devices)


def join(coordinator: str, processes: int, index: int) -> None:
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    jax.distributed.initialize(
        coordinator,
        processes,
        index,
        cluster_detection_method="deactivate",
        coordinator_bind_address=coordinator,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    text.add_file_argument(parser)
    parser.add_argument("--split", choices=SPLITS, default="data")
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    parser.add_argument("--steps", type=training.positive, default=300)
    parser.add_argument("--coordinator", help="HOST:PORT of process 0")
    parser.add_argument("--processes", type=training.positive, default=1)
    parser.add_argument("--index", type=int, default=0, help="of this process")
    arguments = parser.parse_args()
    corpus = text.read(arguments.file)
    if arguments.coordinator:
        join(arguments.coordinator, arguments.processes, arguments.index)
    if BATCH % jax.device_count():
        parser.error(f"{jax.device_count()} devices cannot share a batch of {BATCH} evenly")
    mesh = make_mesh(jax.devices())
    loss, params, batches = set_up(arguments.split, arguments.dtype, corpus, mesh)
    with jax.set_mesh(mesh):
        _, losses = training.run(
            training.make_step(loss, RATE),
            params,
            batches,
            arguments.steps,
            quiet=arguments.index > 0,
        )
    print(f"On {mesh.size} devices the loss went from {losses[0]:.3f} to {losses[-1]:.3f}")


if __name__ == "__main__":
    main()
