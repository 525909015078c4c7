"""pangu-dialogue eval ..."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from pangu_dialogue.cli.arguments import Decoding, DecodingChanges, Inputs, Json, Model, Out
from pangu_dialogue.console import notice, stdout
from pangu_dialogue.eval.metrics import Protocol

app = Typer(help="Score a model, or a file of replies.", no_args_is_help=True)

ProtocolOption = Annotated[Protocol, Option(help="How text is cut into units and counted.")]


@app.command()
def static(
    model: Model,
    inputs: Inputs,
    out: Out,
    samples: Annotated[
        int | None, Option(min=1, metavar="N", help="How many replies to score. By default, all.")
    ] = None,
    seed: Annotated[int, Option(min=0, max=2**62, metavar="N", help="Picks the samples and drives sampling.")] = 0,
    decoding: Decoding = "chat",
    changes: DecodingChanges = None,
    protocol: ProtocolOption = Protocol.STANDARD,
    batch_size: Annotated[int, Option(min=1, metavar="N", help="Contexts to answer at once.")] = 16,
    as_json: Json = False,
) -> None:
    """Answer a test set's contexts, and score the replies beside baselines."""
    from pangu_dialogue.eval.report import score_table, systems_of
    from pangu_dialogue.eval.static import evaluate_static
    from pangu_dialogue.model.options import decoding_options

    options = decoding_options(decoding).with_overrides(changes or ())
    report = evaluate_static(
        model, inputs, out, options=options, protocol=protocol, samples=samples, seed=seed, batch_size=batch_size
    )
    if as_json:
        print(json.dumps(report))
    else:
        stdout.print(score_table(systems_of(report), report["samples"], protocol))
    notice(f"The report is {out / 'report.html'}")


@app.command()
def score(
    file: Annotated[Path, Argument(metavar="FILE", help="JSON Lines with a reference and a hypothesis on each line.")],
    protocol: ProtocolOption = Protocol.STANDARD,
    as_json: Json = False,
) -> None:
    """Score replies that were made earlier, or by another system."""
    from pangu_dialogue.eval.replies import read_replies, score_replies
    from pangu_dialogue.eval.report import score_table

    replies = read_replies(file)
    scores = score_replies(replies, protocol)
    if as_json:
        print(json.dumps({"samples": len(replies), "protocol": protocol, "scores": scores}))
    else:
        stdout.print(score_table({"score": scores}, len(replies), protocol))
