"""pangu-dialogue data ..."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from pangu_dialogue.cli.arguments import Inputs, Out
from pangu_dialogue.console import notice
from pangu_dialogue.data_pipeline.reading.options import DETECT, ReadOptions
from pangu_dialogue.data_pipeline.reading.spacing import Spacing

app = Typer(help="Fetch, clean and measure corpora.", no_args_is_help=True)

Format = Annotated[str | None, Option("--format", metavar="F", help="The layout, if its content leaves it open.")]
Encoding = Annotated[str | None, Option(metavar="NAME", help="The text encoding, if it is misjudged.")]
SpacingOption = Annotated[Spacing | None, Option(help="How the text was segmented, if it is misjudged.")]
MaxBadShare = Annotated[
    float, Option(min=0, max=1, metavar="SHARE", help="Stop past this share of bad records in a file.")
]


@app.command()
def fetch(
    name: Annotated[str, Argument(metavar="NAME", help="The corpus: kdconv.")],
    out: Out,
    mirror: Annotated[str | None, Option(metavar="URL", help="Another server with the same files.")] = None,
) -> None:
    """Download a corpus from its publisher and verify it."""
    from pangu_dialogue.data_pipeline import fetch as fetching

    corpus = fetching.published_corpus(name)
    fetching.fetch(corpus, out, mirror=mirror)
    notice(f"Verified {len(corpus.blob_ids)} files in {out}: {corpus.credit}.")


@app.command()
def clean(
    inputs: Inputs,
    out: Out,
    layout: Format = None,
    rules: Annotated[str, Option(metavar="default|none|FILE", help="Which rules to apply.")] = "default",
    exclude: Annotated[
        list[Path] | None, Option(metavar="INPUT", help="Keep whatever this holds out of training. Repeatable.")
    ] = None,
    holdout: Annotated[
        float, Option(min=0, max=0.45, metavar="SHARE", help="Make each missing valid and test split from this share.")
    ] = 0.0,
    workers: Annotated[int | None, Option(min=1, metavar="N", help="Processes to use. By default, one a core.")] = None,
    encoding: Encoding = None,
    spacing: SpacingOption = None,
    max_bad_share: MaxBadShare = DETECT.max_bad_share,
) -> None:
    """Turn raw corpora into a clean corpus, with a report of what was changed and dropped."""
    from pangu_dialogue.data_pipeline.cleaning.pipeline import CleaningJob, clean_corpus
    from pangu_dialogue.data_pipeline.cleaning.report import summary_line
    from pangu_dialogue.data_pipeline.cleaning.rules import load_rules
    from pangu_dialogue.data_pipeline.reading.inputs import Input

    options = ReadOptions(layout, encoding, spacing, max_bad_share)
    job = CleaningJob(
        rules=load_rules(rules),
        inputs=[Input(path, options) for path in inputs],
        excluded=[Input(path) for path in exclude or ()],
        holdout=holdout,
    )
    report = clean_corpus(job, out, workers=workers)
    notice(f"{summary_line(report)}\nThe report is {out / 'report.html'}")
