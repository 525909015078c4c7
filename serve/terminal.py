"""Chat in the terminal."""

import sys
from contextlib import suppress

from pangu_dialogue.console import notice, printable, warn
from pangu_dialogue.errors import PanguDialogueError
from pangu_dialogue.model.chatbot import Chatbot
from pangu_dialogue.model.options import DecodingOptions

USER_LABEL, MODEL_LABEL = "你：", "模型："


def chat(chatbot: Chatbot, options: DecodingOptions, system: str | None = None) -> None:
    """Piped input gets one bare reply a line, so that scripts can use it too."""
    interactive = sys.stdin.isatty()
    if interactive:
        with suppress(ImportError):
            import readline  # noqa: F401 - without it, backspace erases half of a Chinese character.
        notice(f"Talking to {chatbot.name}. /reset starts a new conversation; /quit or Ctrl-D leaves.")
    turns: list[str] = []
    while (said := _read(USER_LABEL if interactive else "")) not in (None, "/quit", "/exit"):
        if said == "/reset":
            turns = []
        elif said:
            try:
                reply = chatbot.reply([*turns, said], system=system, decoding=options)
            except PanguDialogueError as error:
                warn(str(error))
                continue
            turns += [said, reply]
            shown = printable(reply)
            print(MODEL_LABEL + shown if interactive else shown.replace("\n", " "), flush=True)


def _read(prompt: str) -> str | None:
    try:
        return input(prompt).strip()
    except (EOFError, KeyboardInterrupt):
        return None
    except UnicodeDecodeError:
        raise PanguDialogueError(f"The input is not {sys.stdin.encoding} text. Convert it first.") from None
