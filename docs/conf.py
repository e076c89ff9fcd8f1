"""Sphinx's settings. The pages are plain Markdown, and the reference is made from docstrings."""

import pathlib
import re
import sys
from typing import Any

# A checkout documents its own sources, whichever jaxlp is installed.
sys.path.insert(0, str(pathlib.Path(__file__).parent.parent))

project = "jaxlp"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme = "furo"
html_title = "jaxlp"
html_show_copyright = False
myst_heading_anchors = 3

# In a docstring, a name in backticks links to its entry if it has one.
default_role = "py:obj"
highlight_language = "python"
napoleon_custom_sections = ["Edge cases", ("Attributes", "params_style")]
autodoc_member_order = "bysource"
autodoc_preserve_defaults = True
autodoc_typehints = "none"  # The docstrings give shapes and dtypes, which say more.
autodoc_mock_imports = ["flax"]
toc_object_entries_show_parents = "hide"

_HIDDEN_DIRECTIVES = re.compile(r"<!-- sphinx\n(.*?)\n-->", re.DOTALL)
_LINK_TO_DOCSTRING = re.compile(r"\[(`jaxlp\.[\w.]+`)\]\(\.\./jaxlp/[\w/]+\.py\)")


def _for_sphinx(app: Any, name: str, source: list[str]) -> None:
    """On a code host, a page hides its directives in comments and links to the source files."""
    page = _HIDDEN_DIRECTIVES.sub(r"```{eval-rst}\n\1\n```", source[0])
    source[0] = _LINK_TO_DOCSTRING.sub(r"{py:obj}\1", page)


def setup(app: Any) -> None:
    app.connect("source-read", _for_sphinx)
