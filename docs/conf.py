"""Sphinx's settings for the site: `sphinx-build --fail-on-warning docs site`."""

import attnzoo

project = "attnzoo"
release = attnzoo.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme = "furo"

default_role = "literal"  # docstrings mark code as Markdown does
autodoc_member_order = "bysource"
autodoc_typehints = "description"
autodoc_typehints_description_target = "documented_params"
autodoc_inherit_docstrings = False
myst_heading_anchors = 3
