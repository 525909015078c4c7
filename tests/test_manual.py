"""The manual works as it is written: each page's commands and Python examples run in order, on a tiny model.

Blocks marked `sh` or `python` are run. Those marked `bash` are only parsed, in test_docs.py. In a guide, a `text` or
`json` block that follows a command is its output, and must match the real output apart from numbers and replies.
The routes, report keys and defaults that a page lists are checked too.
"""

import ast
import io
import json
import re
import shlex
import shutil
import signal
import subprocess
import sys
import threading
from contextlib import ExitStack
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx
import openpyxl
import pytest
import yaml

from pangu_dialogue.data_pipeline import fetch
from pangu_dialogue.data_pipeline.readers.inputs import Input
from pangu_dialogue.data_pipeline.records import STARTER_CORPUS
from pangu_dialogue.model.io.lineage import paths_in, read_lineage, remember_data_paths
from pangu_dialogue.settings import dotted_values
from pangu_dialogue.train.config import RunConfig

CHECKOUT = Path(__file__).parent.parent
PAGES = {
    path.relative_to(CHECKOUT).as_posix().removeprefix("docs/"): path.read_text()
    for path in [*CHECKOUT.glob("README*.md"), *CHECKOUT.glob("docs/**/*.md")]
}
# Commands with these words are only parsed, in test_docs.py. They run for real in the tests named here.
NOT_RUN = {
    "make ": "test_package.py",
    "--hostfile": "train/test_hosts.py",
    "cluster drill": "train/test_faults.py",
    "eval judge": "eval/test_ratings.py",
    "pangu_2_6B": "model/test_convert.py",
}
TINY_TRAINING = (
    *("model.width=16", "model.layers=2", "model.heads=2", "model.context_tokens=64", "tokenizer.vocab_size=1200"),
    *("train.batch_tokens=256", "train.max_steps=20", "train.warmup_steps=2", "train.valid_tokens=1024"),
)
PATH_KEYS = {"output_dir", "init_from", "data.train"}
FEW_SHORT_REPLIES = ("--samples", "20", "--set", "max_tokens=8")
DOCUMENTED_SERVER = "http://127.0.0.1:8000"


def blocks(page, *languages):
    """The language and the text of each code block, with continued shell lines joined."""
    found = re.findall(r"^```(\w*)\n(.*?)^```", PAGES[page].replace("\\\n", ""), re.S | re.M)
    return [block for block in found if block[0] in languages]


def table(page, heading):
    """The rows of the first table whose first column has this heading."""
    rows = re.search(rf"^\| {heading} \|.*\n.*\n((?:\|.*\n)+)", PAGES[page], re.M)[1]
    return [[cell.strip() for cell in re.split(r"(?<!\\)\|", row)[1:-1]] for row in rows.splitlines()]


def names(cell):
    return re.findall("`([^`]+)`", cell)


def wording(text):
    """Only the English words, since numbers and replies change with the data and the processor."""
    return " ".join(re.findall("[A-Za-z]+", text.replace(str(Path.cwd()), "")))


def check_output(language, shown, printed):
    if language == "json":
        assert keys_in(json.loads(shown)) - keys_in(json.loads(printed)) == set()
    else:
        assert [line for line in shown.splitlines() if wording(line) not in wording(printed)] == [], printed


class Reader:
    """Follows one page, in a folder that has the files which the page takes for granted."""

    def __init__(self, page, request, resources):
        self.page, self.request, self.resources = page, request, resources
        self.cli, self.monkeypatch = map(request.getfixturevalue, ("cli", "monkeypatch"))
        self.server = self.url = None
        self.variables, self.printed = {}, []

    def follow(self):
        for language, code in blocks(self.page, "sh", "python", "text", "json"):
            if language == "python":
                exec(self.with_server(f"from pangu_dialogue import Chatbot\n{code}"), self.variables)
            elif language == "sh":
                lines = [line for line in code.splitlines() if not any(word in line for word in NOT_RUN)]
                outputs = [self.run(*shlex.split(self.with_server(line), comments=True)) for line in lines]
                self.printed.append("".join(outputs))
            elif self.printed and self.page.startswith("guides/"):
                check_output(language, code, self.printed[-1])

    def with_server(self, text):
        if DOCUMENTED_SERVER in text and not self.server:
            self.start("serve", "runs/first")
        return text.replace(DOCUMENTED_SERVER, self.url or "").replace("Qwen/Qwen3-0.6B", "runs/second")

    def run(self, program, *words):
        """Returns what the command printed."""
        if program == "curl":
            if not shutil.which("curl"):
                pytest.skip("needs curl")
            return subprocess.check_output(["curl", "--fail", "--noproxy", "*", *words], text=True, timeout=60)
        if program == "deepspeed" or words[0] == "train":
            return self.train(words)
        if words[0] == "serve" or words[:2] == ("eval", "rate"):
            return self.start(*words)
        if words[0] == "eval" and words[1] in ("static", "decoding", "self-chat", "tune"):
            words += FEW_SHORT_REPLIES
        if "--requests-per-minute" in words:
            words += ("--requests-per-minute", "60000")
        self.monkeypatch.setattr(sys, "stdin", io.StringIO("你好\n"))
        finished = self.cli(*words)
        assert finished.status == 0, (words, finished.err)
        return finished.out + finished.err

    def train(self, words):
        """On DeepSpeed ranks that are already up. tests/train starts both launchers as a user does."""
        recipe = words[words.index("--config") + 1] if "--config" in words else "tiny"
        settings = dict(word.split("=") for word in words if "=" in word)
        settings.setdefault("output_dir", "runs/other")
        settings |= {key: Path(settings[key]).absolute() for key in settings.keys() & PATH_KEYS}
        if recipe != "base-finetune":  # A new model must learn to write in 20 steps. The packaged one already can.
            settings["train.learning_rate"] = 0.02
        run = self.request.getfixturevalue("new_run")()
        run.settings = [f"{key}={value}" for key, value in settings.items()]
        return self.request.getfixturevalue("one_rank").train(run, *TINY_TRAINING, recipe=recipe).said

    def start(self, *words):
        self.stop()
        command, said = [sys.executable, "-m", "pangu_dialogue", *words, "--port", "0"], ""
        self.server = self.resources.enter_context(subprocess.Popen(command, stderr=subprocess.PIPE, text=True))
        self.resources.callback(self.server.kill)
        while not (address := re.search(r"http://[\d.:]+", said)):
            line = self.server.stderr.readline()
            assert line, said
            said += line
        self.url = address[0]
        assert httpx.get(self.url, timeout=60).status_code == 200
        return said

    def stop(self):
        if self.server:
            self.server.send_signal(signal.SIGTERM)
            assert self.server.wait(60) == 0


@pytest.fixture
def kdconv(write, tmp_path, monkeypatch):
    """A small corpus in KdConv's place, which `data fetch` gets from a loopback server."""
    starter, ids = Input(STARTER_CORPUS), {}
    for name, selection in (
        ("train", starter.for_training()),
        ("dev", starter.for_validation()),
        ("test", starter.for_evaluation()),
    ):
        dialogues = [{"messages": [{"message": turn} for turn in chat.turns]} for chat in list(selection)[:100]]
        file = write(f"publisher/travel/{name}.json", json.dumps(dialogues))
        ids[f"travel/{name}.json"] = fetch.git_blob_id(file.read_bytes())
    write("publisher/travel/kb_travel.json", json.dumps({"故宫": [["故宫", "门票", "60元"]]}))
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path / "publisher")
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setitem(fetch.PUBLISHED, "kdconv", fetch.PublishedCorpus(url, "a test corpus", ids))
        yield tmp_path / "publisher"
        server.shutdown()


@pytest.fixture
def provide(cli, write, kdconv, starter_dialogues, tmp_path, monkeypatch):
    """Makes what a page reads without having written it."""
    monkeypatch.chdir(tmp_path)
    pairs, released = [chat.turns[:2] for chat in starter_dialogues[::5]], CHECKOUT / "tests/released/version-1"

    def sheet(name):
        book = openpyxl.Workbook()
        for row in [["问题", "答案"], *pairs]:
            book.active.append(row)
        book.save(name)

    def run(name):
        """With the data that it was trained on, where the model finds it."""
        shutil.copytree(released / "run", name)
        inputs = paths_in(read_lineage(f"{name}/model"))
        remember_data_paths(Path(name) / "model", dict.fromkeys(inputs, str(released / "corpus")))

    def replies(name):
        items = cli("eval", "items", "kdconv", "--samples", 20).out.splitlines()
        write(name, [json.loads(item) | {"hypothesis": "好的"} for item in items])

    def output(*words):
        return lambda name: cli("eval", *words, "--out", name, *FEW_SHORT_REPLIES)

    def text(content):
        return lambda name: write(name, content)

    makers = {
        "kdconv": partial(shutil.copytree, kdconv),
        "clean": partial(shutil.copytree, released / "corpus"),
        "new-chats": partial(shutil.copytree, STARTER_CORPUS / "food"),
        **dict.fromkeys(("runs/first", "runs/second", "runs/third"), run),
        "我的对话.txt": text("".join("\t".join(chat.turns) + "\n" for chat in starter_dialogues[::3])),
        "LCCC-large.json": text(json.dumps([list(map(" ".join, pair)) for pair in pairs[:60]])),
        "chats.jsonl": text([{"turns": chat.turns} for chat in starter_dialogues[1::5]]),
        "faq.csv": text("问题,答案\n" + "".join(f"{question},{answer}\n" for question, answer in pairs[60:])),
        "my-chats.xlsx": sheet,
        "benchmark.jsonl": text(pairs[:5]),
        "my-replies.jsonl": replies,
        "other-scores": output("static", "runs/first", "kdconv", "--decoding", "beam", "--protocol", "eva"),
        "other-talk": output("self-chat", "runs/first", "--seed", 0, "--decoding", "greedy"),
        "facts.tsv": text(blocks("guides/serve.md", "tsv")[0][1]),
        "safety.yaml": text(blocks("replies.md", "yaml")[0][1]),
        "docs/cluster.json": text((CHECKOUT / "docs/cluster.json").read_text()),
        "timings.json": text(blocks("simulator.md", "json")[0][1]),
        "network.json": simulator_files,
        "job.log": text(
            "[rank0]:[E709 17:05:38.16 ProcessGroupNCCL.cpp:688] [Rank 0] Watchdog caught collective operation "
            "timeout: WorkNCCL(SeqNum=81, OpType=ALLREDUCE, NumelIn=5, NumelOut=5, Timeout(ms)=600000) "
            "ran for 600020 milliseconds"
        ),
    }

    def provide(page):
        code = "".join(code for _, code in blocks(page, "sh", "python"))
        for name, make in makers.items():
            is_read = re.search(rf"[ =\"]{re.escape(name)}\b(?!-)", code) or name == "runs/second"
            if is_read and not re.search(rf"(--out |output_dir=){re.escape(name)}\s", code):
                make(name)

    return provide


def simulator_files(_):
    dimension = {
        "topologies-per-dim": "Ring",
        "units-count": 4,
        "links-count": 2,
        "link-latency": 9,
        "link-bandwidth": 9,
    }
    Path("network.json").write_text(
        json.dumps({"dimensions-count": 1} | {key: [value] for key, value in dimension.items()})
    )
    collectives = ("all-reduce", "all-gather", "reduce-scatter", "all-to-all")
    Path("system.txt").write_text("".join(f"{name}-implementation: ring\n" for name in collectives))
    Path("workload.txt").write_text("MICRO\n1\nlayer -1 5 NONE 0 5 NONE 0 5 ALLREDUCE 1048576 5\n")


def keys_in(value):
    """At any depth."""
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return {*(value if isinstance(value, dict) else ()), *(key for child in inner for key in keys_in(child))}


def check_report(page, file):
    documented = {name for row in table(page, "Key") for name in names(row[0])}
    assert documented - keys_in(json.loads(Path(file).read_text())) == set()


def check_server(reader):
    """The guide's server answers as both the guide and the reference say."""
    [with_facts] = [json.loads(output) for output in reader.printed if "60元" in output]
    assert "60元" in with_facts["choices"][0]["message"]["content"]
    body = {"messages": [{"role": "user", "content": "你好"}]}
    for row in table("serving.md", "Route"):
        method, *routes = " ".join(names(row[0])).replace("NAME", "builtin").split()
        for route in routes:
            assert httpx.request(method, reader.url + route, json=body if method == "POST" else None).status_code == 200
    response = dotted_values(httpx.post(f"{reader.url}/v1/chat/completions", json=body).json())
    assert {names(row[0])[0] for row in table("serving.md", "Field of a response")} <= response.keys()
    metrics = httpx.get(f"{reader.url}/metrics").text
    for row in table("serving.md", "Metric, after `pangu_`"):
        assert all(f"pangu_{name}" in metrics for name in names(row[0]))


def check_run(_):
    for file, contents in table("training.md", "File"):
        path = Path("runs/first") / names(file)[0]
        assert path.exists()
        if path.name in ("metrics.jsonl", "samples.jsonl"):
            assert set(names(contents)) <= json.loads(path.read_text().splitlines()[-1]).keys()


CHECKS = {
    "cleaning.md": lambda _: check_report("cleaning.md", "clean/report.json"),
    "conversations.md": lambda _: check_report("conversations.md", "talk/report.json"),
    "guides/serve.md": check_server,
    "training.md": check_run,
}


def with_its_worker(page):
    """The pages that train share one worker, so that ranks start once for them."""
    trains = any(
        re.search("^(deepspeed|pangu-dialogue train) (?!.*--hostfile)", code, re.M) for _, code in blocks(page, "sh")
    )
    return pytest.param(page, marks=[pytest.mark.xdist_group("manual")] * trains)


@pytest.mark.parametrize("page", [with_its_worker(page) for page in sorted(PAGES) if blocks(page, "sh", "python")])
def test_page_works_as_written(page, provide, request):
    provide(page)
    with ExitStack() as resources:
        (reader := Reader(page, request, resources)).follow()
        if page in CHECKS:
            CHECKS[page](reader)


def test_kdconv_guide_has_the_settings_of_the_benchmark():
    statements = ast.parse((CHECKOUT / "benchmarks/talk.py").read_text()).body
    constants = {ast.unparse(node.targets[0]): node.value for node in statements if isinstance(node, ast.Assign)}
    finetuning, candidates, variety = (
        ast.literal_eval(constants[name]) for name in ("FINETUNING", "CANDIDATES", "VARIETY")
    )
    _, train, tune, _ = (code.split() for _, code in blocks("guides/kdconv.md", "sh"))
    overrides = (word.split("=") for word in train if "=" in word)
    assert {key: yaml.safe_load(value) for key, value in overrides if key not in PATH_KEYS} == finetuning
    assert {word for word in tune if "=" in word} == set(candidates)
    assert float(tune[tune.index("--variety") + 1]) == variety


@pytest.mark.parametrize("page", ["training.md", "watchdogs.md", "collectives.md"])
def test_documented_defaults_are_the_real_ones(page):
    real, compared = dotted_values(RunConfig(output_dir="run").model_dump(mode="json")), 0
    for keys, defaults, _ in table(page, r"Key(?= \| Default)"):
        values = [yaml.safe_load(value.replace("`", "").replace("none", "null")) for value in defaults.split(", ")]
        for key, value in zip(names(keys), values, strict=False):
            # Words such as "the starter corpus" describe a default that is worked out later.
            if key in real and not (isinstance(value, str) and real[key] is None) and key != "output_dir":
                assert real[key] == value, key
                compared += 1
    assert compared >= 3
