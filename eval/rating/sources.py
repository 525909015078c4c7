"""Finished dialogues as tasks: from a self-chat, a static evaluation or any corpus."""

from collections.abc import Sequence
from pathlib import Path

from pangu_dialogue.console import printable, warn
from pangu_dialogue.data_pipeline.conversation import Conversation, LossTurns
from pangu_dialogue.data_pipeline.readers.inputs import Input
from pangu_dialogue.errors import CorpusError
from pangu_dialogue.eval.data.items import seeded_hash
from pangu_dialogue.eval.data.json_records import read_records
from pangu_dialogue.eval.data.outputs import DIALOGUES_FILE, SELF_CHAT, STATIC_EVALUATION, Chat, complete_report
from pangu_dialogue.eval.data.replies import read_replies
from pangu_dialogue.eval.rating.form import Task, Transcript


def holds_dialogues(name: str) -> bool:
    """As against a model or an endpoint."""
    path = Path(name)
    return path.exists() and not any(
        (path / each).exists() for each in ("config.json", "config.yaml", "model/config.json")
    )


def _dialogues(path: Path) -> list[tuple[str | None, list[str], Sequence[int]]]:
    """The domain and the turns of each, and which of those are the system's."""
    if STATIC_EVALUATION.read_manifest(path):
        return [(each.domain, [*each.context, each.hypothesis], [len(each.context)]) for each in read_replies(path)]
    if manifest := complete_report(SELF_CHAT, path):
        chats = read_records(path / DIALOGUES_FILE, Chat, '{"turns": ["…", "…"]}')
        # A partner's turns are not the model's, which answers the opener.
        which: LossTurns = "all" if manifest["model"] == manifest["partner"] else "assistant"
        return [(chat.domain, chat.turns, Conversation.from_turns(chat.turns).replies(which)) for chat in chats]
    merged = (each.merged() for each in Input(path).for_evaluation() if isinstance(each, Conversation))
    return [(each.domain, each.turns, replies) for each in merged if (replies := each.replies())]


def _transcripts(path: Path) -> list[tuple[str | None, Transcript]]:
    """The system is named by content too, since a folder may be written again by another model."""
    dialogues = _dialogues(path)
    content = seeded_hash(0, *(turn for _, turns, _ in dialogues for turn in turns))
    name = f"{printable(path.resolve().name)} ({content % 16**6:06x})"
    return [(domain, Transcript(system=name, turns=turns, rated=list(rated))) for domain, turns, rated in dialogues]


def _start(transcript: Transcript) -> tuple[str, ...]:
    return tuple(transcript.turns[: transcript.rated[0]])


def tasks_from(paths: Sequence[Path], samples: int | None, seed: int, *, side_by_side: bool) -> list[Task]:
    """Shuffled, so that a rater cannot tell the systems by their order. Side by side, dialogues that begin alike."""
    sources = [sorted(_transcripts(path), key=lambda each: seeded_hash(seed, *_start(each[1]))) for path in paths]
    if side_by_side:
        sources.sort(key=lambda source: [transcript.system for _, transcript in source[:1]])
        others = {_start(transcript): transcript for _, transcript in sources[1]}
        pairs = [(domain, [own, others.pop(_start(own))]) for domain, own in sources[0] if _start(own) in others]
        if pairs and (single := sum(map(len, sources)) - 2 * len(pairs)):
            warn(f"{single:,} dialogues have none that begins alike on the other side, and are left out.")
        tasks = [Task(domain=domain, transcripts=pair) for domain, pair in pairs[:samples]]
    else:
        tasks = [Task(domain=domain, transcripts=[own]) for source in sources for domain, own in source[:samples]]
    if side_by_side and not tasks:
        raise CorpusError(f"{paths[0]}, {paths[1]}: no two dialogues begin alike. Make both from the same openers.")
    if paths and not tasks:
        raise CorpusError(f"{paths[0]}: it has nothing to rate. Give dialogues of two turns or more.")
    return sorted(tasks, key=lambda task: seeded_hash(seed, *task.transcripts[0].turns, task.transcripts[0].system))
