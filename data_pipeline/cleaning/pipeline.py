"""`data clean`: four passes over shards, with the corpus-wide decisions taken between them."""

import shutil
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from pangu_dialogue.console import ProgressBar, notice
from pangu_dialogue.data_pipeline.cleaning.copies import cap_replies, drop_copies
from pangu_dialogue.data_pipeline.cleaning.executors import Executor, ExecutorKind, open_executor
from pangu_dialogue.data_pipeline.cleaning.near_duplicates import drop_near_duplicates
from pangu_dialogue.data_pipeline.cleaning.prepare import Assignment, cut_shards, prepare_shard
from pangu_dialogue.data_pipeline.cleaning.record_cleaner import cleaner_for
from pangu_dialogue.data_pipeline.cleaning.report import Outcome, write_report
from pangu_dialogue.data_pipeline.cleaning.rules import InTest, Rules
from pangu_dialogue.data_pipeline.cleaning.sift import sift_shard
from pangu_dialogue.data_pipeline.cleaning.survey import build_tables, survey_shard
from pangu_dialogue.data_pipeline.cleaning.tally import Tally
from pangu_dialogue.data_pipeline.cleaning.workspace import Fates, Role, Roles, Workspace
from pangu_dialogue.data_pipeline.cleaning.write import write_shard
from pangu_dialogue.data_pipeline.holdout import held_out
from pangu_dialogue.data_pipeline.reading.bad_records import BadRecords
from pangu_dialogue.data_pipeline.reading.inputs import Input
from pangu_dialogue.data_pipeline.records import CLEAN_CORPUS, TEST, VALID
from pangu_dialogue.data_pipeline.words import read_word_list
from pangu_dialogue.errors import CorpusError, OutputError
from pangu_dialogue.folders import beside


@dataclass(frozen=True)
class CleaningJob:
    """`relabel` renames splits as they are read, for example to train on a corpus's dev split."""

    inputs: Sequence[Input]
    rules: Rules
    excluded: Sequence[Input] = ()
    holdout: float = 0.0
    relabel: dict[str | None, str] | None = None

    def assignments(self) -> list[Assignment]:
        return [
            *(Assignment(file, self.relabel or {}) for source in self.inputs for file in source.files),
            *(Assignment(file, {}, is_excluded=True) for source in self.excluded for file in source.files),
        ]

    def fingerprint(self) -> str:
        """Changes whenever finished shards could be out of date."""
        files = [assignment.file for assignment in self.assignments()]
        paths = [source.path for file in files for source in (file.source, *file.container.companions)]
        stamps = [(path.stat().st_size, path.stat().st_mtime_ns) for path in (*paths, *self.rules.word_files())]
        read_as = [(str(source.path.absolute()), source.options) for source in (*self.inputs, *self.excluded)]
        parts = (
            version("pangu-dialogue"),
            paths,
            stamps,
            read_as,
            len(self.inputs),
            self.rules,
            self.holdout,
            self.relabel,
        )
        return xxhash.xxh3_128_hexdigest(ascii(parts).encode())


def clean_corpus(
    job: CleaningJob,
    out: Path,
    *,
    workers: int | None = None,
    executor: ExecutorKind = ExecutorKind.LOCAL,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Write a clean corpus to `out`, and return what its report.json holds."""
    for source in (*job.inputs, *job.excluded):
        if source.path.resolve().is_relative_to(out.resolve()):
            raise OutputError(f"{out}: writing here would replace the input {source.path}. Choose another --out.")
        if out.resolve().is_relative_to(source.path.resolve()):
            raise OutputError(f"{out}: it lies inside the input {source.path}, which would grow. Choose another --out.")
    with (
        CLEAN_CORPUS.create(out, [source.path for source in job.inputs], overwrite=overwrite) as staging,
        _workspace(job, out) as workspace,
        open_executor(executor, workers) as pool,
    ):
        outcome = _Run(job, workspace, pool).clean(staging)
        if not outcome.tally.kept:
            reasons = ", ".join(f"{reason} {count:,}" for reason, count in outcome.tally.dropped.most_common())
            raise CorpusError(
                f"{job.inputs[0].path}: nothing is left after cleaning (dropped: {reasons}). "
                "Check the corpus, or switch those rules off with --rules."
            )
        return write_report(staging, job.inputs, workspace.rules, outcome)


@contextmanager
def _workspace(job: CleaningJob, out: Path) -> Iterator[Workspace]:
    """Kept after a kill or a full disk, so that the same command resumes."""
    rules = job.rules
    if job.excluded and not rules.in_test.enabled:
        rules = rules.model_copy(update={"in_test": InTest()})
    for path in rules.word_files():
        read_word_list(path)  # A missing one is reported before any work.
    root = beside(out.resolve(), "shards")
    workspace = Workspace(root / job.fingerprint(), rules, job.fingerprint())
    cleaner_for(rules, workspace.version)  # Built here, so that forked workers have it ready.
    if workspace.folder.exists():
        notice(f"Resuming with {len(list(workspace.folder.glob('*.prepared.json'))):,} finished shards.")
    else:
        shutil.rmtree(root, ignore_errors=True)
        workspace.folder.mkdir(parents=True)
    try:
        yield workspace
    except CorpusError:
        shutil.rmtree(root, ignore_errors=True)
        raise
    shutil.rmtree(root)


class _Run:
    def __init__(self, job: CleaningJob, workspace: Workspace, executor: Executor) -> None:
        self._job, self._workspace, self._executor = job, workspace, executor
        self._assignments = job.assignments()
        self._file_names = [each.file.source.label for each in self._assignments]
        self._outcome = Outcome()

    def clean(self, out: Path) -> Outcome:
        sizes = self._prepare()
        roles, fates = self._first_decisions(len(sizes))
        self._each_shard("Counting", survey_shard, sizes, [roles, fates])
        build_tables(self._workspace, len(sizes))
        sifted = self._each_shard("Sifting", sift_shard, sizes, [roles, fates], self._file_names)
        sizes = [summary["pieces"] for summary in sifted]
        for summary in self._each_shard(
            "Writing", write_shard, sizes, [self._last_decisions(sizes)], self._file_names, out
        ):
            self._outcome.written.update(summary["written"])
            self._outcome.stats.add(summary["stats"])
        return self._outcome

    def _prepare(self) -> list[int]:
        """Returns the number of pieces in each shard."""
        max_bad_share = self._job.inputs[0].options.max_bad_share
        bad_records = [BadRecords(name, max_bad_share) for name in self._file_names]
        frames_read: Counter[int] = Counter()
        sizes = []
        tasks = ((self._workspace, number, shard) for number, shard in enumerate(cut_shards(self._assignments)))
        with ProgressBar("Reading", None, "records") as progress:
            for summary in self._executor.map(prepare_shard, tasks):
                sizes.append(summary["pieces"])
                self._outcome.tally.add(Tally.from_json(summary["tally"]))
                for segment in summary["files"]:
                    index = segment["file"]
                    frames_read[index] += segment["frames"]
                    for line, cause in segment["bad"]:
                        bad_records[index].add(line, cause)
                    bad_records[index].check_so_far(frames_read[index])
                    progress.advance(segment["frames"])
        for index, bad in enumerate(bad_records):
            bad.finish(frames_read[index])
        if not sizes:
            raise CorpusError(f"{self._job.inputs[0].path}: the corpus is empty. Give one that holds dialogues.")
        self._outcome.bad_records = [bad for bad in bad_records if bad.count]
        return sizes

    def _each_shard(
        self,
        label: str,
        function: Callable[..., dict[str, Any]],
        sizes: list[int],
        arrays: list[NDArray[Any]],
        *shared: Any,
    ) -> list[dict[str, Any]]:
        """Run a pass. Each shard gets its own part of `arrays`, and all get `shared`."""
        parts = [np.split(array, np.cumsum(sizes)[:-1]) for array in arrays]
        tasks = ((self._workspace, number, *own, *shared) for number, own in enumerate(zip(*parts, strict=True)))
        summaries = []
        with ProgressBar(label, len(sizes), "shards") as progress:
            for summary in self._executor.map(function, tasks):
                if "tally" in summary:
                    self._outcome.tally.add(Tally.from_json(summary.pop("tally")))
                summaries.append(summary)
                progress.advance()
        return summaries

    def _first_decisions(self, shards: int) -> tuple[Roles, Fates]:
        """Hold-outs come first, so that they are kept out of training as a published test split is."""
        roles = self._workspace.gather("prepared", shards, "role")
        if self._job.holdout:
            has_test = any(
                self._workspace.path("published_test.jsonl", shard).stat().st_size for shard in range(shards)
            )
            missing = {VALID: not (roles == Role.VALID).any(), TEST: not has_test}
            candidates = np.flatnonzero(roles == Role.TRAIN)
            hashes = self._workspace.gather("prepared", shards, "record_hash")[candidates]
            for split, role in ((VALID, Role.VALID), (TEST, Role.HELD_OUT_TEST)):
                if missing[split]:
                    roles[candidates[held_out(hashes, self._job.holdout, split)]] = role
        return roles, drop_copies(self._workspace.gather("prepared", shards, "key"), roles, self._workspace.rules)

    def _last_decisions(self, sizes: list[int]) -> Fates:
        """Copies are sought again, because cutting turns out can make two dialogues the same."""
        workspace, rules, shards = self._workspace, self._workspace.rules, len(sizes)
        roles = workspace.gather("sifted", shards, "role")
        fates = drop_copies(workspace.gather("sifted", shards, "key"), roles, rules)
        if rules.replies_per_context.enabled:
            cap_replies(
                workspace.gather("sifted", shards, "context_key"), roles, fates, rules.replies_per_context.max_replies
            )
        if rules.near_duplicate.enabled:
            drop_near_duplicates(workspace, self._executor, np.cumsum([0, *sizes[:-1]]), roles, fates)
        return fates
