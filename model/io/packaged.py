"""The model that is installed with the package."""

from pathlib import Path

BUILTIN = "builtin"
BUILTIN_FOLDER = Path(__file__).resolve().parents[1] / BUILTIN


def unless_builtin(name: str | Path) -> str | Path:
    """The packaged model's folder in place of `builtin`. A folder of the user's with that name comes first."""
    return BUILTIN_FOLDER if str(name) == BUILTIN and not Path(name).is_dir() else name
