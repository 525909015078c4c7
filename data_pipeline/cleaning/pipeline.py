"""`data clean`: four passes over shards, with the corpus-wide decisions taken between them."""

import shutil
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pangu_dialogue.console import ProgressBar, notice, warn
from pangu_dialogue.data_pipeline.cleaning.config import CleaningJob
from pangu_dialogue.data_pipeline.cleaning.counts import Tally
from pangu_dialogue.data_pipeline.cleaning.dedup.exact import Decisions, cap_replies, drop_duplicates, drop_leaks
from pangu_dialogue.data_pipeline.cleaning.dedup.minhash import drop_near_duplicates
from pangu_dialogue.data_pipeline.cleaning.executors.pools import Executor, ExecutorKind, open_executor
from pangu_dialogue.data_pipeline.cleaning.holdout import hold_out
from pangu_dialogue.data_pipeline.cleaning.passes.count import build_tables, survey_shard
from pangu_dialogue.data_pipeline.cleaning.passes.filter import sift_shard
from pangu_dialogue.data_pipeline.cleaning.passes.prepare import cut_shards, prepare_shard
from pangu_dialogue.data_pipeline.cleaning.passes.write import write_shard
from pangu_dialogue.data_pipeline.cleaning.record_cleaner import cleaner_for
from pangu_dialogue.data_pipeline.cleaning.report.removals import CUT_FILE, DROPPED_FILE
from pangu_dialogue.data_pipeline.cleaning.report.summary import Outcome, heavy_losses, write_report
from pangu_dialogue.data_pipeline.cleaning.rules import Rules
from pangu_dialogue.data_pipeline.cleaning.shards.pieces import PREPARED, SIFTED, PieceIndex
from pangu_dialogue.data_pipeline.cleaning.shards.workspace import Role, Roles, Workspace
from pangu_dialogue.data_pipeline.readers.bad_records import BadRecords
from pangu_dialogue.data_pipeline.readers.inputs import check_output_apart
from pangu_dialogue.data_pipeline.records import CLEAN_CORPUS, TEST, VALID
from pangu_dialogue.data_pipeline.words import read_word_list
from pangu_dialogue.errors import CorpusError
from pangu_dialogue.folders import beside, explaining_full_disk


def clean_corpus(
    job: CleaningJob,
    out: Path,
    *,
    workers: int | None = None,
    executor: ExecutorKind = ExecutorKind.LOCAL,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Write a clean corpus to `out`, and return what its report.json holds."""
    check_output_apart(out, [source.path for source in job.sources])
    with (
        CLEAN_CORPUS.create(out, job.origin, overwrite=overwrite) as staging,
        explaining_full_disk(out, then="run the same command again. It resumes from the finished shards"),
        _workspace(job, out) as workspace,
        open_executor(executor, workers) as pool,
    ):
        notice(_rules_line(job))
        outcome = _Run(job, workspace, pool).clean(staging)
        if not outcome.tally.kept:
            reasons = ", ".join(f"{reason} {count:,}" for reason, count in outcome.tally.dropped.most_common())
            raise CorpusError(
                f"{job.inputs[0].path}: nothing is left after cleaning (dropped: {reasons}). "
                "Check the corpus, or switch those rules off with --rules."
            )
        passed_over = [name for source in (*job.inputs, *job.train_only) for name in source.passed_over]
        report = write_report(staging, job.assignments, passed_over, outcome)
    for sentence in heavy_losses(report, out):
        warn(sentence)
    return report


def _rules_line(job: CleaningJob) -> str:
    files: dict[str, list[str]] = {}
    for each in job.assignments:
        if each.role is not Role.GUARD:
            files.setdefault(each.rule_set.name, []).append(each.file.source.name)
    used = [
        f"{name} for {', '.join(own[:3])}{f' and {len(own) - 3:,} more' if own[3:] else ''}" if len(files) > 1 else name
        for name, own in files.items()
    ]
    changes = f", with the changes in {job.rules.file}" if job.rules.file else ""
    is_guess = len(job.rules.sets) > 1 and job.rules.sets[-1].name in files
    why = (
        " That set is for text from Weibo or Douban; `--rules default` keeps links, tags and adverts."
        if is_guess
        else ""
    )
    return f"Rules: {'; '.join(used)}{changes}.{why}"


@contextmanager
def _workspace(job: CleaningJob, out: Path) -> Iterator[Workspace]:
    """Kept after a kill or a full disk, so that the same command resumes."""
    for _, rules in job.rule_sets:
        for path in rules.word_files():
            read_word_list(path)  # A missing one is reported before any work.
    root, fingerprint = beside(out.resolve(), "shards"), job.fingerprint()
    for _, rules in job.rule_sets:
        cleaner_for(rules, fingerprint)  # Built here, so that forked workers have it ready.
    names = tuple(each.file.source.label for each in job.assignments)
    workspace = Workspace(root / fingerprint, job.rule_sets[0].rules, fingerprint, names)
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
    """Two sets of rules in one job differ only in which rules are on, and agree about `in_test` and `duplicate`."""

    def __init__(self, job: CleaningJob, workspace: Workspace, executor: Executor) -> None:
        self._job, self._workspace, self._executor = job, workspace, executor
        self._shard_rules: list[Rules] = []
        self._outcome = Outcome()

    def clean(self, out: Path) -> Outcome:
        sizes = self._sift(self._prepare())
        index, roles = self._index(SIFTED, sizes), self._gather(SIFTED, "role")
        decisions = self._last_decisions(index, sizes, roles)
        tasks = ((roles[start:end], decisions.part(start, end), index, out) for start, end in _bounds(sizes))
        for summary in self._each_shard("Writing", write_shard, tasks):
            self._outcome.written.update(summary["written"])
            self._outcome.stats.add(summary["stats"])
        for name in (DROPPED_FILE, CUT_FILE):
            with (out / name).open("wb") as file:
                file.writelines(self._workspace.path(name, shard).read_bytes() for shard in range(len(sizes)))
        return self._outcome

    def _prepare(self) -> list[int]:
        """Returns the number of pieces in each shard."""

        def tasks() -> Iterator[tuple[Any, ...]]:
            for number, shard in enumerate(cut_shards(self._job.assignments)):
                self._shard_rules.append(shard[0].assignment.rule_set.rules)
                yield self._workspace_of(number), number, shard, self._job.holdout > 0

        max_bad_share = self._job.inputs[0].options.max_bad_share
        bad_records = [BadRecords(name, max_bad_share) for name in self._workspace.file_names]
        frames_read: Counter[int] = Counter()
        sizes = []
        with ProgressBar("Reading", None, "records") as progress:
            for summary in self._executor.map(prepare_shard, tasks()):
                sizes.append(summary["pieces"])
                self._outcome.tally.add(Tally.from_json(summary["tally"]))
                self._outcome.published += summary["published"]
                for segment in summary["files"]:
                    index = segment["file"]
                    frames_read[index] += segment["frames"]
                    self._outcome.read_by_file[index] += segment["read"]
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

    def _sift(self, sizes: list[int]) -> list[int]:
        """Returns the number of pieces that are left in each shard."""
        index, decisions = self._index(PREPARED, sizes), self._drop_copies(PREPARED, self._gather(PREPARED, "role"))
        self._each_shard("Counting", survey_shard, ((decisions.fates[start:end],) for start, end in _bounds(sizes)))
        build_tables(self._workspace, self._shard_rules, index.starts)
        has_copy = decisions.has_copy()
        tasks = ((decisions.part(start, end), has_copy[start:end], index) for start, end in _bounds(sizes))
        return [summary["pieces"] for summary in self._each_shard("Sifting", sift_shard, tasks)]

    def _drop_copies(self, step: str, roles: Roles) -> Decisions:
        rules, decisions = self._workspace.rules, Decisions(len(roles))
        if rules.in_test.enabled and (roles <= Role.TEST).any():
            drop_leaks(self._gather(step, "text_key"), roles, decisions)
        if rules.duplicate.enabled:
            drop_duplicates(self._gather(step, "key"), roles, decisions)
        return decisions

    def _last_decisions(self, index: PieceIndex, sizes: list[int], roles: Roles) -> Decisions:
        """Copies are sought again, because cutting turns out can make two dialogues the same."""
        decisions = self._drop_copies(SIFTED, roles)
        if (is_capped := np.array([rules.replies_per_context.enabled for rules in self._shard_rules])).any():
            limit = self._shard_rules[is_capped.argmax()].replies_per_context.max_replies
            cap_replies(self._gather(SIFTED, "context_key"), np.repeat(is_capped, sizes), roles, decisions.fates, limit)
        if (is_subject := np.array([rules.near_duplicate.enabled for rules in self._shard_rules])).any():
            own = replace(index, workspace=self._workspace_of(int(is_subject.argmax())))
            drop_near_duplicates(own, self._executor, is_subject, roles, decisions)
        missing = [split for split, role in ((VALID, Role.VALID), (TEST, Role.TEST)) if not (roles == role).any()]
        if self._job.holdout and missing:
            has_copy = decisions.has_copy() | self._gather(SIFTED, "has_copy")
            hold_out(index, roles, decisions.is_alive, has_copy, self._job.holdout, missing)
        return decisions

    def _each_shard(
        self, label: str, function: Callable[..., dict[str, Any]], arguments: Iterable[tuple[Any, ...]]
    ) -> list[dict[str, Any]]:
        """Run a pass, with each shard's own arguments."""
        tasks = ((self._workspace_of(number), number, *own) for number, own in enumerate(arguments))
        summaries = []
        with ProgressBar(label, len(self._shard_rules), "shards") as progress:
            for summary in self._executor.map(function, tasks):
                if "tally" in summary:
                    self._outcome.tally.add(Tally.from_json(summary.pop("tally")))
                summaries.append(summary)
                progress.advance()
        return summaries

    def _workspace_of(self, shard: int) -> Workspace:
        return replace(self._workspace, rules=self._shard_rules[shard])

    def _index(self, step: str, sizes: list[int]) -> PieceIndex:
        return PieceIndex(self._workspace, step, np.cumsum([0, *sizes[:-1]]))

    def _gather(self, step: str, column: str) -> NDArray[Any]:
        return self._workspace.gather(step, len(self._shard_rules), column)


def _bounds(sizes: list[int]) -> Iterator[tuple[int, int]]:
    return pairwise(np.cumsum([0, *sizes]).tolist())
