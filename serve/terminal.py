"""Chat in the terminal."""

import sys
from collections.abc import Iterator
from contextlib import suppress

from pangu_dialogue.console import notice, printable, warn
from pangu_dialogue.data_pipeline.conversation import ASSISTANT, USER
from pangu_dialogue.decoding import DecodingOptions
from pangu_dialogue.errors import PanguDialogueError
from pangu_dialogue.model.chat.chatbot import Chatbot
from pangu_dialogue.model.chat.messages import conversation_of
from pangu_dialogue.model.chat.reply import Reply, ReplyChunk

USER_LABEL, MODEL_LABEL = "你：", "模型："


def chat(chatbot: Chatbot, options: DecodingOptions, system: str | None = None) -> None:
    """Piped input gets one bare reply a line, so that scripts can use it too."""
    interactive = sys.stdin.isatty()
    if interactive:
        with suppress(ImportError):
            import readline  # noqa: F401 - without it, backspace erases half of a Chinese character.
        notice(f"Talking to {chatbot.name}. /reset starts a new conversation; /quit or Ctrl-D leaves.")
    messages: list[dict[str, str]] = []
    while (said := _read(USER_LABEL if interactive else "")) not in (None, "/quit", "/exit"):
        if said == "/reset":
            messages = []
        elif said:
            try:
                asked = [*messages, {"role": USER, "content": said}]
                request = chatbot.prepare(conversation_of(asked, system), options)
                if request.context.system != (system or None) and not messages:
                    warn("The safety check has left a part of --system out. Reword it, or allow it in a --safety file.")
                shown, reply = _show(chatbot.stream(request), interactive)
                if not (reply and reply.source == "fallback"):  # A blocked exchange stays out of the history.
                    messages = [*asked, {"role": ASSISTANT, "content": shown}]
                if interactive and reply:
                    _show_origin(reply)
            except PanguDialogueError as error:
                warn(str(error))


def _show(chunks: Iterator[ReplyChunk], interactive: bool) -> tuple[str, Reply | None]:
    """Prints a reply as it arrives. Returns the printed text, and the reply unless Ctrl-C has cut it short."""
    shown, reply = "", None
    print(MODEL_LABEL if interactive else "", end="", flush=True)
    with suppress(*[KeyboardInterrupt] if interactive else []):
        for text, _, output in chunks:
            shown, reply = shown + text, output.chosen.as_reply() if output else None
            print(printable(text if interactive else text.replace("\n", " ")), end="", flush=True)
    print(flush=True)
    return shown, reply


def _show_origin(reply: Reply) -> None:
    for note in reply.facts if reply.source == "generated" else (reply.source, *reply.facts):
        notice(f"  [{note}]", "dim")


def _read(prompt: str) -> str | None:
    try:
        return input(prompt).strip()
    except (EOFError, KeyboardInterrupt):
        return None
    except UnicodeDecodeError:
        raise PanguDialogueError(f"The input is not {sys.stdin.encoding} text. Convert it first.") from None
