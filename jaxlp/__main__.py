"""`python -m jaxlp`: what is installed, which kernels run, and a check of each custom call."""

import contextlib
import os
import sys
from concurrent.futures import BrokenExecutor

import jax
import jaxlib.version

import jaxlp
from jaxlp._check.check import Check
from jaxlp._check.devices import Device, local_devices
from jaxlp._check.worker import Worker
from jaxlp._core import backends


def _print_installation() -> None:
    print(f"jaxlp {jaxlp.__version__}, jax {jax.__version__}, jaxlib {jaxlib.version.__version__}")
    cpu, cuda = backends.cpu, backends.cuda
    supported = getattr(cpu, "supported_variants", [cpu.variant])  # The emulator lists none.
    print(f"CPU kernels: {cpu.variant} (this CPU runs {', '.join(supported)})")
    if cuda is None:
        print(f"CUDA kernels: not built; for them, run {backends.REBUILD_WITH_CUDA}", flush=True)
    else:
        print(f"CUDA kernels: built for {cuda.variant}", flush=True)


def _failure(worker: Worker, device: Device, check: Check) -> str | None:
    try:
        worker.call(device.run, check)
    except AssertionError as error:
        return str(error)
    except BrokenExecutor:
        return "The process crashed or hung."
    except Exception as error:
        first_line = str(error).partition("\n")[0]
        return f"{type(error).__name__}: {first_line}"
    return None


def _passes(worker: Worker, device: Device) -> bool:
    checks = device.checks()
    failed = set(device.targets) - {check.target for check in checks}
    for target in sorted(failed):
        print(f"FAILED {target} on {device.kind}: It has no check.", flush=True)
    for check in checks:
        if (failure := _failure(worker, device, check)) is not None:
            print(f"FAILED {check.name} on {device.kind}: {failure}", flush=True)
            failed.add(check.target)
    if failed:
        outcome = f"FAILED: {', '.join(sorted(failed))}"
    elif device.targets:
        outcome = f"passed, on the kernels of {len(device.targets)} custom calls"
    else:
        outcome = "passed, on the jax.numpy stand-ins"
    print(f"Self-check on {device.kind}: {outcome}", flush=True)
    return not failed


def main() -> int:
    _print_installation()
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # The card may be in use.
    # Only the worker opens the devices, so that this process can still fork.
    with contextlib.closing(Worker()) as worker:
        passed = [_passes(worker, device) for device in worker.call(local_devices)]
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())
