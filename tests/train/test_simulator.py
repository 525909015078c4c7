import csv
import json

import pytest

from pangu_dialogue.train.simulator.astra_files import IMPLEMENTATION_KEYS

GIB = 2**30
# Published for eight fully connected Ascend devices: bytes, the large run, the tiny run, and the corrected GiB/s.
ASCEND = {
    "ALLGATHER": (GIB // 4, 14_754.66, 57.764, 16.944),
    "ALLREDUCE": (2 * GIB, 29_993.87, 41.056, 16.670),
    "REDUCESCATTER": (2 * GIB, 15_802.01, 59.929, 15.821),
    "ALLTOALL": (2 * GIB, 17_763.6, 116.886, 14.074),
}


def network_text(*dimensions):
    keys = ("topologies-per-dim", "units-count", "links-count", "link-latency", "link-bandwidth")
    return json.dumps(
        {"dimensions-count": len(dimensions), **dict(zip(keys, zip(*dimensions, strict=True), strict=True))}
    )


def system_text(algorithm="ring", splits=1, active=1, policy="LIFO", optimization="localBWAware"):
    lines = [f"{key}: {algorithm}" for key in IMPLEMENTATION_KEYS.values()]
    lines += [f"scheduling-policy: {policy}", "endpoint-delay: 10", f"collective-optimization: {optimization}"]
    return "\n".join([*lines, f"preferred-dataset-splits: {splits}", f"active-chunks-per-dimension: {active}"])


def micro(collective="ALLREDUCE", size=2**26):
    return f"MICRO\n1\nlayer -1 5 NONE 0 5 NONE 0 5 {collective} {size} 5\n"


@pytest.fixture
def simulate(cli, write):
    def simulate(network, system, workload, *options):
        given = {"network": network, "system": system, "workload": workload}
        paths = [
            f"--{name}={write(name, file) if isinstance(file, str | bytes) else file}" for name, file in given.items()
        ]
        finished = cli("cluster", "simulate", *paths, "--json", *options)
        return json.loads(finished.out) if finished.status == 0 else finished

    return simulate


def test_one_dimension_matches_astra_sim_within_a_percent(simulate, shared):
    rows = list(csv.DictReader((shared / "reference/astra/expected_1d.csv").read_text().splitlines()))
    assert len(rows) > 40
    for row in rows:
        network = network_text([row["topology"], *(float(row[key]) for key in list(row)[1:5])])
        system = system_text(row["algorithm"], row["splits"], row["active_chunks"])
        result = simulate(network, system, micro(row["collective"], row["bytes"]), "--no-contention")
        assert result["total_us"] == pytest.approx(float(row["total_us"]), rel=0.01), row


def test_samples_match_astra_sim_and_dlrm_is_refused_by_name(simulate, shared):
    folder = shared / "reference/astra"
    for row in csv.DictReader((folder / "expected_examples.csv").read_text().splitlines()):
        result = simulate(*(folder / kind / row[kind] for kind in ("network", "system", "workload")), "--no-contention")
        if "DLRM" in row["workload"]:
            result.fails_with("HYBRID_DLRM is not supported")
            continue
        for key in ("total_us", "compute_us", "exposed_comm_us"):
            assert result[key] == pytest.approx(float(row[key]), rel=0.001), (row, key)
            assert sum(layer[key] for layer in result["layers"]) == pytest.approx(result[key])


def test_timings_from_elsewhere_give_the_published_figures_and_predict_the_ascend_times(cli, write, simulate, tmp_path):
    timings = {
        "ranks": 8,
        "topology": "FullyConnected",
        "send": {"tiny_us": 33.254, "large_us": 52_886.56, "bytes": GIB},
        "collectives": {
            name: dict(zip(("bytes", "large_us", "tiny_us"), figures, strict=False)) for name, figures in ASCEND.items()
        },
    }
    out = tmp_path / "ascend"
    network = json.loads(
        cli("cluster", "calibrate", "--timings", write("t.json", [timings]), "--out", out, "--json").out
    )
    assert network["link-bandwidth"] == pytest.approx([18.908], abs=1e-3) and network["link-latency"] == [33_254]
    assert network["per-collective"]["ALLREDUCE"]["link-latency"] == [20_528]
    for name, (size, measured_us, tiny_us, gib_per_s) in ASCEND.items():
        assert network["per-collective"][name]["link-bandwidth"] == pytest.approx([gib_per_s], abs=1e-3)
        written = simulate(out / "network.json", out / "system.txt", out / f"{name}.txt")
        by_hand = network_text(["FullyConnected", 8, 7, 1000 * tiny_us, gib_per_s])
        chunked = simulate(by_hand, system_text("direct", 8, 8), micro(name, size))
        assert [written["total_us"], chunked["total_us"]] == pytest.approx([measured_us] * 2, rel=0.01)


@pytest.mark.parametrize("algorithm", ["ring", "direct", "halvingDoubling", "doubleBinaryTree", "oneRing", "oneDirect"])
@pytest.mark.parametrize("active", [1, 8])
def test_no_all_reduce_is_quicker_than_a_shared_link_allows(simulate, algorithm, active):
    result = simulate(network_text(["Switch", 8, 1, 500, 50]), system_text(algorithm, 8, active), micro(size=GIB))
    assert result["total_us"] >= 2 * 7 / 8 / 50 * 1e6


def test_lifo_hides_more_of_the_first_layers_gradient_and_compute_hides_the_rest(simulate):
    layers = "".join(f"l{at} -1 1000 NONE 0 1000 NONE 0 1000 ALLREDUCE {2**24} 0\n" for at in range(4))
    network = network_text(["Ring", 4, 2, 1, 1])
    lifo, fifo = (
        simulate(network, system_text(splits=4, policy=policy), f"DATA\n4\n{layers}") for policy in ("LIFO", "FIFO")
    )
    assert lifo["total_us"] == pytest.approx(fifo["total_us"])
    assert lifo["layers"][0]["exposed_comm_us"] < 0.4 * fifo["layers"][0]["exposed_comm_us"]
    hidden = simulate(network, system_text(), f"DATA\n4\n{layers.replace(' 1000 ', ' 100000000 ')}")
    assert [layer["exposed_comm_us"] > 0 for layer in hidden["layers"]] == [True, False, False, False]


def test_hybrid_policies_put_the_model_on_their_own_dimensions(simulate):
    def exposed_us(policy, *dimensions):
        workload = f"{policy}\n1\nlayer -1 0 ALLREDUCE {GIB} 0 NONE 0 0 NONE 0 0"
        return simulate(network_text(*dimensions), system_text("ring_ring"), workload)["exposed_comm_us"]

    fast, slow, wide = ["Switch", 2, 1, 0, 100], ["Switch", 2, 1, 0, 1], ["Switch", 8, 1, 0, 100]
    assert exposed_us("HYBRID_DATA_MODEL", fast, slow) == pytest.approx(1e4, rel=1e-3)
    assert exposed_us("HYBRID_MODEL_DATA", fast, slow) == pytest.approx(1e6, rel=1e-3)
    assert exposed_us("HYBRID_TRANSFORMER model_parallel_NPU_group: 2", wide, slow) == pytest.approx(1e4, rel=1e-3)


@pytest.mark.parametrize(
    ("changes", "fragment"),
    [
        ({"network": "{"}, "not valid JSON"),
        ({"network": network_text(["Torus", 4, 2, 1, 1])}, "dimension 0"),
        ({"network": network_text(["Ring", 4, 2, 1, 0])}, "link-bandwidth"),
        ({"network": network_text(["FullyConnected", 8, 2, 1, 1])}, "need 7 links"),
        ({"network": network_text(["Ring", 4, 2, 1, 1], ["Ring", 4, 2, 1, 1])}, "1 algorithms for 2 dimensions"),
        ({"system": system_text("butterfly")}, "system:1: the algorithm butterfly"),
        ({"system": system_text(splits=0)}, "preferred-dataset-splits"),
        ({"system": system_text() + "\nlocal-reduction-delay: 3"}, "local-reduction-delay"),
        ({"workload": micro().replace("\n1\n", "\n2\n")}, "promises 2 layers"),
        ({"workload": micro(size="nan")}, "workload:3"),
        ({"workload": micro("BROADCAST")}, "BROADCAST"),
        ({"workload": b"\xff\x00\x80"}, "UTF-8"),
        ({"workload": micro().replace("MICRO", "HYBRID_TRANSFORMER model_parallel_NPU_group: 3")}, "does not divide"),
    ],
)
def test_bad_file_is_refused_with_its_place(simulate, changes, fragment):
    files = {"network": network_text(["Ring", 4, 2, 1, 1]), "system": system_text(), "workload": micro()}
    simulate(**files | changes).fails_with(fragment)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows_are_read(simulate, encoding):
    files = [network_text(["Ring", 4, 2, 1, 1]), system_text(), micro()]
    assert simulate(*(text.replace("\n", "\r\n").encode(encoding) for text in files)) == simulate(*files)


def test_live_calibration_writes_files_that_give_its_own_timings_back(cli, simulate, tmp_path):
    out = tmp_path / "out"
    assert cli("cluster", "calibrate", "--ranks", 2, "--large-mib", 32, "--out", out).status == 0
    for name, timing in json.loads((out / "timings.json").read_text())["collectives"].items():
        result = simulate(out / "network.json", out / "system.txt", out / f"{name}.txt")
        assert result["total_us"] == pytest.approx(timing["large_us"] + timing["tiny_us"], rel=1e-3)


def test_plan_agrees_with_arithmetic_by_hand(cli, write, tmp_path):
    network = write("network.json", network_text(["Switch", 8, 1, 0, 200], ["Switch", 2, 1, 0, 10]))
    command = ["cluster", "plan", "--network", network, "--out", tmp_path / "plan", "--json"]
    report = json.loads(cli(*command, "--gpus", "1,8,64,1024", "--tflops", 100).out)
    one, eight, many, most = report["rows"]
    assert one["efficiency"] == 1 and one["step_s"] == pytest.approx(6 * 2.625e9 * 524_288 / 1e14, rel=0.04)
    # 16 micro-batches, each with an all-reduce of bf16 gradients, and one all-gather of the weights.
    assert eight["communication_s"] == pytest.approx(33 * 7 / 8 * 2 * report["parameters"] / 200 / GIB, rel=1e-3)
    assert many["step_s"] < many["optcc_step_s"] < many["slow_link_step_s"] and many["memory_gib"] < one["memory_gib"]
    assert most["idle_gpus"] == 512 and most["efficiency"] < 0.5
    assert (tmp_path / "plan/plan.png").stat().st_size > 10_000
    cli(*command, "--gpus", "8").fails_with("other inputs", "--overwrite")
    cli(*command, "--gpus", "12", "--overwrite").fails_with("groups of 8")
