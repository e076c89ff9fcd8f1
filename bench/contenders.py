"""Makes each library's way to do a workload ready to launch, and finds its scratch and error."""

import dataclasses
import itertools
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import torch

from bench import alternatives
from bench.workload import DEVICE, Function, Workload

# On a GPU one launch does the work on several copies of the inputs, which together overflow L2.
_GPU_BYTES_PER_LAUNCH = 2**30
_MAX_COPIES = 16


@dataclasses.dataclass
class Contender:
    """`launch` starts the work on `copies` sets of inputs, and `wait` takes what it returned."""

    launch: Callable[[], Any]
    wait: Callable[[Any], Any]
    copies: int = 1
    scratch_bytes: int = 0
    error: float = 0
    compile_seconds: float | None = None
    program: str | None = None


@dataclasses.dataclass
class Field:
    """A workload's contenders by name. Those that cannot run come with the reason."""

    ready: dict[str, Contender]
    missing: dict[str, str] = dataclasses.field(default_factory=dict)
    failed: dict[str, str] = dataclasses.field(default_factory=dict)

    def enter(self, name: str, prepare: Function, *arguments: Any) -> None:
        try:
            self.ready[name] = prepare(*arguments)
        except ImportError as error:
            self.missing[name] = _reason(error)
        except Exception as error:  # Out of memory, say. The others still count.
            self.failed[name] = _reason(error)


def _reason(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    without_path = first_line.partition(" (/")[0]
    return f"{type(error).__name__}: {without_path[:200]}"


def _error(results: Any, exact: torch.Tensor) -> float:
    last = torch.from_dlpack(jax.tree.leaves(results)[-1])
    rows = last[: len(exact)] if exact.ndim else last
    return float((rows.double() - exact).norm() / exact.norm())


def _in_jax(function: Function, copies: Sequence[Any], workload: Workload) -> Contender:
    def one_after_another(copies: Sequence[Any]) -> list[Any]:
        results = [function(*copies[0])]
        for inputs in copies[1:]:
            results[-1], inputs = jax.lax.optimization_barrier((results[-1], inputs))
            results.append(function(*inputs))
        return results

    start = time.perf_counter()
    lowered = jax.jit(function, donate_argnums=[0] * workload.in_place).lower(*copies[0])
    once = lowered.compile()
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
    contender = Contender(
        launch,
        jax.block_until_ready,
        copies=len(copies),
        scratch_bytes=memory.temp_size_in_bytes,
        error=_error(workload.checked(launch()), workload.exact),
        compile_seconds=compile_seconds,
        program=lowered.as_text(),
    )
    if len(copies) > 1:
        chain = jax.jit(one_after_another).lower(copies).compile()
        contender.launch = lambda: chain(copies)
    return contender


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


def wait_for_torch(_results: Any) -> None:
    if DEVICE == "cuda":
        torch.cuda.synchronize()


def _in_torch(function: Function, copies: Sequence[Any], workload: Workload) -> Contender:
    def once() -> Any:
        return function(*copies[0])

    def on_each_copy() -> list[Any]:
        return [function(*inputs) for inputs in copies]

    error = _error(once(), workload.exact)
    scratch_bytes = _torch_scratch_bytes(once)
    contender = Contender(on_each_copy, wait_for_torch, len(copies), scratch_bytes, error)
    if len(copies) > 1 and not _waits_for_the_device(once):
        graph = torch.cuda.CUDAGraph()  # Leaves Python's share out of PyTorch's time.
        with torch.cuda.graph(graph):
            results = on_each_copy()
        contender.launch = graph.replay
        contender.wait = lambda _: wait_for_torch(results)
    return contender


def _copies_of_inputs(workload: Workload) -> list[Any]:
    count = 1
    if DEVICE == "cuda" and not workload.flops and not workload.in_place:
        count = min(-(-_GPU_BYTES_PER_LAUNCH // workload.least_bytes), _MAX_COPIES)
    clones = (jax.tree.map(torch.clone, workload.inputs) for _ in range(count - 1))
    return [workload.inputs, *clones]


def prepare(workload: Workload, alone: bool = False) -> Field:
    """With `alone`, jaxlp is the only contender."""
    tensors = _copies_of_inputs(workload)
    arrays = jax.tree.map(
        lambda x: jax.dlpack.from_dlpack(x.int() if x.dtype == torch.long else x), tensors
    )
    arrays = [workload.for_jax(*copy) for copy in arrays]
    peers = dict(workload.in_jax)
    ours = peers.pop("jaxlp")
    field = Field({"jaxlp": _in_jax(ours, arrays, workload)})
    if alone:
        return field
    for name, settings in workload.alternatives.items():
        with alternatives.applied(settings):
            field.enter(name, _in_jax, ours, arrays, workload)
        if name in field.ready and field.ready[name].program == field.ready["jaxlp"].program:
            del field.ready[name]
            field.missing[name] = "Its program is the same as jaxlp's."
    for name, function in peers.items():
        field.enter(name, _in_jax, function, arrays, workload)
    for name, function in workload.in_torch.items():
        field.enter(name, _in_torch, function, tensors, workload)
    return field
