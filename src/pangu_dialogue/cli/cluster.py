"""pangu-dialogue cluster ...: test a cluster, explain what went wrong on one, or predict its performance."""

import json
import math
import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option, Typer

from pangu_dialogue.cli.arguments import Hostfile, Json, Out, Overwrite, Ranks
from pangu_dialogue.console import notice, printable, stdout
from pangu_dialogue.errors import ConfigError

app = Typer(help="Test or predict a cluster, and explain what went wrong on one.", no_args_is_help=True)

NetworkFile = Annotated[Path, Option(metavar="FILE", help="ASTRA-sim's network file.")]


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
    rank: Annotated[int, Option(min=0, metavar="N", help="The rank to inject them into.")] = 1,
    ranks: Ranks = None,
    hostfile: Hostfile = None,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="Keep the runs here. Several hosts must all see it.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Inject faults into a real small run. Exits with 1 unless each is detected and recovered from."""
    from pangu_dialogue.train.launcher.placement import Placement
    from pangu_dialogue.train.watchdogs.tools.drill import drill_table, run_drills
    from pangu_dialogue.train.watchdogs.tools.injection import FAULTS

    if not faults:
        raise ConfigError(
            "Name a fault:\n" + "\n".join(f"  {name:14}{fault.description}" for name, fault in FAULTS.items())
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


@app.command()
def simulate(
    network: NetworkFile,
    system: Annotated[Path, Option(metavar="FILE", help="ASTRA-sim's system file.")],
    workload: Annotated[Path, Option(metavar="FILE", help="ASTRA-sim's workload file.")],
    no_contention: Annotated[
        bool, Option("--no-contention", help="Give every message a link's full rate, as ASTRA-sim does.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Predict one pass of a workload on a network."""
    from pangu_dialogue.train.simulator import astra_files, training_pass, views

    inputs = astra_files.read_network(network), astra_files.read_system(system), astra_files.read_workload(workload)
    result = training_pass.simulate(*inputs, contention=not no_contention)
    print(json.dumps(result)) if as_json else stdout.print(views.simulation_table(result))


@app.command()
def calibrate(
    out: Out,
    ranks: Ranks = None,
    hostfile: Hostfile = None,
    large_mib: Annotated[
        int | None,
        Option(min=1, max=2**16, metavar="MIB", help="The large runs' size. By default 1,024, or 16 on CPUs."),
    ] = None,
    timings: Annotated[
        Path | None, Option(metavar="FILE", help="Timings from elsewhere, in place of measuring.")
    ] = None,
    as_json: Json = False,
    overwrite: Overwrite = False,
) -> None:
    """Measure a cluster's links and collectives, and write the simulator's files for it."""
    from pangu_dialogue.train.simulator import astra_files, calibration, views

    calibration.CALIBRATION.check_replaceable(out, inputs := [ranks, hostfile, timings], overwrite=overwrite)
    if timings and (ranks or hostfile or large_mib):
        raise ConfigError("--timings takes the place of measuring. Leave --ranks, --hostfile and --large-mib out.")
    if timings:
        values = astra_files.read_json_object(timings)
    else:
        from pangu_dialogue.train.launcher.launch import run_measurement
        from pangu_dialogue.train.launcher.placement import Placement

        if len((placement := Placement.of(ranks, hostfile)).slots) < 2:
            raise ConfigError("One rank has no links to measure. Pass --ranks, --hostfile or --timings.")
        values = run_measurement(Path(calibration.__file__).with_name("measuring.py"), [str(large_mib or 0)], placement)
    network = calibration.write_calibration(
        calibration.Timings.parse(values, str(timings or "The timings")), out, inputs, overwrite=overwrite
    )
    print(json.dumps(network)) if as_json else stdout.print(views.calibration_table(network))
    notice(f"The network, system and workload files are in {out}")


@app.command()
def plan(
    network: NetworkFile,
    overrides: Annotated[list[str] | None, Argument(metavar="[KEY=VALUE]...", help="Changes to the recipe.")] = None,
    config: Annotated[str, Option(metavar="FILE", help="A YAML file, or the name of a packaged recipe.")] = "2.6b",
    system: Annotated[Path | None, Option(metavar="FILE", help="ASTRA-sim's system file. By default, rings.")] = None,
    gpus: Annotated[str, Option(metavar="LIST", help="The cluster sizes.")] = "8,16,32,64,128,256,512,1024",
    tflops: Annotated[float, Option(min=1e-6, max=1e6, metavar="X", help="What one GPU sustains in training.")] = 150,
    memory_gib: Annotated[float, Option(min=0.1, max=1e6, metavar="GIB", help="One GPU's memory.")] = 80,
    slowdown: Annotated[float, Option(min=1, max=1000, metavar="X", help="How much slower the slow link is.")] = 2,
    out: Annotated[Path | None, Option(metavar="DIR", help="Where the plot goes. By default, runs/plan.")] = None,
    as_json: Json = False,
    overwrite: Overwrite = False,
) -> None:
    """Predict a recipe's step time, memory, scaling and cost of a slow link, on clusters of several sizes."""
    from pangu_dialogue.train.recipes import load_run_config, stage_configs
    from pangu_dialogue.train.simulator import astra_files, views

    sizes = sorted({int(size) if size.strip().isdecimal() and len(size) < 9 else 0 for size in gpus.split(",")})
    if not (sizes[0] > 0 and sizes[-1] <= astra_files.MAX_GPUS and len(sizes) <= 32):
        raise ConfigError(f"--gpus {gpus:.60}: list up to 32 sizes from 1 to {astra_files.MAX_GPUS}, with commas.")
    if math.isnan(tflops + memory_gib + slowdown):
        raise ConfigError("--tflops, --memory-gib and --slowdown need numbers.")
    recipe = load_run_config(config, overrides or (), needs_values=False)
    (stage, first), *later = stage_configs(recipe).items()
    links, algorithms = astra_files.read_network(network), system and astra_files.read_system(system)
    # The default folder records no inputs, so that each plan replaces the last without --overwrite.
    inputs = [network, system, config, overrides, sizes, tflops, memory_gib, slowdown] if out else []
    views.PLAN.check_replaceable(out := out or Path("runs/plan"), inputs, overwrite=overwrite)
    if later:
        notice(f"This plans the recipe's first stage, {stage}.")
    with redirect_stdout(sys.stderr):  # DeepSpeed prints when it is imported.
        from pangu_dialogue.train.backend.ranks import settle_on_cpu_without_cuda

        settle_on_cpu_without_cuda()
        from pangu_dialogue.train.simulator import planner

    assumptions = planner.Assumptions(tflops, memory_gib, slowdown)
    report = planner.plan(first, links, algorithms or planner.default_system(links), sizes, assumptions)
    views.write_plan(report, out, inputs, overwrite=overwrite)
    print(json.dumps(report)) if as_json else stdout.print(views.plan_table(report))
    notice(f"The plot is {out / 'plan.png'}")
