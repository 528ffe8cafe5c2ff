"""The site: the README, the executed lessons and the docs. It needs no server and no network."""

import json
import shutil
from pathlib import Path
from typing import Any

project = html_title = "Fine-tune Clinic"
extensions = ["myst_nb", "sphinx.ext.autodoc"]
root_doc = "README"
include_patterns = ["README.md", "CONTRIBUTING.md", "docs/*.md", "data/*.md", "notebooks/*.ipynb"]
html_theme = "furo"
html_static_path = html_css_files = ["site.css"]
html_show_copyright = html_copy_source = False
nb_execution_mode = "off"
nb_render_text_lexer = "none"  # a broken model can write anything, an escape character included
myst_heading_anchors = 3
default_role = "code"
autodoc_typehints = "none"
autodoc_preserve_defaults = True

# This is added here, because the README has to read well on GitHub too.
_NAVIGATION = """
```{toctree}
:caption: Lessons
:hidden:
:glob:
notebooks/*
```

```{toctree}
:caption: Manual
:hidden:
docs/running
docs/your-data
docs/preflight
docs/tokenizer
docs/vocabulary
docs/helpers
docs/teaching
docs/regression
data/README
CONTRIBUTING
```
"""


def _signatures() -> str:
    import companion

    entries = (
        f".. auto{'class' if name[0].isupper() else 'function'}:: companion.{name}\n"
        for name in companion.__all__
    )
    return "\n## Signatures\n\n```{eval-rst}\n" + "\n".join(entries) + "```\n"


def _with_alt_text(text: str) -> str:
    """MyST-NB looks for a figure's alt text on the cell, and a notebook has it on the output."""
    notebook = json.loads(text)
    for cell in notebook["cells"]:
        for output in cell.get("outputs", []):
            if figure := output.get("metadata", {}).get("image/png"):
                cell["metadata"]["mystnb"] = {"image": {"alt": figure["alt"]}}
    return json.dumps(notebook)


def _complete(_app: Any, name: str, source: list[str]) -> None:
    if name == root_doc:
        source[0] += _NAVIGATION
    elif name == "docs/helpers":
        source[0] += _signatures()
    elif name.startswith("notebooks/"):
        source[0] = _with_alt_text(source[0])


def _write_index(app: Any, error: Exception | None) -> None:
    if error is None:
        shutil.copy(Path(app.outdir, f"{root_doc}.html"), Path(app.outdir, "index.html"))


def setup(app: Any) -> None:
    app.connect("source-read", _complete)
    app.connect("build-finished", _write_index)
