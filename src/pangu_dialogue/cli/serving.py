"""The commands that talk to a model."""

from typing import Annotated

from typer import Option, Typer

from pangu_dialogue.cli.arguments import (
    ApiKey,
    Decoding,
    DecodingChanges,
    Host,
    Knowledge,
    OptionalModel,
    Port,
    Quantize,
    RetrieveFrom,
    Safety,
)

app = Typer()

AllowHost = Annotated[
    list[str] | None, Option(metavar="NAME", help="Another host name to answer for, such as a proxy's. Repeatable.")
]


@app.command()
def chat(
    model: OptionalModel = None,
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
    from pangu_dialogue.model.chat.chatbot import Chatbot
    from pangu_dialogue.serve import terminal

    chosen_options(decoding, changes)
    chatbot = Chatbot.load(model, quantize=quantize, knowledge=knowledge, retrieve_from=retrieve_from, safety=safety)
    terminal.chat(chatbot, chosen_options(decoding, changes, chatbot.presets, retrieve_from), system)


@app.command()
def serve(
    model: OptionalModel = None,
    host: Host = "127.0.0.1",
    port: Port = 8000,
    quantize: Quantize = None,
    cache_gib: Annotated[
        float | None, Option(metavar="GIB", help="Memory for keys and values. By default 1, or half of a GPU's rest.")
    ] = None,
    max_queue: Annotated[int, Option(min=1, metavar="N", help="Replies that may wait. Any more get a 429.")] = 64,
    api_key: ApiKey = None,
    allow_host: AllowHost = None,
    cors_origin: Annotated[
        list[str] | None, Option(metavar="URL", help="Another site whose pages may call the API. Repeatable.")
    ] = None,
    log_messages: Annotated[bool, Option("--log-messages", help="Log each last turn and its reply, masked.")] = False,
    knowledge: Knowledge = None,
    retrieve_from: RetrieveFrom = None,
    safety: Safety = "default",
) -> None:
    """Serve a model through OpenAI's chat completions API, with a chat page."""
    from pangu_dialogue.serve.access import access_rules
    from pangu_dialogue.serve.server import listen, run_site

    # The port is taken first, so that a clash is reported before a long load.
    with listen(host, port) as listener:
        rules = access_rules(listener, host, api_key, allow_host or ())
        from pangu_dialogue.model.chat.chatbot import Chatbot
        from pangu_dialogue.serve.api.app import create_app
        from pangu_dialogue.serve.api.service import Service

        chatbot = Chatbot.load(
            model,
            quantize=quantize,
            cache_gib=cache_gib,
            knowledge=knowledge,
            retrieve_from=retrieve_from,
            safety=safety,
        )
        service = Service(chatbot, max_queue, log_messages)
        app = create_app(service, rules, cors_origin or ())
        run_site(app, listener, f"Serving {service.chatbot.name}", service.step_engine)
