"""Fills in PTX templates."""

from pathlib import Path
from typing import Any

import jinja2

# Jinja's usual delimiters collide with PTX's `{%r1, %r2}`.
_ENVIRONMENT = jinja2.Environment(
    block_start_string="<%",
    block_end_string="%>",
    variable_start_string="${",
    variable_end_string="}",
    comment_start_string="<#",
    comment_end_string="#>",
    trim_blocks=True,
    undefined=jinja2.StrictUndefined,
)


def render(template: Path, **values: Any) -> str:
    """A template can import macros from the files beside it."""
    environment = _ENVIRONMENT.overlay(loader=jinja2.FileSystemLoader(template.parent))
    return environment.get_template(template.name).render(values)
