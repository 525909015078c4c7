"""pangu-dialogue cluster ...: the commands that predict a cluster."""

import json
import math
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from pangu_dialogue.cli.arguments import Hostfile, Json, Out, Overwrite, Ranks
from pangu_dialogue.console import notice, stdout
from pangu_dialogue.errors import ConfigError

app = Typer()

NetworkFile = Annotated[Path, Option(metavar="FILE", help="ASTRA-sim's network file.")]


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
        from pangu_dialogue.train.launcher.launch import result_of
        from pangu_dialogue.train.launcher.placement import Placement

        if len((placement := Placement.of(ranks, hostfile)).slots) < 2:
            raise ConfigError("One rank has no links to measure. Pass --ranks, --hostfile or --timings.")
        values = result_of(Path(calibration.__file__).with_name("measuring.py"), [str(large_mib or 0)], placement)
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

    sizes = sorted({int(each) if each.strip().isdecimal() and len(each) < 9 else 0 for each in gpus.split(",")})
    if not (sizes[0] > 0 and sizes[-1] <= astra_files.MOST_GPUS and len(sizes) <= 32):
        raise ConfigError(f"--gpus {gpus:.60}: list up to 32 sizes from 1 to {astra_files.MOST_GPUS}, with commas.")
    if math.isnan(tflops + memory_gib + slowdown):
        raise ConfigError("--tflops, --memory-gib and --slowdown need numbers.")
    recipe = load_run_config(config, overrides or (), needs_values=False)
    (stage, first), *later = stage_configs(recipe).items()
    links, algorithms = astra_files.read_network(network), system and astra_files.read_system(system)
    # The default folder is nobody's result. It holds the latest plan.
    inputs = [network, system, config, overrides, sizes, tflops, memory_gib, slowdown] if out else []
    views.PLAN.check_replaceable(out := out or Path("runs/plan"), inputs, overwrite=overwrite)
    if later:
        notice(f"This plans the recipe's first stage, {stage}.")
    with redirect_stdout(sys.stderr):  # DeepSpeed talks when it is imported.
        from pangu_dialogue.train.backend.ranks import settle_on_cpu_without_cuda

        settle_on_cpu_without_cuda()
        from pangu_dialogue.train.simulator import planner

    given = planner.Assumptions(tflops, memory_gib, slowdown)
    report = planner.plan(first, links, algorithms or planner.default_system(links), sizes, given)
    views.write_plan(report, out, inputs, overwrite=overwrite)
    print(json.dumps(report)) if as_json else stdout.print(views.plan_table(report))
    notice(f"The plot is {out / 'plan.png'}")
