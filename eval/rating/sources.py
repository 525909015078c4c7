"""Make rating tasks from finished dialogues: a self-chat, a static evaluation or any corpus."""

from collections.abc import Sequence
from pathlib import Path

from pangu_dialogue.console import printable, warn
from pangu_dialogue.data_pipeline.conversation import Conversation, LossTurns
from pangu_dialogue.data_pipeline.readers.inputs import Input
from pangu_dialogue.errors import CorpusError
from pangu_dialogue.eval.data.items import seeded_hash
from pangu_dialogue.eval.data.json_records import read_records
from pangu_dialogue.eval.data.outputs import DIALOGUES_FILE, SELF_CHAT, STATIC_EVALUATION, Chat, read_complete_report
from pangu_dialogue.eval.data.replies import read_replies
from pangu_dialogue.eval.rating.form import Task, Transcript


def holds_dialogues(name: str) -> bool:
    """Whether a SOURCE argument names finished dialogues, and not a model or an endpoint."""
    path = Path(name)
    return path.exists() and not any(
        (path / file).exists() for file in ("config.json", "config.yaml", "model/config.json")
    )


def _dialogues(path: Path) -> list[tuple[str | None, list[str], Sequence[int]]]:
    """For each dialogue: its domain, its turns and the indices of the turns to rate."""
    if STATIC_EVALUATION.read_manifest(path):
        return [(line.domain, [*line.context, line.hypothesis], [len(line.context)]) for line in read_replies(path)]
    if manifest := read_complete_report(SELF_CHAT, path):
        chats = read_records(path / DIALOGUES_FILE, Chat, '{"turns": ["…", "…"]}')
        # With a partner, rate only the model's turns. The model is the one that answers the opener.
        which: LossTurns = "all" if manifest["model"] == manifest["partner"] else "assistant"
        return [(chat.domain, chat.turns, Conversation.from_turns(chat.turns).replies(which)) for chat in chats]
    merged = (record.merged() for record in Input(path).for_evaluation() if isinstance(record, Conversation))
    return [(dialogue.domain, dialogue.turns, replies) for dialogue in merged if (replies := dialogue.replies())]


def _transcripts(path: Path) -> list[tuple[str | None, Transcript]]:
    """The system's name includes a hash of the text, because another model may later overwrite the same folder."""
    dialogues = _dialogues(path)
    content = seeded_hash(0, *(turn for _, turns, _ in dialogues for turn in turns))
    name = f"{printable(path.resolve().name)} ({content % 16**6:06x})"
    return [(domain, Transcript(system=name, turns=turns, rated=list(rated))) for domain, turns, rated in dialogues]


def _opening(transcript: Transcript) -> tuple[str, ...]:
    return tuple(transcript.turns[: transcript.rated[0]])


def tasks_from(paths: Sequence[Path], samples: int | None, seed: int, *, side_by_side: bool) -> list[Task]:
    """Return the tasks shuffled, so that a rater cannot tell the systems apart by their order.

    With `side_by_side`, each task pairs two dialogues that have the same opening.
    """
    sources = [sorted(_transcripts(path), key=lambda pair: seeded_hash(seed, *_opening(pair[1]))) for path in paths]
    if side_by_side:
        sources.sort(key=lambda source: [transcript.system for _, transcript in source[:1]])
        others = {_opening(transcript): transcript for _, transcript in sources[1]}
        pairs = [
            (domain, [first, others.pop(_opening(first))]) for domain, first in sources[0] if _opening(first) in others
        ]
        if pairs and (single := sum(map(len, sources)) - 2 * len(pairs)):
            warn(f"{single:,} dialogues have none that begins alike on the other side, and are left out.")
        tasks = [Task(domain=domain, transcripts=pair) for domain, pair in pairs[:samples]]
    else:
        tasks = [Task(domain=domain, transcripts=[only]) for source in sources for domain, only in source[:samples]]
    if side_by_side and not tasks:
        raise CorpusError(f"{paths[0]}, {paths[1]}: no two dialogues begin alike. Make both from the same openers.")
    if paths and not tasks:
        raise CorpusError(f"{paths[0]}: it has nothing to rate. Give dialogues of two turns or more.")
    return sorted(tasks, key=lambda task: seeded_hash(seed, *task.transcripts[0].turns, task.transcripts[0].system))
