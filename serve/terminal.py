"""Chat in the terminal."""

import sys
from collections.abc import Iterator
from contextlib import suppress

from pangu_dialogue.console import notice, printable, warn
from pangu_dialogue.errors import PanguDialogueError
from pangu_dialogue.model.chatbot import Chatbot, conversation_of
from pangu_dialogue.model.options import DecodingOptions
from pangu_dialogue.model.replies.replying import Reply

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
                job = chatbot.replying(chatbot.request(conversation_of([*turns, said], system), options))
                shown = _show(chatbot.stream(job), interactive)
                # A blocked exchange must not steer the later replies.
                turns += [] if job.is_done and job.reply.source == "fallback" else [said, shown]
                if interactive and job.is_done:
                    _show_origin(job.reply)
            except PanguDialogueError as error:
                warn(str(error))


def _show(pieces: Iterator[str], interactive: bool) -> str:
    """On a terminal, Ctrl-C cuts the reply short."""
    reply = ""
    print(MODEL_LABEL if interactive else "", end="", flush=True)
    with suppress(*[KeyboardInterrupt] * interactive):
        for piece in pieces:
            reply += piece
            print(printable(piece if interactive else piece.replace("\n", " ")), end="", flush=True)
    print(flush=True)
    return reply


def _show_origin(reply: Reply) -> None:
    for note in (*[reply.source] * (reply.source != "generated"), *reply.facts):
        notice(f"  [{note}]", "dim")


def _read(prompt: str) -> str | None:
    try:
        return input(prompt).strip()
    except (EOFError, KeyboardInterrupt):
        return None
    except UnicodeDecodeError:
        raise PanguDialogueError(f"The input is not {sys.stdin.encoding} text. Convert it first.") from None
