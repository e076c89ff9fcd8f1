"""Times the contenders of a workload, and measures their scratch memory and error."""

import dataclasses
import itertools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import torch

from bench.workload import DEVICE, Function, Workload

ROUNDS = 3
SECONDS_PER_ROUND = 0.3 if DEVICE == "cpu" else 0.03
# On a GPU one launch does the work on several copies of the inputs, which together overflow L2.
_GPU_BYTES_PER_LAUNCH = 2**30
_MAX_COPIES = 16


@dataclasses.dataclass
class _Contender:
    launch: Callable[[], Any]
    wait: Callable[[Any], Any]
    scratch_bytes: int
    error: float
    compile_seconds: float | None = None

    def seconds(self) -> list[float]:
        time.sleep(0.02)  # The other library's threads spin for a while after their work.
        first = self._time(1)
        count = int(SECONDS_PER_ROUND / first) + 1
        if DEVICE == "cuda":
            return [self._time(count + 2) / (count + 2)]  # The host queues ahead of the device.
        # A virtual machine takes back freed pages, which slows the first call and a few others.
        return [self._time(1) for _ in range(max(count, 3) if first < 1.5 else 1)]

    def _time(self, launches: int) -> float:
        start = time.perf_counter()
        for _ in range(launches):
            result = self.launch()
        self.wait(result)
        return time.perf_counter() - start


def _error(results: Any, exact: torch.Tensor) -> float:
    last = torch.from_dlpack(jax.tree.leaves(results)[-1])
    rows = last[: len(exact)] if exact.ndim else last
    return float((rows.double() - exact).norm() / exact.norm())


def _in_jax(function: Function, copies: Sequence[Any], workload: Workload) -> _Contender:
    def one_after_another(copies: Sequence[Any]) -> list[Any]:
        results = [function(*copies[0])]
        for inputs in copies[1:]:
            results[-1], inputs = jax.lax.optimization_barrier((results[-1], inputs))
            results.append(function(*inputs))
        return results

    start = time.perf_counter()
    once = jax.jit(function, donate_argnums=[0] * workload.in_place).lower(*copies[0]).compile()
    compile_seconds = time.perf_counter() - start
    inputs = list(copies[0])
    if workload.in_place:
        inputs[0] = jax.tree.map(jax.numpy.copy, inputs[0])

    def launch() -> Any:
        results = once(*inputs)
        if workload.in_place:
            inputs[0] = results
        return results

    memory: Any = once.memory_analysis()
    scratch, error = memory.temp_size_in_bytes, _error(workload.checked(launch()), workload.exact)
    if len(copies) == 1:
        return _Contender(launch, jax.block_until_ready, scratch, error, compile_seconds)
    chain = jax.jit(one_after_another).lower(copies).compile()
    return _Contender(lambda: chain(copies), jax.block_until_ready, scratch, error, compile_seconds)


def _torch_scratch_bytes(run: Callable[[], Any]) -> int:
    """The peak of allocated bytes, less what the results keep."""
    if DEVICE == "cuda":
        torch.cuda.reset_peak_memory_stats()
        _results = run()
        return torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        _results = run()
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    held = [0, *itertools.accumulate(e.nbytes() for e in events if e.name() == "[memory]")]
    return max(held) - held[-1]


def _waits_for_the_device(run: Callable[[], Any]) -> bool:
    torch.cuda.set_sync_debug_mode("error")
    try:
        run()
    except RuntimeError:
        return True
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return False


def _wait_for_torch(_results: Any) -> None:
    if DEVICE == "cuda":
        torch.cuda.synchronize()


def _in_torch(function: Function, copies: Sequence[Any], workload: Workload) -> _Contender:
    error = _error(function(*copies[0]), workload.exact)
    scratch = _torch_scratch_bytes(lambda: function(*copies[0]))
    if len(copies) == 1:
        return _Contender(lambda: function(*copies[0]), _wait_for_torch, scratch, error)
    if _waits_for_the_device(lambda: function(*copies[0])):
        return _Contender(lambda: [function(*x) for x in copies], _wait_for_torch, scratch, error)
    graph = torch.cuda.CUDAGraph()  # Leaves Python's share out of PyTorch's time.
    with torch.cuda.graph(graph):
        results = [function(*inputs) for inputs in copies]
    return _Contender(graph.replay, lambda _: _wait_for_torch(results), scratch, error)


def measure(workload: Workload) -> dict[str, dict[str, Any]]:
    """The contenders take turns, so that a slow spell of the machine falls on all of them."""
    count = 1
    if DEVICE == "cuda" and not workload.flops and not workload.in_place:
        count = min(-(-_GPU_BYTES_PER_LAUNCH // workload.least_bytes), _MAX_COPIES)
    tensors = [workload.inputs, *([x.clone() for x in workload.inputs] for _ in range(count - 1))]
    arrays = jax.tree.map(
        lambda x: jax.dlpack.from_dlpack(x.int() if x.dtype == torch.long else x), tensors
    )
    contenders = {name: _in_jax(f, arrays, workload) for name, f in workload.in_jax.items()}
    contenders |= {name: _in_torch(f, tensors, workload) for name, f in workload.in_torch.items()}

    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _, name in itertools.product(range(ROUNDS), contenders):
        samples[name] += contenders[name].seconds()
    return {
        name: {
            "seconds": statistics.median(samples[name]) / count,
            "scratch_bytes": contender.scratch_bytes,
            "error": contender.error,
            "compile_seconds": contender.compile_seconds,
        }
        for name, contender in contenders.items()
    }


def copy_bytes_per_second() -> float:
    """Bytes read plus bytes written, between buffers far larger than any cache."""
    source = torch.rand(2**28 if DEVICE == "cuda" else 2**27, device=DEVICE)
    target = source.clone()
    copy = _Contender(lambda: target.copy_(source), _wait_for_torch, 0, 0)
    return 2 * source.nbytes / statistics.median(s for _ in range(ROUNDS) for s in copy.seconds())
