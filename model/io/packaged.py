"""The model that is installed with the package."""

from pathlib import Path

BUILTIN = "builtin"
BUILTIN_FOLDER = Path(__file__).resolve().parents[1] / BUILTIN


def resolve_builtin(name: str | Path) -> str | Path:
    """Replace `builtin` with the packaged model's folder, unless the user has a folder of that name."""
    return BUILTIN_FOLDER if str(name) == BUILTIN and not Path(name).is_dir() else name
