"""pangu-dialogue eval ...: the commands that score replies against true ones."""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option, Typer

from pangu_dialogue.cli import converse
from pangu_dialogue.cli.arguments import (
    Concurrency,
    Decoding,
    DecodingChanges,
    Devices,
    Inputs,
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
from pangu_dialogue.eval.metrics.protocols import Protocol

app = Typer(help="Score a model, an endpoint or a file of replies, or have people rate them.", no_args_is_help=True)

ProtocolOption = Annotated[Protocol, Option(help="How text is cut into units and counted.")]
Samples = Annotated[int | None, Option(min=1, metavar="N", help="How many replies to score. By default, all.")]
AssistantOnly = Annotated[
    bool, Option("--assistant-only", help="Of two equal speakers, score only the second one's turns.")
]
MultiReference = Annotated[bool, Option("--multi-reference", help="Make one item of all that share a context.")]


@app.command()
def static(
    model: Annotated[str, Argument(metavar="MODEL", help="A model, an endpoint's URL or a file of replies.")],
    inputs: Inputs,
    out: Out,
    samples: Samples = None,
    seed: Seed = 0,
    decoding: Decoding = "chat",
    changes: DecodingChanges = None,
    protocol: ProtocolOption = Protocol.STANDARD,
    train: Annotated[
        list[Path] | None, Option(metavar="INPUT", help="The training data. By default, the model's own. Repeatable.")
    ] = None,
    multi_reference: MultiReference = False,
    assistant_only: AssistantOnly = False,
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
    """Answer a test set's contexts, and score the replies beside baselines. Running it again resumes."""
    from pangu_dialogue.cli.decoding import evaluated_options
    from pangu_dialogue.eval.data.items import TestSet

    evaluated_options(decoding, changes)  # Reports a mistake before the slow imports.
    test_set = TestSet(inputs, multi_reference=multi_reference, assistant_only=assistant_only)
    from pangu_dialogue.eval.backends.base import BackendOptions
    from pangu_dialogue.eval.backends.loading import load_static_backend
    from pangu_dialogue.eval.reports.tables import score_table
    from pangu_dialogue.eval.tasks.static import evaluate_static

    options = BackendOptions(
        quantize=quantize,
        devices=devices,
        knowledge=knowledge,
        retrieve_from=retrieve_from,
        safety=safety,
        concurrency=concurrency,
        requests_per_minute=requests_per_minute,
    )
    backend = load_static_backend(model, options)
    report = evaluate_static(
        backend,
        test_set,
        out,
        decoding=evaluated_options(decoding, changes, backend.presets, retrieve_from),
        protocol=protocol,
        samples=samples,
        seed=seed,
        train=train or (),
        overwrite=overwrite,
    )
    show(report, [score_table(report)], as_json, out)


@app.command()
def items(
    inputs: Inputs,
    samples: Samples = None,
    seed: Seed = 0,
    multi_reference: MultiReference = False,
    assistant_only: AssistantOnly = False,
) -> None:
    """Print the contexts that `static` would ask, as JSON Lines, for a system that answers elsewhere."""
    from pangu_dialogue.eval.data.items import TestSet

    for item in TestSet(inputs, multi_reference=multi_reference, assistant_only=assistant_only).sample(samples, seed):
        system = {"system": item.context.system} if item.context.system else {}
        print(json.dumps({"context": item.context.turns, **system}, ensure_ascii=False))


@app.command()
def score(
    file: Annotated[Path, Argument(metavar="FILE", help="JSON Lines with a reference and a hypothesis on each line.")],
    protocol: ProtocolOption = Protocol.STANDARD,
    as_json: Json = False,
) -> None:
    """Score replies that were made earlier, or by another system."""
    from pangu_dialogue.eval.data.replies import count_cut_off, read_replies, warn_of_cut_off
    from pangu_dialogue.eval.metrics.registry import compute_metrics, scores_to_json
    from pangu_dialogue.eval.reports.tables import score_table

    replies = read_replies(file)
    warn_of_cut_off(cut_off := count_cut_off(replies), len(replies))
    report: dict[str, Any] = {"samples": len(replies), "cut_off": cut_off, "protocol": protocol}
    report |= scores_to_json(compute_metrics(replies, protocol))
    show(report, [score_table(report)], as_json)


@app.command()
def decoding(
    model: ModelOrUrl,
    inputs: Inputs,
    out: Out,
    samples: Annotated[int, Option(min=1, metavar="N", help="Contexts of each kind.")] = 500,
    seed: Seed = 0,
    changes: DecodingChanges = None,
    protocol: ProtocolOption = Protocol.STANDARD,
    multi_reference: MultiReference = False,
    assistant_only: AssistantOnly = False,
    quantize: Quantize = None,
    devices: Devices = None,
    concurrency: Concurrency = 4,
    requests_per_minute: RequestsPerMinute = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Run the seven decoding strategies on single-turn and multi-turn contexts."""
    from pangu_dialogue.cli.decoding import evaluated_options
    from pangu_dialogue.decoding import STRATEGIES
    from pangu_dialogue.eval.backends.base import BackendOptions
    from pangu_dialogue.eval.backends.loading import load_backends
    from pangu_dialogue.eval.data.items import TestSet
    from pangu_dialogue.eval.reports.tables import strategy_tables
    from pangu_dialogue.eval.tasks.strategies import compare_strategies

    strategies = {name: evaluated_options(name, changes) for name in STRATEGIES}
    options = BackendOptions(
        quantize=quantize, devices=devices, concurrency=concurrency, requests_per_minute=requests_per_minute
    )
    (backend,) = load_backends([model], options)
    test_set = TestSet(inputs, multi_reference=multi_reference, assistant_only=assistant_only)
    report = compare_strategies(
        backend,
        test_set,
        out,
        strategies=strategies,
        protocol=protocol,
        samples=samples,
        seed=seed,
        overwrite=overwrite,
    )
    show(report, strategy_tables(report), as_json, out)


@app.command()
def tune(
    model: Annotated[str, Argument(metavar="MODEL", help="A model folder or a run folder.")],
    inputs: Annotated[
        list[Path] | None, Argument(metavar="[INPUT]...", help="Validation data. By default, the model's own.")
    ] = None,
    retrieve_from: Annotated[
        Path | None, Option(metavar="INPUT", help="Dialogues to retrieve from. The model folder only names them.")
    ] = None,
    samples: Annotated[int, Option(min=1, metavar="N", help="The most replies to tune on.")] = 1000,
    seed: Seed = 0,
    changes: DecodingChanges = None,
    protocol: ProtocolOption = Protocol.STANDARD,
    variety: Annotated[
        float, Option(min=0, max=1, metavar="SHARE", help="The share of the true replies' Distinct-4 to keep.")
    ] = 0.8,
    as_json: Json = False,
) -> None:
    """Find the model's best way to rank candidates, and save it in its folder as the preset `ranked`."""
    from pangu_dialogue.cli.decoding import chosen_options

    start, pinned = chosen_options("ranked", changes), [change.partition("=")[0] for change in changes or ()]
    from pangu_dialogue.eval.reports.tables import tuning_table
    from pangu_dialogue.eval.tasks.tuning import tune_ranking

    report = tune_ranking(
        model,
        inputs or (),
        retrieve_from,
        start,
        pinned,
        samples=samples,
        seed=seed,
        protocol=protocol,
        variety=variety,
    )
    show(report, [tuning_table(report)], as_json)


@app.command()
def compare(
    runs: Annotated[list[Path], Argument(metavar="RUN...", help="Folders of `eval static`, or files of replies.")],
    out: Annotated[Path | None, Option(metavar="DIR", help="Also write a report here.")] = None,
    protocol: Annotated[Protocol | None, Option(help="By default, the runs' own.")] = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Set runs side by side, and test each against the first."""
    from pangu_dialogue.eval.reports.tables import comparison_table
    from pangu_dialogue.eval.tasks.compare import compare_runs

    report = compare_runs(runs, protocol, out, overwrite=overwrite)
    show(report, [comparison_table(report)], as_json, out)


app.add_typer(converse.app)
