"""Arguments that several commands share."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

Inputs = Annotated[list[Path], Argument(metavar="INPUT...", help="Corpus files, archives or folders, raw or cleaned.")]
Model = Annotated[str, Argument(metavar="MODEL", help="A model folder, a run folder, a hub id or builtin.")]
OptionalModel = Annotated[
    str | None, Argument(metavar="[MODEL]", help="A model folder, a run folder or a hub id. By default, builtin.")
]
Out = Annotated[Path, Option(metavar="DIR", help="The folder to write.")]
Overwrite = Annotated[
    bool, Option("--overwrite", help="Replace an output that came from other inputs, or has been changed since.")
]
Json = Annotated[bool, Option("--json", help="Print JSON, and nothing else, on standard output.")]
Decoding = Annotated[str, Option(metavar="PRESET", help="greedy, sampling, beam, chat, ranked and others.")]
DecodingChanges = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="Change a decoding option, such as top_k=20. Repeatable."),
]
Quantize = Annotated[Literal["int8"] | None, Option(help="Round the weights to 8 bits, and run on the CPU.")]
Knowledge = Annotated[str | None, Option(metavar="FILE", help="Triples or passages in which to look facts up.")]
RetrieveFrom = Annotated[
    str | None, Option(metavar="INPUT", help="Dialogues whose replies are candidates too, under `ranked`.")
]
Safety = Annotated[str, Option(metavar="default|none|FILE", help="The check on the input and on replies.")]
Host = Annotated[str, Option(metavar="H", help="The address to listen on.")]
Port = Annotated[int, Option(min=0, max=65535, metavar="P", help="The port. 0 takes a free one.")]
ApiKey = Annotated[
    str | None, Option(metavar="KEY", envvar="PANGU_DIALOGUE_API_KEY", help="A key that every request must carry.")
]
ModelOrUrl = Annotated[str, Argument(metavar="MODEL", help="A model, or the URL of an OpenAI-compatible endpoint.")]
Seed = Annotated[int, Option(min=0, max=2**62, metavar="N", help="Picks the samples and drives sampling.")]
Devices = Annotated[str | None, Option(metavar="LIST", help="Run a copy of the model on each, such as 0,1 or cpu,cpu.")]
Concurrency = Annotated[int, Option(min=1, max=256, metavar="N", help="Requests to an endpoint at once.")]
RequestsPerMinute = Annotated[int | None, Option(min=1, metavar="N", help="The most to send to an endpoint.")]
Ranks = Annotated[
    int | None, Option(min=1, max=4096, metavar="N", help="Processes on each host. By default, one a GPU.")
]
Hostfile = Annotated[Path | None, Option(metavar="FILE", help="DeepSpeed's list of hosts.")]
