"""The commands that make a model."""

from itertools import chain
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option, Typer

from pangu_dialogue.cli.arguments import Hostfile, Inputs, Out, Overwrite, Ranks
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
    from_scratch: Annotated[bool, Option("--from-scratch", help="Train a new, tiny model instead.")] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace outputs that have been changed since.")] = False,
) -> None:
    """Clean a corpus, finetune the packaged model on it, score it and show its replies."""
    from pangu_dialogue.demo import run_demo

    raise Exit(run_demo(data, out, steps, from_scratch=from_scratch, overwrite=overwrite))


@app.command()
def tokenizer(
    inputs: Inputs,
    out: Out,
    vocab_size: Annotated[int, Option(metavar="N", help="The most tokens to have.")] = 8000,
    overwrite: Overwrite = False,
) -> None:
    """Train a SentencePiece tokenizer on the inputs' training data."""
    from pangu_dialogue.data_pipeline.readers.inputs import Input

    selections = [Input(path).for_training() for path in inputs]
    # Imported only now, so that a wrong path is reported without waiting for torch.
    from pangu_dialogue.model.tokenization.training import train_tokenizer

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
    overwrite: Annotated[bool, Option("--overwrite", help="Replace a model/ folder that has been changed.")] = False,
) -> None:
    """Train with DeepSpeed, and restart after faults. Running the same command again resumes."""
    from pangu_dialogue.train.launcher.placement import Placement
    from pangu_dialogue.train.launcher.supervisor import Supervisor
    from pangu_dialogue.train.recipes import load_run_config

    supervisor = Supervisor(load_run_config(config, overrides or ()), arguments=["--overwrite"] if overwrite else [])
    raise Exit(supervisor.run(Placement.of(ranks, hostfile)))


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
    from pangu_dialogue.model.pangu.convert import convert_checkpoint

    parameters = convert_checkpoint(checkpoint, out, vocab=vocab, heads=heads, overwrite=overwrite)
    notice(f"A model of {parameters:,} parameters{'' if vocab else ', without a tokenizer,'} is in {out}")
