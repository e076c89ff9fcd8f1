"""`python -m jaxlp`: what is installed, which kernels run, and a check that they work."""

import sys

import jax
import jax.numpy as jnp
import jaxlib.version
import numpy as np

import jaxlp
from jaxlp._core import backends


def _derivatives(table: jax.Array, ids: jax.Array, labels: jax.Array) -> tuple[jax.Array, ...]:
    def loss(table: jax.Array) -> jax.Array:
        return jaxlp.cross_entropy(jaxlp.embedding(table, ids), labels)

    return *jax.jvp(loss, (table,), (table,)), jax.grad(loss)(table)


def _check(device: jax.Device) -> str:
    """Compares a bigram model's loss, tangent and gradient with float64. Says what ran."""
    rng = np.random.default_rng(0)
    table = rng.standard_normal((64, 1001)).astype(jnp.bfloat16)
    ids = rng.permutation(64).astype(np.int32)
    labels = table[ids].argmin(-1).astype(np.int32)
    arguments = jax.device_put((table, ids, labels), device)
    lowered = jax.jit(_derivatives).lower(*arguments)

    logits = table.astype(np.float64)[ids]
    p = np.exp(logits) / np.exp(logits).sum(-1, keepdims=True)
    gradient = (p - np.eye(1001)[labels]) / len(ids)
    loss = -np.log(p[np.arange(len(ids)), labels]).mean()
    exact = loss, (gradient * logits).sum(), gradient[np.argsort(ids)]
    for actual, expected in zip(lowered.compile()(*arguments), exact, strict=True):
        jaxlp.testing.assert_accurate(actual, expected)
    program = lowered.as_text()
    return "kernels" if "jaxlp_gather" in program else "jax.numpy stand-ins"


def main() -> int:
    print(f"jaxlp {jaxlp.__version__}, jax {jax.__version__}, jaxlib {jaxlib.version.__version__}")
    cpu, cuda = backends.cpu, backends.cuda
    print(f"CPU kernels: {cpu.variant} (this CPU runs {', '.join(cpu.supported_variants)})")
    if cuda is None:
        print(f"CUDA kernels: not built; for them, run {backends.REBUILD_WITH_CUDA}")
    else:
        print(f"CUDA kernels: built for {cuda.variant}")
    failed = False
    for device in dict.fromkeys([jax.local_devices(backend="cpu")[0], jax.local_devices()[0]]):
        try:
            print(f"Self-check on {device.device_kind}: passed, on the {_check(device)}")
        except (AssertionError, jax.errors.JaxRuntimeError) as error:
            print(f"Self-check on {device.device_kind}: FAILED: {error}")
            failed = True
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
