"""Every layout that `--format` can name. Where two fit a file equally well, the earlier one wins."""

from pangu_dialogue.data_pipeline.reading import layouts
from pangu_dialogue.data_pipeline.reading.layouts import Layout

JSON_LAYOUTS = (
    Layout("kdconv", layouts.parse_kdconv, corpus="kdconv"),
    Layout("lccc", layouts.parse_lccc),
    Layout("turns", layouts.parse_turns),
)
DOUBAN = Layout("douban", layouts.parse_douban, corpus="douban", is_json=False)
TSV = Layout("tsv", layouts.parse_tsv, is_json=False)
STC = Layout("stc", layouts.parse_stc_pair, corpus="stc", is_json=False)
TEXT_LAYOUTS = (DOUBAN, TSV, STC)

FORMAT_NAMES = sorted({layout.name for layout in (*JSON_LAYOUTS, *TEXT_LAYOUTS)})
