"""What a warp issues in a kernel for sm_90, by its shortest way around each loop."""

import functools
import heapq
import importlib.metadata
import math
import os
import pathlib
import re
import subprocess
from collections.abc import Sequence

from bench import sass
from bench.forecast.workloads import Pass

_PACK_BYTES = 16
_WIDE_STORE = r"STG\.E\S*\.128"
_USAGE = re.compile(r"Function (\S+):\s+REG:(\d+) STACK:\d+ SHARED:(\d+)")
_Work = tuple[int, int, int]  # Wide loads, exponentials and wide stores.


@functools.cache
def cuobjdump(*arguments: str | pathlib.Path, folder: pathlib.Path | None = None) -> str:
    files = (importlib.metadata.files(f"nvidia-cuda-{n}") or [] for n in ("cuobjdump", "nvdisasm"))
    tools = [
        str(pathlib.Path(f.locate()).parent) for own in files for f in own if f.parent.name == "bin"
    ]
    environment = {**os.environ, "PATH": os.pathsep.join([*tools, os.environ["PATH"]])}
    command = ["cuobjdump", *map(str, arguments)]
    return subprocess.check_output(command, cwd=folder, env=environment, text=True)


def cubins_of(files: Sequence[pathlib.Path], folder: pathlib.Path) -> list[pathlib.Path]:
    """Those among the files, and then those of the others, which go in `folder`."""
    for module in (file for file in files if file.suffix != ".cubin"):
        cuobjdump("-xelf", "sm_90", module.resolve(), folder=folder)
    return [file for file in files if file.suffix == ".cubin"] + sorted(folder.glob("*.cubin"))


class Kernel:
    """The first in these cubins whose mangled name matches a pattern."""

    def __init__(self, cubins: Sequence[pathlib.Path], pattern: str) -> None:
        for cubin in cubins:
            listed = _USAGE.findall(cuobjdump("-res-usage", cubin))
            if found := [usage for usage in listed if re.search(pattern, usage[0])]:
                break
        else:
            raise LookupError(f"No kernel for sm_90 matches {pattern!r}.")
        self.name, registers, shared_bytes = found[0]
        self.registers, self.shared_bytes = int(registers), int(shared_bytes)
        self._blocks, self._following = sass.blocks_of(cuobjdump("-sass", "-fun", self.name, cubin))
        opcodes = sass.WIDE_LOAD, sass.EXPONENTIAL, _WIDE_STORE
        self._work = {
            start: [sass.count(opcode, block) for opcode in opcodes]
            for start, block in self._blocks.items()
        }

    def turn(self, loop: Pass, element_bytes: int) -> list[str]:
        """The shortest cycle that does a turn's work. It leaves out rare branches."""
        packs = loop.classes * element_bytes // _PACK_BYTES
        wanted = packs * loop.reads, loop.classes * loop.exponentials, packs * loop.writes
        best: list[str] = []
        for start in (start for start, (loads, *_) in self._work.items() if loads):
            cycle = self._cycle(start, wanted, shorter_than=len(best) or math.inf)
            if sass.count(loop.having, cycle) >= loop.classes:
                best = cycle
        if not best:
            raise LookupError(f"{self.name} has no loop like {loop}.")
        return best

    def _cycle(self, start: int, wanted: _Work, shorter_than: float) -> list[str]:
        """Some loads have a false predicate, and some exponentials rescale a total."""
        most_loads, fewest_exponentials, all_stores = wanted
        queue: list[tuple[int, int, _Work, tuple[int, ...]]] = [(0, start, (0, 0, 0), ())]
        seen = set()
        while queue and queue[0][0] < shorter_than:
            length, here, done, way = heapq.heappop(queue)
            if here == start and way:
                if done[1] >= fewest_exponentials and (done[0], done[2]) == (
                    most_loads,
                    all_stores,
                ):
                    return [text for block in way for text in self._blocks[block]]
            elif (here, done) not in seen:
                seen.add((here, done))
                loads, exponentials, stores = map(sum, zip(done, self._work[here], strict=True))
                if exponentials < 1.5 * fewest_exponentials and stores <= all_stores:
                    done = min(loads, most_loads), exponentials, stores
                    length += len(self._blocks[here])
                    for after in self._following[here]:
                        heapq.heappush(queue, (length, after, done, (*way, here)))
        return []
