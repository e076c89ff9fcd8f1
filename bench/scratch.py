"""Compiles the linear loss beside plain JAX, and writes their scratch to bench/results.

Nothing runs, so this needs neither the memory that it reports nor a card.
"""

import argparse
import functools
from collections.abc import Iterable

import jax
import jax.numpy as jnp
from jax.experimental import topologies

import jaxlp
from bench import linear_in_jax, records
from bench.digest import ROOT
from bench.linear_in_jax import Loss
from bench.records import Record
from jaxlp._core import backends

_BATCHES = 128, 256, 512, 1024, 2048, 4096, 16384, 65536
# Tokens, depth and classes. Chunks of logits save the least when the logits are small anyway.
_FEW_TOKENS = 128, 1024, 32000
_FEW_CLASSES = 100000, 1024, 10
_MAPPED = 8


def _averaged(loss: Loss, in_axes: tuple[int | None, ...]) -> Loss:
    return lambda *arrays: jax.vmap(loss, in_axes)(*arrays).mean()


def _scratch(
    device: jax.Device,
    losses: dict[str, Loss],
    mode: str,
    sizes: tuple[int, int, int],
    over: str | None = None,
) -> dict[str, int]:
    """Each contender's bytes. `over` puts the loss under `vmap`, for "heads" or "sequences"."""
    tokens, depth, classes = sizes
    sequences = [_MAPPED] if over == "sequences" else []
    heads = [_MAPPED] if over == "heads" else []
    whole = jax.sharding.make_single_device_sharding(device)
    array = functools.partial(jax.ShapeDtypeStruct, sharding=whole)
    hidden = array((*sequences, tokens, depth), jnp.bfloat16)
    head = array((*heads, classes, depth), jnp.bfloat16)
    labels = array((*sequences, tokens), jnp.int32)
    tangent = [] if mode in ("value", "gradients") else [hidden, head]

    found = {}
    for name, loss in losses.items():
        if over:
            loss = _averaged(loss, (None, 0, None) if heads else (0, None, 0))
        function = linear_in_jax.differentiated(mode, loss, jax.jvp, jax.value_and_grad)
        memory = jax.jit(function).lower(hidden, head, labels, *tangent).compile().memory_analysis()
        assert memory is not None
        found[name] = memory.temp_size_in_bytes
    return found


def _cases(device: jax.Device, batches: Iterable[int]) -> Record:
    """Named like the timed workloads."""
    name = "linear {}, {} x {} x {}".format
    pair: dict[str, Loss] = {"jaxlp": jaxlp.linear_cross_entropy, "JAX": linear_in_jax.plain}
    cases = {}
    for tokens in batches:
        sizes = tokens, *linear_in_jax.GPT2_HEAD
        contenders = linear_in_jax.losses("cpu")
        cases[name("gradients", *sizes)] = _scratch(device, contenders, "gradients", sizes)
    for sizes in (_FEW_TOKENS, _FEW_CLASSES):
        for mode in ("value", "gradients", "tangent", "Hessian product"):
            cases[name(mode, *sizes)] = _scratch(device, pair, mode, sizes)
    for over, sizes in (("sequences", _FEW_TOKENS), ("heads", _FEW_CLASSES)):
        mapped = f"{name('gradients', *sizes)}, vmap over {_MAPPED} {over}"
        cases[mapped] = _scratch(device, pair, "gradients", sizes, over)
    return cases


def _h100() -> jax.Device:
    config = (ROOT / "tests" / "cuda" / "h100.txtpb").read_text()
    topology = topologies.get_topology_desc("h100", "cuda", target_config=config, topology="1x1x1")
    return topology.devices[0]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.scratch", description=__doc__)
    parser.add_argument("--h100", action="store_true", help="compile for an H100, not this CPU")
    if parser.parse_args().h100:
        if backends.cuda is None:
            parser.error("--h100 needs a jaxlp that was built with its CUDA kernels")
        target, cases = "H100", _cases(_h100(), batches=())
    else:
        target = f"CPU, {backends.cpu.variant}"
        cases = _cases(jax.devices("cpu")[0], _BATCHES)
    versions = {"jaxlp": jaxlp.__version__, "jax": jax.__version__}
    others = records.read(records.SCRATCH) if records.SCRATCH.exists() else {}
    records.write(records.SCRATCH, others | {target: {"versions": versions, "cases": cases}})


if __name__ == "__main__":
    main()
