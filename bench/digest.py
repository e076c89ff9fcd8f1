"""A digest of the C++ that a device's kernels are compiled from, which dates a measurement."""

import hashlib
import pathlib
import re

ROOT = pathlib.Path(__file__).resolve().parent.parent
_COMPILED = {
    "cpu": ("cc/cpu/*.cc", "cc/loss/cpu*.cc", "cc/rows/cpu*.cc"),
    "cuda": ("cc/loss/cuda*.cu", "cc/rows/cuda*.cu"),
}
_TOKEN = re.compile(r'//[^\n]*|/\*.*?\*/|"(?:\\.|[^"\\\n])*"|\w+|\S', re.DOTALL)


def _sources(device: str, root: pathlib.Path) -> list[pathlib.Path]:
    """The compiled files, and every header that they include."""
    pending = [path for pattern in _COMPILED[device] for path in root.glob(pattern)]
    found = set()
    while pending:
        path = pending.pop()
        if path not in found and path.exists():
            found.add(path)
            included = re.findall(r'^#include "(cc/.*?)"', path.read_text(), re.MULTILINE)
            pending += [root / name for name in included]
    return sorted(found)


def of_kernels(device: str, root: pathlib.Path = ROOT) -> str:
    """For "cpu" or "cuda". Comments and white space do not count."""
    digest = hashlib.sha256(device.encode())
    for path in _sources(device, root):
        tokens = _TOKEN.findall(path.read_text())
        code = [token for token in tokens if not token.startswith(("//", "/*"))]
        digest.update(" ".join(code).encode())
    return digest.hexdigest()[:16]
