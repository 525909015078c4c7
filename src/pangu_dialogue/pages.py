"""Self-contained HTML reports. Every value is escaped, so text from a corpus cannot inject markup."""

from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from pangu_dialogue.folders import write_text


def write_page(path: Path, template: Path, **values: Any) -> None:
    write_text(path, render_page(template, **values))


def render_page(template: Path, **values: Any) -> str:
    environment = Environment(
        loader=FileSystemLoader([template.parent, Path(__file__).parent]),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["thousands"] = "{:,}".format
    environment.globals["percent"] = lambda part, whole: round(100 * part / whole, 1) if whole else 0
    return environment.get_template(template.name).render(values)
