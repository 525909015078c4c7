"""pangu-dialogue eval ...: the commands that judge whole conversations."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option, Typer

from pangu_dialogue.cli.arguments import (
    Concurrency,
    Decoding,
    DecodingChanges,
    Devices,
    Json,
    Knowledge,
    ModelOrUrl,
    Out,
    Overwrite,
    Quantize,
    RequestsPerMinute,
    RetrieveFrom,
    Safety,
    Seed,
)
from pangu_dialogue.cli.results import show
from pangu_dialogue.errors import ConfigError

app = Typer()

Prompts = Annotated[
    Path | None, Option(metavar="FILE", help="Openers as TSV, CSV or xlsx. By default, 750 built-in ones.")
]
Samples = Annotated[int | None, Option(min=1, metavar="N", help="How many dialogues. By default, all.")]
Criteria = Annotated[list[str] | None, Option(metavar="NAME", help="Also ask for this, or for all. Repeatable.")]
SideBySide = Annotated[bool, Option("--side-by-side", help="Choose between two sources, without their names.")]


@app.command()
def self_chat(
    model: ModelOrUrl,
    out: Out,
    prompts: Prompts = None,
    samples: Samples = None,
    seed: Seed = 0,
    partner: Annotated[str | None, Option(metavar="MODEL", help="Another model or endpoint to talk with.")] = None,
    decoding: Decoding = "chat",
    changes: DecodingChanges = None,
    scorer: Annotated[
        str | None, Option(metavar="MODEL", help="A local model that scores coherence. By default, MODEL itself.")
    ] = None,
    check: Annotated[
        list[Path] | None, Option(metavar="INPUT", help="Real dialogues on which to check that score.")
    ] = None,
    quantize: Quantize = None,
    devices: Devices = None,
    concurrency: Concurrency = 4,
    requests_per_minute: RequestsPerMinute = None,
    knowledge: Knowledge = None,
    retrieve_from: RetrieveFrom = None,
    safety: Safety = "none",
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Let a model talk with itself or with another, and measure how it goes. Running it again resumes."""
    from pangu_dialogue.cli.decoding import evaluated_options
    from pangu_dialogue.eval.data.openers import read_openers

    evaluated_options(decoding, changes)  # Reports a mistake before the slow imports.
    openers = read_openers(prompts)
    from pangu_dialogue.eval.backends.base import BackendOptions
    from pangu_dialogue.eval.backends.loading import load_backends
    from pangu_dialogue.eval.backends.local import LocalModel
    from pangu_dialogue.eval.metrics.coherence import CoherenceScorer
    from pangu_dialogue.eval.reports.tables import self_chat_table
    from pangu_dialogue.eval.tasks.self_chat import Speaker, evaluate_self_chat

    options = BackendOptions(
        quantize=quantize,
        devices=devices,
        knowledge=knowledge,
        retrieve_from=retrieve_from,
        safety=safety,
        concurrency=concurrency,
        requests_per_minute=requests_per_minute,
    )
    speakers = [
        Speaker(backend, evaluated_options(decoding, changes, backend.presets, retrieve_from))
        for backend in load_backends(list(dict.fromkeys([model, partner or model])), options)
    ]
    scoring_model = LocalModel(scorer, BackendOptions(quantize=quantize)) if scorer else speakers[0].backend
    if check and not isinstance(scoring_model, LocalModel):
        raise ConfigError("--check: an endpoint cannot score coherence. Name a local model with --scorer.")
    coherence = CoherenceScorer(scoring_model, check or ()) if isinstance(scoring_model, LocalModel) else None
    report = evaluate_self_chat(
        speakers, openers, out, prompts=prompts, samples=samples, seed=seed, scorer=coherence, overwrite=overwrite
    )
    show(report, [self_chat_table(report)], as_json, out)


@app.command()
def judge(
    url: Annotated[str, Argument(metavar="URL", help="The judge's endpoint, with #NAME to choose its model.")],
    out: Annotated[Path, Option(metavar="DIR", help="The folder of the ratings. Its dialogues are judged too.")],
    sources: Annotated[list[Path] | None, Argument(metavar="SOURCE...", help="Finished dialogues.")] = None,
    side_by_side: SideBySide = False,
    samples: Samples = None,
    seed: Seed = 0,
    criteria: Criteria = None,
    concurrency: Concurrency = 4,
    requests_per_minute: RequestsPerMinute = None,
    as_json: Json = False,
) -> None:
    """Have a model fill in the raters' form. Exits with 1 if it has left a dialogue unrated."""
    from pangu_dialogue.eval.backends.base import BackendOptions
    from pangu_dialogue.eval.backends.endpoint import Endpoint
    from pangu_dialogue.eval.rating.form import chosen_criteria
    from pangu_dialogue.eval.rating.judge import judge_tasks
    from pangu_dialogue.eval.rating.sources import tasks_from
    from pangu_dialogue.eval.rating.store import Store

    paths, asked = list(dict.fromkeys(sources or ())), chosen_criteria(criteria or ())
    if side_by_side and len(paths) != 2:
        raise ConfigError("--side-by-side needs two different sources.")
    tasks = tasks_from(paths, samples, seed, side_by_side=side_by_side)
    endpoint = Endpoint(url, BackendOptions(concurrency=concurrency, requests_per_minute=requests_per_minute))
    (store := Store(out, create=bool(paths))).add_tasks(tasks)
    unrated = judge_tasks(store, endpoint, asked)
    ratings(out, as_json)
    raise Exit(bool(unrated))


@app.command()
def ratings(
    folder: Annotated[Path, Argument(metavar="DIR", help="The folder of `eval rate` or `eval judge`.")],
    as_json: Json = False,
) -> None:
    """Write the report and the CSV files of the ratings so far."""
    from pangu_dialogue.eval.rating.report import write_rating_report
    from pangu_dialogue.eval.rating.store import Store
    from pangu_dialogue.eval.reports.tables import rating_tables

    report = write_rating_report(Store(folder, create=False))
    show(report, rating_tables(report), as_json, folder)
