"""The direction of imports, as docs/architecture.md gives it."""

import ast
import graphlib
import re
import tomllib

from absl.testing import absltest

import jaxlp
from tests import support

PACKAGE = support.ROOT / "jaxlp"
INTERNALS = PACKAGE / "_core" / "jax_internals"
MAY_IMPORT = {"_core": {"_core"}, "_loss": {"_core", "_loss", "_rows"}, "_rows": {"_core", "_rows"}}
MAY_IMPORT["_check"] = {*MAY_IMPORT, "_check", "testing"}  # `python -m jaxlp` calls every family.


def name_of(path):
    return ".".join(path.relative_to(support.ROOT).with_suffix("").parts).removesuffix(".__init__")


MODULES = {name_of(path): path for path in PACKAGE.rglob("*.py")}


def imports(path):
    """The modules of jaxlp that a file imports."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names if alias.name in MODULES)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            for alias in node.names:
                submodule = f"{node.module}.{alias.name}"
                yield from [name for name in (submodule, node.module) if name in MODULES][:1]


class LayoutTest(absltest.TestCase):
    def test_losses_import_rows_and_never_the_reverse(self):
        packages = {path.parent.name for path in PACKAGE.glob("*/__init__.py")}
        self.assertSameElements(packages, MAY_IMPORT)
        for package, allowed in MAY_IMPORT.items():
            found = {name for path in (PACKAGE / package).rglob("*.py") for name in imports(path)}
            self.assertSameElements(
                {name.partition(".")[2].partition(".")[0] for name in found}, allowed
            )

    def test_reference_shares_no_arithmetic_with_what_it_specifies(self):
        """Beside the core, it may take types, constants and the checks of arguments."""
        paths = sorted(PACKAGE.glob("_*/**/reference*.py"))
        self.assertNotEmpty(paths)
        for path in paths:
            for node in ast.walk(ast.parse(path.read_text())):
                family = re.match(
                    r"jaxlp\._(loss|rows)(?!\.reference)", getattr(node, "module", "")
                )
                for alias in node.names if family else ():
                    self.assertRegex(alias.name, "^([A-Z]|check_|arguments$)", path)

    def test_one_folder_uses_the_internals_of_jax(self):
        internals = re.compile(r"jax\.(_src|core|extend|interpreters|config\.values)\b|\.aval\b")
        users = {name for name, path in MODULES.items() if internals.search(path.read_text())}
        self.assertEqual({MODULES[name].parent for name in users}, {INTERNALS})

    def test_each_use_of_the_internals_has_a_test(self):
        nodes = (n for path in INTERNALS.glob("*.py") for n in ast.parse(path.read_text()).body)
        functions = (node.name for node in nodes if isinstance(node, ast.FunctionDef))
        public = {name for name in functions if not name.startswith("_")}
        tests = (support.ROOT / "tests/operations/jax_internals_test.py").read_text()
        self.assertNotEmpty(public)
        self.assertContainsSubset(public, re.findall(r"(?:primitives|tracing)\.(\w+)", tests))

    def test_parts_of_the_loss_import_only_those_below(self):
        order = ["softmax", "pair", "draw", "head"]
        for place, part in enumerate(order):
            found = {
                name for path in (PACKAGE / "_loss" / part).glob("*.py") for name in imports(path)
            }
            above = {*order[place + 1 :], "early", "over_tokens", "tokens", "logits", "arguments"}
            self.assertNotEmpty(found)
            self.assertNoCommonElements(
                {name.split(".")[2] for name in found if "_loss" in name}, above
            )

    def test_no_cycles(self):
        graph = {name: set(imports(path)) for name, path in MODULES.items()}
        self.assertLen(list(graphlib.TopologicalSorter(graph).static_order()), len(MODULES))

    def test_version_is_the_packages(self):
        project = tomllib.loads((support.ROOT / "pyproject.toml").read_text())["project"]
        self.assertEqual(jaxlp.__version__, project["version"])


if __name__ == "__main__":
    absltest.main()
