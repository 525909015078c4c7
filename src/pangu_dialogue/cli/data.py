"""pangu-dialogue data ..."""

import json
from pathlib import Path
from typing import Annotated, Any

from rich import box
from rich.table import Column, Table
from typer import Argument, Option, Typer

from pangu_dialogue.cli.arguments import Inputs, Json, Out, Overwrite
from pangu_dialogue.console import ProgressBar, notice, printable, stdout, warn
from pangu_dialogue.data_pipeline.cleaning.executors.pools import ExecutorKind
from pangu_dialogue.data_pipeline.export import export_messages
from pangu_dialogue.data_pipeline.readers.inputs import Input, Selection
from pangu_dialogue.data_pipeline.readers.options import DETECT, ReadOptions, parse_columns
from pangu_dialogue.data_pipeline.readers.spacing import Spacing
from pangu_dialogue.data_pipeline.records import TEST, VALID, to_json
from pangu_dialogue.data_pipeline.stats import CorpusStats

app = Typer(help="Fetch, clean and measure corpora.", no_args_is_help=True)

Format = Annotated[str | None, Option("--format", metavar="F", help="The layout, if its content leaves it open.")]
Encoding = Annotated[str | None, Option(metavar="NAME", help="The text encoding, if it is misjudged.")]
SpacingOption = Annotated[Spacing | None, Option(help="How the text was segmented, if it is misjudged.")]
ColumnsOption = Annotated[
    str | None, Option(metavar="Q,A", help="The question and answer columns, by header or number.")
]
MaxBadShare = Annotated[
    float, Option(min=0, max=1, metavar="SHARE", help="Stop past this share of bad records in a file.")
]


@app.command()
def fetch(
    name: Annotated[str, Argument(metavar="NAME", help="The corpus: kdconv, smile, crosswoz or xpersona.")],
    out: Out,
    mirror: Annotated[str | None, Option(metavar="URL", help="Another server with the same files.")] = None,
    overwrite: Overwrite = False,
) -> None:
    """Download a corpus from its publisher and verify it."""
    from pangu_dialogue.data_pipeline import fetch as fetching

    corpus = fetching.published_corpus(name)
    fetching.fetch(corpus, out, mirror=mirror, overwrite=overwrite)
    notice(f"Verified {len(corpus.blob_ids)} files in {out}: {corpus.credit}.")


@app.command()
def clean(
    inputs: Inputs,
    out: Out,
    layout: Format = None,
    rules: Annotated[
        str | None,
        Option(
            metavar="default|social|none|FILE", help="Without it, Weibo and Douban text gets social, all else default."
        ),
    ] = None,
    train_only: Annotated[
        list[Path] | None,
        Option(metavar="INPUT", help="More data, such as an FAQ, that is never held out. Repeatable."),
    ] = None,
    exclude: Annotated[
        list[Path] | None, Option(metavar="INPUT", help="Keep whatever this holds out of training. Repeatable.")
    ] = None,
    holdout: Annotated[
        float, Option(min=0, max=0.45, metavar="SHARE", help="Make each missing valid and test split from this share.")
    ] = 0.0,
    workers: Annotated[int | None, Option(min=1, metavar="N", help="Processes to use. By default, one a core.")] = None,
    executor: Annotated[ExecutorKind, Option(help="ray spreads the work over a Ray cluster.")] = ExecutorKind.LOCAL,
    encoding: Encoding = None,
    spacing: SpacingOption = None,
    columns: ColumnsOption = None,
    max_bad_share: MaxBadShare = DETECT.max_bad_share,
    overwrite: Overwrite = False,
) -> None:
    """Turn raw corpora into a clean corpus, with a report of what was changed and dropped."""
    from pangu_dialogue.data_pipeline.cleaning.config import CleaningConfig
    from pangu_dialogue.data_pipeline.cleaning.pipeline import clean_corpus
    from pangu_dialogue.data_pipeline.cleaning.report.summary import summary_line
    from pangu_dialogue.data_pipeline.cleaning.rule_sets import RuleChoice

    options = ReadOptions(layout, encoding, spacing, max_bad_share, parse_columns(columns))
    config = CleaningConfig(
        rules=RuleChoice(rules),
        inputs=[Input(path, options) for path in inputs],
        train_only=[Input(path, options) for path in train_only or ()],
        excluded=[Input(path) for path in exclude or ()],
        holdout=holdout,
    )
    report = clean_corpus(config, out, workers=workers, executor=executor, overwrite=overwrite)
    if report["passed_over"]:
        notice(f"Not read as corpus files: {', '.join(Path(name).name for name in report['passed_over'][:8])}.")
    if report["written"].keys() == {"test"}:
        warn("By its name, all of this is a test split, so nothing is left to train on. Rename it if it is not one.")
    elif holdout and (missing := [split for split in (VALID, TEST) if split not in report["written"]]):
        warn(
            f"--holdout could not make {' or '.join(missing)}: too few dialogues have answers that are given only once."
        )
    notice(f"{summary_line(report)}\nThe report is {out / 'report.html'}")


@app.command()
def stats(
    inputs: Inputs,
    as_json: Json = False,
    layout: Format = None,
    encoding: Encoding = None,
    spacing: SpacingOption = None,
    columns: ColumnsOption = None,
    max_bad_share: MaxBadShare = DETECT.max_bad_share,
) -> None:
    """Count the dialogues, turns and characters of each corpus, over all its splits."""
    options = ReadOptions(layout, encoding, spacing, max_bad_share, parse_columns(columns))
    counted = CorpusStats()
    with ProgressBar("Counting", None, "records") as progress:
        for source in [Input(path, options) for path in inputs]:
            counted.add_stored(to_json(record) for record in progress.counting(Selection(source, None)))
    corpora, total = counted.summary(), counted.overall().summary()
    if as_json:
        print(json.dumps({"corpora": corpora, "total": total}))
    else:
        stdout.print(_stats_table([*corpora.items(), *([("all", total)] if len(corpora) > 1 else [])]))


def _stats_table(corpora: list[tuple[str, dict[str, Any]]]) -> Table:
    table = Table(
        Column("Corpus", overflow="fold"),
        box=box.SIMPLE_HEAD,
        padding=(0, 0, 0, 1),
        caption="Spreads are minimum / mean / maximum.",
    )
    counts = [key for key in ("dialogues", "documents", "turns", "characters") if any(row[key] for _, row in corpora)]
    for title in (*map(str.capitalize, counts), "Characters\nper turn", "Turns per\ndialogue"):
        table.add_column(title, justify="right", no_wrap=True)
    for name, row in corpora:
        spreads = (
            row[key] and "{min}/{mean:.1f}/{max}".format(**row[key]) for key in ("turn_length", "turns_per_dialogue")
        )
        table.add_row(printable(name), *(f"{row[key]:,}" for key in counts), *spreads)
    return table


@app.command()
def export(inputs: Inputs, out: Out, overwrite: Overwrite = False) -> None:
    """Write dialogues as OpenAI `messages`, one JSON Lines file for each split."""
    written, documents = export_messages([Input(path) for path in inputs], out, overwrite=overwrite)
    if documents:
        warn(f"{documents:,} plain texts were left out, since they have no form as messages.")
    notice(f"Wrote {', '.join(f'{split} {count:,}' for split, count in written.items())} to {out}")
