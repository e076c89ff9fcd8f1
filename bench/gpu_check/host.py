"""What the check finds on its host: the card, the tools, the sources and an earlier build."""

import hashlib
import pathlib
import re
import shutil
import subprocess

from bench.digest import ROOT


def _first_match(pattern: str, *command: str) -> str | None:
    if not shutil.which(command[0]):
        return None
    found = re.search(pattern, subprocess.run(command, capture_output=True, text=True).stdout)
    return found and found[1]


def card() -> str | None:
    return _first_match(r"GPU 0: (.*) \(", "nvidia-smi", "-L")


def versions() -> dict[str, str]:
    found = {
        "nvcc": _first_match(r"release ([\d.]+)", "nvcc", "--version"),
        "driver": _first_match(r"Driver Version: ([\d.]+)", "nvidia-smi"),
    }
    return {name: version for name, version in found.items() if version}


def digest_of_build(rehearsal: bool) -> str:
    """Of all that is compiled. The build takes any other change without compiling."""
    digest = hashlib.sha256(b"rehearsal" if rehearsal else b"card")
    for path in [ROOT / "CMakeLists.txt", *sorted((ROOT / "cc").rglob("*.*"))]:
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


class Build:
    """jaxlp as installed in `site`, from the C++ that has this `digest`."""

    def __init__(self, site: pathlib.Path, digest: str) -> None:
        self._site = site
        self._stamp = site / f"built-from-{digest}"

    def exists(self) -> bool:
        return self._stamp.exists()

    def remove(self) -> None:
        shutil.rmtree(self._site, ignore_errors=True)

    def mark_complete(self) -> None:
        self._site.mkdir(exist_ok=True)
        self._stamp.touch()

    def refresh_python(self) -> None:
        compiled = shutil.ignore_patterns("*.so", "__pycache__")
        shutil.copytree(ROOT / "jaxlp", self._site / "jaxlp", ignore=compiled, dirs_exist_ok=True)
