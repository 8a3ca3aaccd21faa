"""Sphinx's settings for `make docs`. The sources are the repository's Markdown files, as GitHub shows them.

The README is the front page, and its table of pages is the site's menu. reference.py writes the API pages.
"""

import re
import shutil
import sys
from pathlib import Path

import pydantic
from sphinx.util import inspect

ROOT = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(ROOT), str(ROOT / "docs")]

import reference  # noqa: E402

project = html_title = "deepspeed (independent)"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "sphinx_copybutton"]
root_doc = "README"
include_patterns = ["README.md", "CONTRIBUTING.md", "docs/**"]
exclude_patterns = [".*", "build", "output"]  # This keeps the search for sources out of the environments.

myst_heading_anchors = 4
highlight_language = "text"
suppress_warnings = ["misc.highlighting_failure"]  # Excerpts of JSON are not valid JSON.
smartquotes_action = "D"  # Dashes only. Quotes in the text are often those of a JSON value.

default_role = "code"
python_maximum_signature_line_length = 90
toc_object_entries_show_parents = "hide"
napoleon_use_ivar = True

html_theme = "furo"
html_show_copyright = False
html_copy_source = False
html_use_index = False
html_domain_indices = False


def add_menus(app, page, source):
    """GitHub would show a toctree as text, so none is in the files. A page that the README omits is an error."""
    if page == root_doc:
        rows = "\n".join(re.findall(r"^\| \[.*", source[0], flags=re.MULTILINE))
        entries = "\n".join(dict.fromkeys(re.findall(r"\]\(([^)#]+)\.md[)#]", rows)))
        source[0] += f"\n```{{toctree}}\n:hidden:\n{entries}\n```\n"
    elif page == "docs/api":
        source[0] = re.sub(r"`deepspeed\.", r"{py:obj}\g<0>", source[0])
        source[0] += "\n## Pages\n\n```{toctree}\n:glob:\n:titlesonly:\napi/*\n```\n"


def link_pages(app, kind, name, value, options, lines):
    """A docstring that names a page links to it."""
    lines[:] = [re.sub(r"\bdocs/([\w-]+)\.md\b", r":doc:`/docs/\1`", line) for line in lines]


def escape_stars(app, kind, name, value, options, lines):
    """Of several arguments in one entry, napoleon escapes only the first one's stars."""
    lines[:] = [line.replace(":param **", r":param \*\*") for line in lines]


def shorten_signature(app, kind, name, value, options, signature, returns):
    """pydantic would list every key of a config section, with its validators. docs/config.md has the keys."""
    if kind == "class" and issubclass(value, pydantic.BaseModel):
        own = inspect.signature(value.__init__, bound_method=True)
        return inspect.stringify_signature(own, show_return_annotation=False), None
    return None


def copy_front_page(app, error):
    if error is None:
        shutil.copyfile(app.outdir / f"{root_doc}.html", app.outdir / "index.html")


def setup(app):
    app.connect("builder-inited", lambda app: reference.write_pages(ROOT / "docs" / "api"))
    app.connect("source-read", add_menus)
    app.connect("autodoc-process-docstring", link_pages)
    app.connect("autodoc-process-docstring", escape_stars)
    app.connect("autodoc-process-signature", shorten_signature)
    app.connect("build-finished", copy_front_page)
