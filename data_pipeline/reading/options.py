"""What the user can say about a file when its content does not settle it."""

from dataclasses import dataclass

from pangu_dialogue.data_pipeline.reading.encoding import check_encoding
from pangu_dialogue.data_pipeline.reading.formats import FORMAT_NAMES
from pangu_dialogue.data_pipeline.reading.spacing import Spacing
from pangu_dialogue.errors import ConfigError


@dataclass(frozen=True)
class ReadOptions:
    """None means: detect it."""

    format: str | None = None
    encoding: str | None = None
    spacing: Spacing | None = None
    max_bad_share: float = 0.05

    def __post_init__(self) -> None:
        if self.format is not None and self.format not in FORMAT_NAMES:
            raise ConfigError(f"--format: {self.format!r} is unknown. Use one of {', '.join(FORMAT_NAMES)}.")
        if self.encoding is not None:
            check_encoding(self.encoding)


DETECT = ReadOptions()
