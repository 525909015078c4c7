"""The commands that test a cluster, and explain what went wrong on one."""

import json
import tempfile
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option, Typer

from pangu_dialogue.cli import simulate
from pangu_dialogue.cli.arguments import Hostfile, Json, Overwrite, Ranks
from pangu_dialogue.console import notice, printable, stdout
from pangu_dialogue.errors import ConfigError

app = Typer(help="Test or predict a cluster, and explain what went wrong on one.", no_args_is_help=True)


@app.command()
def check(
    ranks: Ranks = None,
    hostfile: Hostfile = None,
    baseline: Annotated[Path | None, Option(metavar="DIR", help="An earlier check to compare with.")] = None,
    out: Annotated[Path | None, Option(metavar="DIR", help="Save this check, as a later baseline.")] = None,
    as_json: Json = False,
    overwrite: Overwrite = False,
) -> None:
    """Measure each rank's speed, link and canary. Exits with 1 if one stands out."""
    from pangu_dialogue.train.launcher.placement import Placement
    from pangu_dialogue.train.watchdogs.tools.check import check_cluster, device_table

    devices = check_cluster(Placement.of(ranks, hostfile), baseline, out, overwrite=overwrite)
    print(json.dumps({"devices": devices})) if as_json else stdout.print(device_table(devices))
    raise Exit(any(device["problems"] for device in devices))


@app.command()
def diagnose(
    path: Annotated[Path, Argument(metavar="RUN|LOG", help="A run folder, or a log with NCCL's timeouts.")],
    ranks: Annotated[
        int | None, Option(min=1, max=10**6, metavar="N", help="The size of the job behind a log.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Explain a run folder, and write its report.html, or explain a raw NCCL log."""
    from pangu_dialogue.train.watchdogs.tools.diagnosis import diagnose_path

    rank, findings = diagnose_path(path, ranks)
    print(json.dumps({"rank": rank, "findings": findings}) if as_json else printable("\n".join(findings)))


@app.command()
def drill(
    faults: Annotated[list[str] | None, Argument(metavar="FAULT...", help="With none, they are listed.")] = None,
    rank: Annotated[int, Option(min=0, metavar="N", help="The rank that they strike.")] = 1,
    ranks: Ranks = None,
    hostfile: Hostfile = None,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="Keep the runs here. Several hosts must all see it.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Inject faults into a real small run. Exits with 1 unless each is named and survived."""
    from pangu_dialogue.train.launcher.placement import Placement
    from pangu_dialogue.train.watchdogs.tools.drill import drill_table, run_drills
    from pangu_dialogue.train.watchdogs.tools.injection import FAULTS

    if not faults:
        raise ConfigError(
            "Name a fault:\n" + "\n".join(f"  {name:14}{each.description}" for name, each in FAULTS.items())
        )
    if hostfile and not out:
        raise ConfigError("With --hostfile, a drill needs a folder that all hosts see. Pass --out.")
    with tempfile.TemporaryDirectory() as scratch:
        placement = Placement.of(ranks or (None if hostfile else 2), hostfile)
        results = run_drills(faults, placement, out or Path(scratch), rank=rank)
    print(json.dumps({"faults": results})) if as_json else stdout.print(drill_table(results))
    if out:
        notice(f"The runs are in {out}")
    raise Exit(not all(result["named"] and result["recovered"] for result in results))


app.add_typer(simulate.app)
