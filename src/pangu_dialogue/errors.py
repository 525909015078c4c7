"""Errors that the user can fix. Each message gives the place, the cause and the fix."""


class PanguDialogueError(Exception):
    """Commands print this without a traceback and exit with status 2."""


class ConfigError(PanguDialogueError):
    """A recipe, a rules file or an option is wrong."""


class CorpusError(PanguDialogueError):
    """A corpus is missing, empty or unreadable."""


class ModelError(PanguDialogueError):
    """A model, a tokenizer or a checkpoint does not load."""


class OutputError(PanguDialogueError):
    """An output folder cannot be written without losing something."""


def first_line(error: BaseException) -> str:
    """The first line of a library's error message, for quoting in one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0][:300].rstrip(". ") if lines else type(error).__name__
