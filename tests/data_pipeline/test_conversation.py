import pytest
from hypothesis import given
from hypothesis import strategies as st

from pangu_dialogue.data_pipeline.conversation import Conversation, Fact
from pangu_dialogue.data_pipeline.readers.layouts.common import parse_turns
from pangu_dialogue.data_pipeline.records import to_json

LABELS = {"u": "user", "a": "assistant"}


def conversation(speakers, **about):
    """A letter a turn: u and a are roles, - is no label, and any other is a name."""
    labels = None if "-" in speakers else [LABELS.get(each, each) for each in speakers]
    return Conversation.from_turns([str(at) for at in range(len(speakers))], labels, **about)


@pytest.mark.parametrize(
    ("speakers", "which", "replies"),
    [
        ("uaua", "auto", ["1", "3"]),
        ("uua", "auto", ["2"]),
        ("auaau", "auto", ["2\n3"]),
        ("uaua", "all", ["1", "2", "3"]),
        ("uauau", "last", ["3"]),
        ("XYaXa", "auto", ["2", "4"]),
        ("uXuX", "auto", ["1", "3"]),
        ("uu", "auto", []),
        ("----", "auto", ["1", "2", "3"]),
        ("-----", "assistant", ["1", "3"]),
        ("-----", "last", ["4"]),
        ("AABA", "auto", ["2", "3"]),
        ("AABA", "assistant", ["2"]),
        ("XYZX", "auto", ["1", "2", "3"]),
    ],
)
def test_replies_follow_the_speakers(speakers, which, replies):
    merged = conversation(speakers).merged()
    assert [merged.turns[at] for at in merged.replies(which)] == replies


def test_facts_follow_their_message_when_messages_merge():
    merged = conversation("uuaau", knowledge=[Fact("甲", turn=3), Fact("乙"), Fact("丙", turn=4)]).merged()
    assert [fact.turn for fact in merged.knowledge] == [1, None, 2] and merged.before(1).knowledge is None


@given(speakers=st.text("ua", min_size=2) | st.text("AB", min_size=2) | st.text("-", min_size=2), data=st.data())
def test_stored_piece_reads_back_with_the_same_speakers(speakers, data):
    start = data.draw(st.integers(0, len(speakers) - 1))
    piece = conversation(speakers, source="s", id="7", train_only=True).piece(start, len(speakers))
    assert parse_turns(to_json(piece)) == [piece]
