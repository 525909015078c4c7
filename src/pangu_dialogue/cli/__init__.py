"""The `pangu-dialogue` command. Commands import their work when called, so that `--help` is quick."""

import io
import sys

import typer

from pangu_dialogue.cli import cluster, data, evaluate, models, rating, serving
from pangu_dialogue.console import user_errors_exit

app = typer.Typer(
    help="Clean, train, evaluate and serve open-domain Chinese dialogue models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.add_typer(models.app)
app.add_typer(serving.app)
app.add_typer(data.app, name="data")
evaluate.app.add_typer(rating.app)
app.add_typer(evaluate.app, name="eval")
app.add_typer(cluster.app, name="cluster")


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Escape a character that the terminal cannot encode, instead of failing while printing a result.
        sys.stdout.reconfigure(errors="backslashreplace")
    with user_errors_exit():
        app(prog_name="pangu-dialogue")
