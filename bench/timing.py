"""Wall time, and on a GPU the time that the kernels themselves take."""

import random
import statistics
import time
from collections.abc import Mapping

import torch

from bench.contenders import Contender, wait_for_torch
from bench.workload import DEVICE

ROUNDS = 3
SECONDS_PER_ROUND = 0.3 if DEVICE == "cpu" else 0.03
_PROFILED_LAUNCHES = 10


def _time(contender: Contender, launches: int) -> float:
    start = time.perf_counter()
    for _ in range(launches):
        result = contender.launch()
    contender.wait(result)
    return time.perf_counter() - start


def _one_round(contender: Contender) -> list[float]:
    time.sleep(0.02)  # The other library's threads spin for a while after their work.
    first = _time(contender, 1)
    count = int(SECONDS_PER_ROUND / first) + 1
    if DEVICE == "cuda":
        return [_time(contender, count + 2) / (count + 2)]  # The host queues ahead of the device.
    if first > SECONDS_PER_ROUND:
        return [first]
    # A short call is slower while the caches still hold the last contender's data.
    return [_time(contender, 1) for _ in range(max(count, 3))]


def wall_seconds(contenders: Mapping[str, Contender], rounds: int = ROUNDS) -> dict[str, float]:
    """The contenders take turns, so that a slow spell of the machine falls on all of them.

    Their order changes in each round, because a call can be slowed by the contender before it.
    """
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    order = random.Random(0)
    for _ in range(rounds):
        for name in order.sample(list(contenders), len(contenders)):
            samples[name] += _one_round(contenders[name])
    return {name: statistics.median(samples[name]) / contenders[name].copies for name in samples}


def kernel_time(contender: Contender) -> dict[str, float]:
    """The seconds and the number of the GPU's kernels, copies and fills, for one set of inputs.

    PyTorch's profiler reads CUPTI, which sees JAX's kernels too. CUPTI stays attached and slows
    every later launch, so a process that calls this must not go on to measure wall time.
    """
    _time(contender, 2)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        _time(contender, _PROFILED_LAUNCHES)
    on_device = [e for e in profile.events() if e.device_type == torch.autograd.DeviceType.CUDA]
    if not on_device:
        raise RuntimeError("The profiler saw no kernels.")
    calls = _PROFILED_LAUNCHES * contender.copies
    microseconds = sum(event.time_range.elapsed_us() for event in on_device)
    return {"seconds": microseconds / 1e6 / calls, "launches": len(on_device) / calls}


def copy_bytes_per_second() -> float:
    """Bytes read plus bytes written, between buffers far larger than any cache."""
    source = torch.rand(2**28 if DEVICE == "cuda" else 2**27, device=DEVICE)
    target = source.clone()
    copy = Contender(lambda: target.copy_(source), wait_for_torch)
    return 2 * source.nbytes / wall_seconds({"copy": copy})["copy"]
