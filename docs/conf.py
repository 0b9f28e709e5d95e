"""Sphinx's settings for `make docs`.

The site's source folder is the repository's root, so a relative link means the same on the site as in the repository.
A link to a file that is not a page gets a copy of that file.
"""

import re
import shutil
from importlib.metadata import version as installed_version
from pathlib import Path

project = "kronos-rt"
release = installed_version("kronos-rt")
extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]

root_doc = "README"
include_patterns = ["README.md", "CONTRIBUTING.md", "CHANGELOG.md", "docs/**", "kronos_rt/model/demo/README.md"]
exclude_patterns = [".*", "build", "**/.ipynb_checkpoints"]

myst_heading_anchors = 4
smartquotes = False  # They would turn the "--" of an option into a dash.
nb_execution_mode = "off"  # The notebook holds its outputs, and the tests run it.

default_role = "code"  # Docstrings put code in single backticks.
autodoc_default_options = {"members": True}
autodoc_member_order = "bysource"
autodoc_typehints = "description"
autodoc_typehints_description_target = "documented_params"
napoleon_use_ivar = True
python_use_unqualified_type_names = True
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = f"kronos-rt {release}"
html_static_path = ["static"]
html_css_files = ["site.css"]
html_show_copyright = False
html_copy_source = False


def add_menu(app, name, source):
    """Make the site's menu from the table under the README's heading "Manual"."""
    if name != root_doc:
        return
    table = source[0].partition("\n## Manual\n")[2]
    for topic, links in re.findall(r"^\| (\w+) \| (\[.*) \|$", table, re.MULTILINE):
        pages = "\n".join(f"{title} <{path}>" for title, path in re.findall(r"\[(.*?)\]\((.*?)\)", links))
        source[0] += f"\n```{{toctree}}\n:hidden:\n:caption: {topic}\n\n{pages}\n```\n"


def add_index(app, error):
    """Make the README the page that a browser opens first."""
    if error is None:
        shutil.copy(Path(app.outdir, f"{root_doc}.html"), Path(app.outdir, "index.html"))


def setup(app):
    app.connect("source-read", add_menu)
    app.connect("build-finished", add_index)
