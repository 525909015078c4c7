"""Every layout that `--format` can name. Where two fit a file equally well, the earlier one wins."""

from functools import partial

from pangu_dialogue.data_pipeline.readers.layouts import common, published
from pangu_dialogue.data_pipeline.readers.layouts.base import Layout

JSON_LAYOUTS = (
    Layout("kdconv", published.parse_kdconv, corpus="kdconv"),
    Layout("crosswoz", published.parse_crosswoz, corpus="crosswoz"),
    Layout("xpersona", published.parse_xpersona, corpus="xpersona"),
    Layout("naturalconv", published.parse_naturalconv, corpus="naturalconv"),
    Layout("duconv", published.parse_duconv, corpus="duconv"),
    Layout("webtext", published.parse_webtext, corpus="webtext2019zh"),
    Layout("baike", published.parse_baike, corpus="baike2018qa"),
    Layout("estc", published.parse_emotional_stc, corpus="emotional_stc"),
    Layout("lccc", published.parse_lccc),
    Layout("messages", common.parse_messages),
    Layout("sharegpt", common.parse_sharegpt),
    Layout("alpaca", common.parse_alpaca),
    Layout("luge", published.parse_luge),
    Layout("qa", common.parse_qa),
    Layout("turns", common.parse_turns),
)
DOUBAN = Layout("douban", published.parse_douban, corpus="douban", is_json=False)
RGC = Layout("rgc", published.parse_rgc, corpus="rgc", is_json=False)
STC = Layout("stc", published.parse_stc_pair, corpus="stc", is_json=False)
TSV = Layout("tsv", common.parse_tsv, is_json=False)
BLOCKS = Layout("blocks", common.parse_block, is_json=False)
TEXT = Layout("text", common.parse_text_line, is_json=False)
TEXT_LAYOUTS = {layout.name: layout for layout in (DOUBAN, RGC, STC, TSV, BLOCKS, TEXT)}

FORMAT_NAMES = sorted([*(layout.name for layout in JSON_LAYOUTS), *TEXT_LAYOUTS])
NAME_A_FORMAT = f"Name the layout with `data clean --format`: one of {', '.join(FORMAT_NAMES)}."


def json_layouts(name: str | None, columns: common.Columns | None) -> list[Layout]:
    """The layouts of JSON records and table rows that the user's options leave open."""
    if columns:
        return [Layout("qa", partial(common.parse_qa, columns=columns))]
    # Plain text in JSON is {"text": ...}, which the clean corpus's layout reads.
    return [
        layout for layout in JSON_LAYOUTS if name in (None, layout.name) or (name, layout.name) == ("text", "turns")
    ]
