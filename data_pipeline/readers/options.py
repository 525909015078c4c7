"""The user's overrides for what is otherwise detected from a file's content."""

from dataclasses import dataclass

from pangu_dialogue.data_pipeline.readers.columns import Columns
from pangu_dialogue.data_pipeline.readers.containers.text import check_encoding
from pangu_dialogue.data_pipeline.readers.layouts.registry import FORMAT_NAMES
from pangu_dialogue.data_pipeline.readers.spacing import Spacing
from pangu_dialogue.errors import ConfigError


@dataclass(frozen=True)
class ReadOptions:
    """A field that is None is detected."""

    format: str | None = None
    encoding: str | None = None
    spacing: Spacing | None = None
    max_bad_share: float = 0.05
    columns: Columns | None = None

    def __post_init__(self) -> None:
        if self.format is not None and self.format not in FORMAT_NAMES:
            raise ConfigError(f"--format: {self.format!r} is unknown. Use one of {', '.join(FORMAT_NAMES)}.")
        if self.encoding is not None:
            check_encoding(self.encoding)
        if self.columns is not None and self.format not in (None, "qa"):
            raise ConfigError(f"--columns names the columns of the qa format, not of {self.format}. Drop --format.")


def parse_columns(text: str | None) -> Columns | None:
    if text is None:
        return None
    names = [name.strip() for name in text.replace("，", ",").split(",")]
    if len(names) != 2 or not all(names) or names[0] == names[1]:
        raise ConfigError(f"--columns {text}: expected two names or numbers, such as 提问,回复 or 2,3.")
    return names[0], names[1]


DETECT = ReadOptions()
