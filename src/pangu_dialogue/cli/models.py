"""The commands that make a model or talk to one."""

from itertools import chain
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option, Typer

from pangu_dialogue.cli.arguments import (
    ApiKey,
    Decoding,
    DecodingChanges,
    Host,
    Hostfile,
    Inputs,
    Knowledge,
    Model,
    Out,
    Overwrite,
    Port,
    Quantize,
    Ranks,
    RetrieveFrom,
    Safety,
)
from pangu_dialogue.console import notice

app = Typer()


@app.command()
def demo(
    data: Annotated[
        str | None,
        Option(metavar="PATH|kdconv", help="Your corpus, or kdconv to download. By default, the starter corpus."),
    ] = None,
    out: Annotated[Path | None, Option(metavar="DIR", help="The folder to write. By default, one under runs/.")] = None,
    steps: Annotated[
        int | None, Option(min=1, metavar="N", help="Training steps. By default, set by the corpus.")
    ] = None,
) -> None:
    """Clean a corpus, train a tiny model on it, score it and talk to it."""
    from pangu_dialogue.demo import run_demo

    raise Exit(run_demo(data, out, steps))


@app.command()
def tokenizer(
    inputs: Inputs,
    out: Out,
    vocab_size: Annotated[int, Option(metavar="N", help="The most tokens to have.")] = 8000,
    overwrite: Overwrite = False,
) -> None:
    """Train a SentencePiece tokenizer on the inputs' training data."""
    from pangu_dialogue.data_pipeline.reading.inputs import Input

    selections = [Input(path).for_training() for path in inputs]
    from pangu_dialogue.model.tokenizer_training import train_tokenizer

    trained = train_tokenizer(chain(*selections), out, vocab_size, inputs=inputs, overwrite=overwrite)
    notice(f"A tokenizer of {trained.vocab_size:,} tokens, from {', '.join(map(str, selections))}, is in {out}")


@app.command()
def train(
    overrides: Annotated[
        list[str] | None, Argument(metavar="[KEY=VALUE]...", help="Such as train.max_steps=100.")
    ] = None,
    config: Annotated[str, Option(metavar="FILE", help="A YAML file, or the name of a packaged recipe.")] = "tiny",
    ranks: Ranks = None,
    hostfile: Hostfile = None,
) -> None:
    """Train with DeepSpeed, and restart after faults. Running the same command again resumes."""
    from pangu_dialogue.train.placement import Placement
    from pangu_dialogue.train.recipes import load_run_config
    from pangu_dialogue.train.watchdogs.supervisor import Supervisor

    raise Exit(Supervisor(load_run_config(config, overrides or ())).run(Placement.of(ranks, hostfile)))


@app.command()
def convert(
    checkpoint: Annotated[
        Path, Argument(metavar="CHECKPOINT", help="A file or folder, in the port's or Megatron's layout.")
    ],
    out: Out,
    vocab: Annotated[
        Path | None, Option(metavar="FILE", help="PanGu-α's vocab.model, to attach its tokenizer.")
    ] = None,
    heads: Annotated[
        int | None, Option(min=1, metavar="N", help="Attention heads, if the checkpoint does not say.")
    ] = None,
    overwrite: Overwrite = False,
) -> None:
    """Turn a published PanGu-α checkpoint into a model folder."""
    from pangu_dialogue.model.convert import convert_checkpoint

    parameters = convert_checkpoint(checkpoint, out, vocab=vocab, heads=heads, overwrite=overwrite)
    notice(f"A model of {parameters:,} parameters{'' if vocab else ', without a tokenizer,'} is in {out}")


@app.command()
def chat(
    model: Model,
    decoding: Decoding = "chat",
    changes: DecodingChanges = None,
    system: Annotated[str | None, Option(metavar="TEXT", help="A persona or an instruction.")] = None,
    quantize: Quantize = None,
    knowledge: Knowledge = None,
    retrieve_from: RetrieveFrom = None,
    safety: Safety = "default",
) -> None:
    """Talk to a model in the terminal."""
    from pangu_dialogue.cli.decoding import chosen_options
    from pangu_dialogue.model.chatbot import Chatbot
    from pangu_dialogue.serve import terminal

    chosen_options(decoding, changes)
    chatbot = Chatbot.load(model, quantize=quantize, knowledge=knowledge, retrieve_from=retrieve_from, safety=safety)
    terminal.chat(chatbot, chosen_options(decoding, changes, chatbot.presets, retrieve_from), system)


@app.command()
def serve(
    model: Model,
    host: Host = "127.0.0.1",
    port: Port = 8000,
    quantize: Quantize = None,
    cache_gib: Annotated[
        float | None, Option(metavar="GIB", help="Memory for keys and values. By default 1, or half of a GPU's rest.")
    ] = None,
    max_queue: Annotated[int, Option(min=1, metavar="N", help="Replies that may wait. Any more get a 429.")] = 64,
    api_key: ApiKey = None,
    cors_origin: Annotated[
        list[str] | None, Option(metavar="URL", help="Another site whose pages may call the API. Repeatable.")
    ] = None,
    log_messages: Annotated[bool, Option("--log-messages", help="Log each last turn and its reply.")] = False,
    knowledge: Knowledge = None,
    retrieve_from: RetrieveFrom = None,
    safety: Safety = "default",
) -> None:
    """Serve a model through OpenAI's chat completions API, with a chat page."""
    from pangu_dialogue.serve.listening import listen

    # The port is taken first, so that a clash is reported before a long load.
    with listen(host, port, api_key) as listener:
        from pangu_dialogue.model.chatbot import Chatbot
        from pangu_dialogue.serve.app import create_app
        from pangu_dialogue.serve.server import run_site
        from pangu_dialogue.serve.service import Service

        chatbot = Chatbot.load(
            model,
            quantize=quantize,
            cache_gib=cache_gib,
            knowledge=knowledge,
            retrieve_from=retrieve_from,
            safety=safety,
        )
        service = Service(chatbot, max_queue, log_messages)
        app = create_app(service, api_key, cors_origin or ())
        run_site(app, listener, f"Serving {service.chatbot.name}", service.work)
