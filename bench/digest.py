"""A digest of the code that decides a device's speed, which dates a measurement.

That is the C++ that its kernels are compiled from, and the Python that chooses routes and chunks.
"""

import ast
import functools
import hashlib
import pathlib
import re

ROOT = pathlib.Path(__file__).resolve().parent.parent
_TOKEN = re.compile(r'//[^\n]*|/\*.*?\*/|"(?:\\.|[^"\\\n])*"|\w+|\S', re.DOTALL)
# No timed call runs these parts of the package.
_UNTIMED = re.compile(r"(__init__|__main__|testing|linen|nnx)\.py|_check/.*|(.*/)?reference\w*\.py")
_EMPTY = "", "None"  # A newer Python has more fields, which hold one of these.


def _device_of(compiled: pathlib.Path) -> str:
    return "cuda" if compiled.suffix == ".cu" or compiled.name.startswith("cuda") else "cpu"


def _cpp_files(device: str, root: pathlib.Path) -> list[pathlib.Path]:
    """The compiled files, and every header that they include."""
    compiled = {*root.glob("cc/**/*.cc"), *root.glob("cc/**/*.cu")}
    compiled -= set(root.glob("cc/emulator/**/*"))
    pending = [path for path in compiled if _device_of(path) == device]
    found = set()
    while pending:
        path = pending.pop()
        if path not in found and path.exists():
            found.add(path)
            included = re.findall(r'^#include "(cc/.*?)"', path.read_text(), re.MULTILINE)
            pending += [root / name for name in included]
    return sorted(found)


def _python_files(root: pathlib.Path) -> list[pathlib.Path]:
    package = root / "jaxlp"
    files = sorted(package.rglob("*.py"))
    return [path for path in files if not _UNTIMED.fullmatch(path.relative_to(package).as_posix())]


@functools.cache
def _cpp_code(source: str) -> str:
    return " ".join(token for token in _TOKEN.findall(source) if not token.startswith(("//", "/*")))


@functools.cache
def _python_code(source: str) -> str:
    return _outline(ast.parse(source))


def _outline(node: object) -> str:
    """Like `ast.dump`, but without docstrings, and the same on every version of Python."""
    if isinstance(node, list):
        return ",".join(filter(None, map(_outline, node)))
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
        return ""
    if isinstance(node, ast.JoinedStr):  # Some versions pad an f-string with empty strings.
        parts = [part for part in node.values if getattr(part, "value", None) != ""]
        return f"f({_outline(parts)})"
    if not isinstance(node, ast.AST):
        return repr(node)
    fields = {name: _outline(value) for name, value in ast.iter_fields(node)}
    filled = ",".join(f"{name}=[{text}]" for name, text in fields.items() if text not in _EMPTY)
    return f"{type(node).__name__}({filled})"


def of_code(device: str, root: pathlib.Path = ROOT) -> str:
    """For "cpu" or "cuda". Comments, docstrings and layout do not count."""
    digest = hashlib.sha256(device.encode())
    for path in _cpp_files(device, root):
        digest.update(_cpp_code(path.read_text()).encode())
    for path in _python_files(root):
        digest.update(_python_code(path.read_text()).encode())
    return digest.hexdigest()[:16]
