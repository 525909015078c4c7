"""The whole pipeline in one command: clean, finetune, evaluate, talk."""

import json
import shlex
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import xxhash

from pangu_dialogue.console import notice, printable, stdout
from pangu_dialogue.data_pipeline.cleaning.config import CleaningConfig
from pangu_dialogue.data_pipeline.cleaning.pipeline import clean_corpus
from pangu_dialogue.data_pipeline.cleaning.report.summary import summary_line
from pangu_dialogue.data_pipeline.fetch import PUBLISHED, fetch
from pangu_dialogue.data_pipeline.readers.inputs import Input, Selection
from pangu_dialogue.data_pipeline.records import SPLITS, STARTER_CORPUS, TEST, TRAIN, VALID
from pangu_dialogue.errors import ConfigError, CorpusError
from pangu_dialogue.eval.data.items import TestSet, items_of, sample_items
from pangu_dialogue.folders import FolderKind, change_since_written, lacks_checksums, set_aside
from pangu_dialogue.train.launcher.placement import Placement
from pangu_dialogue.train.launcher.supervisor import Supervisor
from pangu_dialogue.train.recipes import load_run_config

DEMO = FolderKind("demo", "demo.json", migrations=[lambda version_1: version_1 | {"from_scratch": True}])
_HOLDOUT = 0.05
_SAMPLES = 1000
_SHOWN_PROMPTS = 5
# The step limits keep a large corpus to minutes. More epochs on a small one only overfit it.
_FINETUNING = ("base-finetune", {"train.max_steps": 240})
_FROM_SCRATCH = ("tiny", {"train.max_steps": 3000, "train.max_epochs": 12, "train.patience": 3})
_CAVEAT = "The model is tiny. It makes small talk, invents facts, and is no adviser."
_CAVEAT_FROM_SCRATCH = (
    "A model trained from nothing for minutes only shows that the pipeline works. "
    "Its replies will often make no sense. Without --from-scratch, the demo finetunes the packaged model."
)


def run_demo(
    data: str | None, out: Path | None, steps: int | None = None, *, from_scratch: bool = False, overwrite: bool = False
) -> int:
    """Returns the exit status. Running it again resumes the training."""

    def prepare_output(folder: Path) -> bool:
        """Return whether `folder` may be overwritten, which it may unless the user has changed it.

        A folder from an earlier release has no checksums to show that, so it is backed up.
        """
        if lacks_checksums(folder) and not overwrite:
            set_aside(folder, "earlier")
        return overwrite or not change_since_written(folder)

    name = "demo-from-scratch" if from_scratch else "demo"
    if data in PUBLISHED and not Path(data).exists():
        from_scratch = _open_demo_folder(out := out or Path("runs") / f"{name}-{data}", data, from_scratch)
        if overwrite or not lacks_checksums(out / "raw"):  # An earlier release's download is used as it is.
            fetch(PUBLISHED[data], out / "raw", overwrite=prepare_output(out / "raw"))
        training = Input(out / "raw").for_training()
    else:
        training = Input(Path(data).expanduser() if data else STARTER_CORPUS).for_training()
        out, data_hash = _folder_and_data_hash(training, out or (None if data else Path("runs") / name), name)
        from_scratch = _open_demo_folder(out, data_hash, from_scratch)
    corpus, run = out / "corpus", out / "run"

    _heading("1/4 Cleaning")
    if not data:
        notice("Using the starter corpus, which is model-written. Pass DATA= or --data to use your own.")
    if run.exists() and lacks_checksums(corpus):
        notice("An earlier release cleaned this corpus. It stays as it is, so that the run can resume.")
    else:
        _clean(training, corpus, prepare_output(corpus))

    _heading(f"2/4 {'Training a new model' if from_scratch else 'Finetuning the packaged model'} with DeepSpeed")
    recipe, limits = _FROM_SCRATCH if from_scratch else _FINETUNING
    settings: dict[str, Any] = {"output_dir": str(run), "data.train": str(corpus), "train.export": "best", **limits}
    if steps is not None:
        settings |= {"train.max_steps": steps, "train.max_epochs": None, "train.patience": None}
    # Override values are YAML. JSON is valid YAML, and quotes any path safely.
    config = load_run_config(
        recipe, [f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in settings.items()]
    )
    if status := Supervisor(config, arguments=["--overwrite"] if overwrite else []).run(Placement.of(1, None)):
        return status

    _heading("3/4 Scoring on the test split")
    _evaluate(run, corpus, out / "evaluation", prepare_output(out / "evaluation"))
    _heading("4/4 Answering turns of the test split")
    _print_replies({"reply": run} if from_scratch else {"before": config.init_from, "after": run}, corpus)
    stdout.print(f"\n{_CAVEAT_FROM_SCRATCH if from_scratch else _CAVEAT}\n")
    _print_next_steps(out, run)
    return 0


def _heading(text: str) -> None:
    notice(f"\n{text}", "bold")


def _folder_and_data_hash(training: Selection, out: Path | None, name: str) -> tuple[Path, str]:
    """A demo that was started in format version 1 keeps its old hash, so that it resumes in the same folder."""
    for fingerprint in (training.version_1_fingerprint, training.fingerprint):
        data_hash = xxhash.xxh3_64_hexdigest(fingerprint.encode())[:6]
        folder = out or Path("runs") / f"{name}-{training.input.name}-{data_hash}"
        if (DEMO.read_manifest(folder) or {}).get("data") == data_hash:
            break
    return folder, data_hash


def _open_demo_folder(out: Path, data_hash: str, from_scratch: bool) -> bool:
    """Create or check the folder. Returns whether to train from scratch: a resumed demo keeps its first choice."""
    DEMO.check_writable(out)
    if (earlier := DEMO.read_manifest(out)) and (out / "run").exists():
        if earlier["data"] != data_hash:
            raise CorpusError(f"{out}: it holds a demo of other data. Choose another --out, or delete that folder.")
        if from_scratch and not earlier["from_scratch"]:
            raise ConfigError(f"{out}: it holds a finetuned demo. Choose another --out for --from-scratch.")
        if earlier["from_scratch"] and not from_scratch:
            notice(
                f"{out} holds a demo from scratch, which goes on. To finetune the packaged model, give another --out."
            )
        from_scratch = earlier["from_scratch"]
    out.mkdir(parents=True, exist_ok=True)
    DEMO.write_manifest(out, {"data": data_hash, "from_scratch": from_scratch})
    return from_scratch


def _clean(training: Selection, corpus: Path, overwrite: bool) -> None:
    source = training.input
    relabel: dict[str | None, str] = {}
    if training.split is None:
        relabel = dict.fromkeys(SPLITS, TRAIN)
    elif training.split == VALID:
        relabel = {VALID: TRAIN}
        notice(f"{source.path} has no train split, so the demo trains on its dev split, less a slice for validation.")
    if not source.has(TEST):
        notice(f"{source.path} has no test split, so {_HOLDOUT:.0%} of its dialogues are held out as one.")
    report = clean_corpus(CleaningConfig([source], holdout=_HOLDOUT, relabel=relabel), corpus, overwrite=overwrite)
    notice(summary_line(report))
    if not ({TRAIN, TEST} <= report["written"].keys() and next(items_of(Input(corpus).for_evaluation()), None)):
        raise CorpusError(
            f"{source.path}: after cleaning, there are too few dialogues to both train and test. "
            "Give at least a few dozen different ones."
        )


def _evaluate(run: Path, corpus: Path, out: Path, overwrite: bool) -> None:
    # Imported here, so that a mistake in the data is reported without waiting for torch.
    from pangu_dialogue.decoding import PRESETS
    from pangu_dialogue.eval.backends.local import LocalModel
    from pangu_dialogue.eval.backends.token_limit import without_default_limit
    from pangu_dialogue.eval.reports.tables import score_table
    from pangu_dialogue.eval.tasks.static import evaluate_static

    model, options = LocalModel(str(run)), without_default_limit(PRESETS["greedy"])
    report = evaluate_static(model, TestSet([corpus]), out, decoding=options, samples=_SAMPLES, overwrite=overwrite)
    stdout.print(score_table(report))
    notice(
        "echo repeats the last turn, random is another dialogue's reply, retrieval is the reply to the most similar "
        "training turn, and human is the true replies."
    )


def _print_replies(models: Mapping[str, Any], corpus: Path) -> None:
    """Each model answers the same dialogues' opening turns, which need no history to be understood."""
    from pangu_dialogue.model.chat.chatbot import Chatbot

    items = list(items_of(Input(corpus).for_evaluation()))
    shortest = min(len(item.context.messages) for item in items)
    openings = sample_items((item for item in items if len(item.context.messages) == shortest), _SHOWN_PROMPTS, seed=0)
    chatbots = {label: Chatbot.load(model) for label, model in models.items()}
    for item in openings:
        stdout.print(printable(item.context.turns[-1]))
        for label, chatbot in chatbots.items():
            decoding = chatbot.presets["chat"].but(seed=0)
            reply = chatbot.reply(item.context.turns, system=item.context.system, decoding=decoding)
            stdout.print(f"  {label + ':':8}{printable(reply)}")


def _print_next_steps(out: Path, run: Path) -> None:
    script = Path(sys.executable).with_name("pangu-dialogue")
    if shutil.which(script.name) == str(script):
        program = [script.name]
    else:
        program = [str(script)] if script.exists() else [sys.executable, "-m", "pangu_dialogue"]
    stdout.print(f"Reports:   {out / 'corpus' / 'report.html'}  {out / 'evaluation' / 'report.html'}", soft_wrap=True)
    for label, command in (("Chat:    ", "chat"), ("Serve it:", "serve")):
        stdout.print(f"{label}  {shlex.join([*program, command, str(run / 'model')])}", soft_wrap=True)
