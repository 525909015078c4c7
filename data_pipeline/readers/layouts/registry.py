"""Every layout that `--format` can name.

To add a layout:

1. Write its parser, in `published.py` for a published corpus or in `common.py` for a general format. A parser takes one
   record and returns a list of conversations. It must raise BadRecord for a record of any other shape, because
   detection picks the layout that parses the most records. The helpers in `base.py` check types and raise for you.
   For a list of messages with speakers, see `common.parse_sharegpt` and `roles.labelled_conversation`.
2. List it below. A layout in JSON_LAYOUTS is then detected in JSON, JSON Lines, CSV, xlsx and Parquet records alike.
   One in TEXT_LAYOUTS works with `--format`; to have it detected too, add a test for it in `detection/plain_text.py`.
3. Add a row to the table in docs/corpora.md, and a sample to test_published_layouts.py or test_own_data.py.
"""

from functools import partial

from pangu_dialogue.data_pipeline.readers.columns import Columns
from pangu_dialogue.data_pipeline.readers.layouts import common, published
from pangu_dialogue.data_pipeline.readers.layouts.base import Layout

TURNS = Layout("turns", common.parse_turns)
# If two layouts fit a file equally well, the earlier one wins. Put a specific layout before a general one.
JSON_LAYOUTS = (
    Layout("kdconv", published.parse_kdconv, corpus="kdconv", publisher_keys=("attrs", "attrname", "attrvalue")),
    Layout("crosswoz", published.parse_crosswoz, corpus="crosswoz", publisher_keys=("sys-usr", "dialog_act")),
    Layout("xpersona", published.parse_xpersona, corpus="xpersona"),
    Layout(
        "naturalconv", published.parse_naturalconv, corpus="naturalconv", publisher_keys=("dialog_id", "document_id")
    ),
    Layout("duconv", published.parse_duconv, corpus="duconv", publisher_keys=("goal", "knowledge")),
    Layout(
        "webtext", published.parse_webtext, corpus="webtext2019zh", publisher_keys=("qid", "answer_id", "answerer_tags")
    ),
    Layout("baike", published.parse_baike, corpus="baike2018qa", publisher_keys=("qid", "category", "desc")),
    Layout("estc", published.parse_emotional_stc, corpus="emotional_stc"),
    Layout("lccc", published.parse_lccc),
    Layout("messages", common.parse_messages),
    Layout("sharegpt", common.parse_sharegpt),
    Layout("alpaca", common.parse_alpaca),
    Layout("luge", published.parse_luge),
    Layout("qa", common.parse_qa),
    TURNS,
)
DOUBAN = Layout("douban", published.parse_douban, corpus="douban", is_json=False)
RGC = Layout("rgc", published.parse_rgc, corpus="rgc", is_json=False)
STC = Layout("stc", published.parse_stc_pair, corpus="stc", is_json=False)
TSV = Layout("tsv", common.parse_tsv, is_json=False)
BLOCKS = Layout("blocks", common.parse_block, is_json=False)
TEXT = Layout("text", common.parse_text_line, is_json=False)
TEXT_LAYOUTS = {layout.name: layout for layout in (DOUBAN, RGC, STC, TSV, BLOCKS, TEXT)}

FORMAT_NAMES = sorted([*(layout.name for layout in JSON_LAYOUTS), *TEXT_LAYOUTS])
FORMAT_ADVICE = f"Name the layout with `data clean --format`: one of {', '.join(FORMAT_NAMES)}."


def json_layouts(name: str | None, columns: Columns | None) -> list[Layout]:
    """The layouts to try on JSON records and table rows, given the user's --format and --columns."""
    if columns:
        return [Layout("qa", partial(common.parse_qa, columns=columns))]
    if name == TEXT.name:  # Plain text in JSON is {"text": ...}, which the clean corpus's layout reads.
        return [TURNS]
    return [layout for layout in JSON_LAYOUTS if name in (None, layout.name)]
