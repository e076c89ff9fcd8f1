"""Fails unless the inner loops of each aarch64 kernel do most of their arithmetic on vectors.

Takes the folder of the kernels' objects.
"""

import pathlib
import re
import subprocess
import sys
from collections.abc import Iterator

# These move or order data, and XLA multiplies a head on this CPU.
WITHOUT_ARITHMETIC = "sort/cpu", "step/cpu_set", "product/cpu"
ARITHMETIC = r"f(?:add|sub|mul|div|mla|madd|max\w*|min\w*|cm\w+)"
LEAST_SHARE = 0.5


def inner_loops(section: str) -> Iterator[str]:
    """The code from each backward branch's target to the branch, if it holds no other loop."""
    code = {int(at, 16): text for at, text in re.findall(r"^ *(\w+):\t(.*)", section, re.MULTILINE)}
    last_end = -1
    for end, text in code.items():
        branch = re.match(r"(?:b\.\w+|cbn?z|tbn?z)\t.*?(\w+) <", text)
        if branch and (start := int(branch[1], 16)) < end:
            if start > last_end:
                yield "\n".join(code[at] for at in range(start, end, 4))
            last_end = end


def share_of_vectors(path: pathlib.Path) -> float:
    command = "aarch64-linux-gnu-objdump", "--disassemble", "--no-show-raw-insn", path
    sections = subprocess.check_output(command, text=True).split("Disassembly of section")
    loops = "\n".join(loop for section in sections for loop in inner_loops(section))
    vectors = len(re.findall(rf"{ARITHMETIC}\tv\d+\.4s", loops))
    scalars = len(re.findall(rf"{ARITHMETIC}\ts\d+", loops))
    return vectors / max(vectors + scalars, 1)


def main() -> None:
    folder = pathlib.Path(sys.argv[1])
    shares = {}
    for path in sorted(folder.rglob("*.cc.o")):
        name = str(path.relative_to(folder)).removesuffix(".cc.o")
        if not name.endswith(WITHOUT_ARITHMETIC):
            shares[name] = share_of_vectors(path)
            print(f"{name}: {shares[name]:.0%} on NEON vectors")
    if min(shares.values()) < LEAST_SHARE:
        raise SystemExit(f"Each kernel should have at least {LEAST_SHARE:.0%}.")


if __name__ == "__main__":
    main()
