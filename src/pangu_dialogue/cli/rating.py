"""pangu-dialogue eval rate: the page on which people rate dialogues."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from pangu_dialogue.cli.arguments import (
    ApiKey,
    Decoding,
    DecodingChanges,
    Host,
    Knowledge,
    Port,
    Quantize,
    RetrieveFrom,
    Safety,
    Seed,
)
from pangu_dialogue.cli.converse import Criteria, Prompts, Samples, SideBySide, ratings
from pangu_dialogue.cli.serving import AllowHost
from pangu_dialogue.errors import ConfigError

app = Typer()


@app.command()
def rate(
    out: Annotated[Path, Option(metavar="DIR", help="The folder of the ratings. An earlier one is added to.")],
    sources: Annotated[
        list[str] | None,
        Argument(metavar="SOURCE...", help="Models or endpoints to chat with, or finished dialogues to read."),
    ] = None,
    side_by_side: SideBySide = False,
    prompts: Prompts = None,
    samples: Samples = None,
    seed: Seed = 0,
    criteria: Criteria = None,
    raters: Annotated[int, Option(min=1, max=1000, metavar="N", help="How many people should rate each dialogue.")] = 3,
    decoding: Decoding = "chat",
    changes: DecodingChanges = None,
    quantize: Quantize = None,
    host: Host = "127.0.0.1",
    port: Port = 8001,
    api_key: ApiKey = None,
    allow_host: AllowHost = None,
    knowledge: Knowledge = None,
    retrieve_from: RetrieveFrom = None,
    safety: Safety = "none",
) -> None:
    """Serve a page on which people rate dialogues."""
    from pangu_dialogue.cli.decoding import evaluated_options
    from pangu_dialogue.eval.data.openers import read_openers, sample_openers
    from pangu_dialogue.eval.rating.form import chosen_criteria
    from pangu_dialogue.eval.rating.sources import holds_dialogues, tasks_from
    from pangu_dialogue.eval.rating.store import Store
    from pangu_dialogue.serve.access import access_rules
    from pangu_dialogue.serve.server import listen, run_site

    names, asked = list(dict.fromkeys(sources or ())), chosen_criteria(criteria or ())
    finished = [Path(name) for name in names if holds_dialogues(name)]
    if side_by_side and (len(names) != 2 or len(finished) == 1):
        raise ConfigError("--side-by-side needs two different sources: both models, or both finished dialogues.")
    tasks = tasks_from(finished, samples, seed, side_by_side=side_by_side) if finished else []
    evaluated_options(decoding, changes)  # Reports a mistake before the slow imports.
    openers = sample_openers(read_openers(prompts), samples, seed)
    with listen(host, port) as listener:
        rules = access_rules(listener, host, api_key, allow_host or ())
        from pangu_dialogue.decoding import DecodingOptions
        from pangu_dialogue.eval.backends.base import BackendOptions
        from pangu_dialogue.eval.backends.loading import load_backends
        from pangu_dialogue.eval.backends.local import LocalModel
        from pangu_dialogue.serve.pages.rating import LiveChats, create_rating_app

        options = BackendOptions(quantize=quantize, knowledge=knowledge, retrieve_from=retrieve_from, safety=safety)
        backends = load_backends([name for name in names if not holds_dialogues(name)], options)
        for backend in backends:
            if isinstance(backend, LocalModel):  # Load it now, so that no rater waits for it or meets its errors.
                backend.chatbot.reply(["你好"], decoding=DecodingOptions(max_tokens=1))
        (store := Store(out, create=bool(names))).add_tasks(tasks)
        decodings = {
            backend.name: evaluated_options(decoding, changes, backend.presets, retrieve_from) for backend in backends
        }
        live = LiveChats(backends, openers, decodings, side_by_side)
        run_site(create_rating_app(store, live, asked, raters, rules), listener, "The rating page is")
    ratings(out)
