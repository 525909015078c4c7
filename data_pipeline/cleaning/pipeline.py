"""Run a cleaning from start to finish.

Workers make four passes over the shards. Between passes, the main process takes the drops that need the whole
corpus. It sees only a few hashes per piece, never the text.

    1. prepare   parse, normalize and filter each record       then: drop exact duplicates and test leaks
    2. count     count n-grams, replies and test exchanges     then: merge the counts into tables
    3. filter    cut the turns that those tables reject        then: deduplicate again, and choose the held-out splits
    4. write     write the clean corpus
"""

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
from pangu_dialogue.data_pipeline.cleaning.config import CleaningConfig
from pangu_dialogue.data_pipeline.cleaning.counts import SUMMARY_KEY, RuleCounts
from pangu_dialogue.data_pipeline.cleaning.dedup.decontamination import drop_leaked_pieces
from pangu_dialogue.data_pipeline.cleaning.dedup.drops import Drops
from pangu_dialogue.data_pipeline.cleaning.dedup.exact import cap_replies, drop_duplicates
from pangu_dialogue.data_pipeline.cleaning.dedup.minhash import drop_near_duplicates
from pangu_dialogue.data_pipeline.cleaning.executors.pools import Executor, ExecutorKind, open_executor
from pangu_dialogue.data_pipeline.cleaning.holdout import hold_out
from pangu_dialogue.data_pipeline.cleaning.passes.count import build_tables, count_shard
from pangu_dialogue.data_pipeline.cleaning.passes.filter import filter_shard
from pangu_dialogue.data_pipeline.cleaning.passes.prepare import prepare_shard, split_into_shards
from pangu_dialogue.data_pipeline.cleaning.passes.write import write_shard
from pangu_dialogue.data_pipeline.cleaning.record_cleaner import cleaner_for
from pangu_dialogue.data_pipeline.cleaning.report.removals import CUT_FILE, DROPPED_FILE
from pangu_dialogue.data_pipeline.cleaning.report.summary import RunTotals, heavy_loss_warnings, write_report
from pangu_dialogue.data_pipeline.cleaning.rules import Rules
from pangu_dialogue.data_pipeline.cleaning.shards.pieces import FILTERED, HAS_DUPLICATE, PREPARED, USAGE, PieceIndex
from pangu_dialogue.data_pipeline.cleaning.shards.workspace import Usage, Usages, Workspace
from pangu_dialogue.data_pipeline.readers.bad_records import BadRecords
from pangu_dialogue.data_pipeline.readers.inputs import check_output_apart
from pangu_dialogue.data_pipeline.records import CLEAN_CORPUS, TEST, VALID
from pangu_dialogue.data_pipeline.words import read_word_list
from pangu_dialogue.errors import CorpusError
from pangu_dialogue.folders import beside, explaining_full_disk


def clean_corpus(
    config: CleaningConfig,
    out: Path,
    *,
    workers: int | None = None,
    executor: ExecutorKind = ExecutorKind.LOCAL,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Write a clean corpus to `out`, and return what its report.json holds."""
    check_output_apart(out, [source.path for source in config.sources])
    with (
        CLEAN_CORPUS.create(out, config.origin, overwrite=overwrite) as staging,
        explaining_full_disk(out, then="run the same command again. It resumes from the finished shards"),
        _open_workspace(config, out) as workspace,
        open_executor(executor, workers) as pool,
    ):
        notice(_rules_line(config))
        totals = _Pipeline(config, workspace, pool).run(staging)
        if not totals.counts.kept:
            reasons = ", ".join(f"{reason} {count:,}" for reason, count in totals.counts.dropped.most_common())
            raise CorpusError(
                f"{config.inputs[0].path}: nothing is left after cleaning (dropped: {reasons}). "
                "Check the corpus, or switch those rules off with --rules."
            )
        passed_over = [name for source in (*config.inputs, *config.train_only) for name in source.passed_over]
        report = write_report(staging, config.files, passed_over, totals)
    for warning in heavy_loss_warnings(report, out):
        warn(warning)
    return report


def _rules_line(config: CleaningConfig) -> str:
    """The console line that says which rule set each file gets."""
    files: dict[str, list[str]] = {}
    for file, rule_set, _, usage in config.files:
        if usage is not Usage.EXCLUDED:
            files.setdefault(rule_set.name, []).append(file.source.name)
    used = [f"{name} for {_first_three(names)}" if len(files) > 1 else name for name, names in files.items()]
    changes = f", with the changes in {config.rules.file}" if config.rules.file else ""
    is_guess = len(config.rules.sets) > 1 and config.rules.sets[-1].name in files
    why = (
        " That set is for text from Weibo or Douban; `--rules default` keeps links, tags and adverts."
        if is_guess
        else ""
    )
    return f"Rules: {'; '.join(used)}{changes}.{why}"


def _first_three(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3:,} more" if names[3:] else "")


@contextmanager
def _open_workspace(config: CleaningConfig, out: Path) -> Iterator[Workspace]:
    """The folder is deleted on success or bad input. After any other failure it stays, so that the run can resume."""
    for _, rules in config.rule_sets:
        for path in rules.word_files():
            read_word_list(path)  # Reports a missing word list before any work is done.
    root, fingerprint = beside(out.resolve(), "shards"), config.fingerprint()
    for _, rules in config.rule_sets:
        cleaner_for(rules, fingerprint)  # Built here, so that forked workers have it ready.
    names = tuple(file.source.label for file, *_ in config.files)
    workspace = Workspace(root / fingerprint, config.rule_sets[0].rules, fingerprint, names)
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


class _Pipeline:
    """Shards may have different rule sets, which differ only in which rules are on. Exact dedup is the same in all."""

    def __init__(self, config: CleaningConfig, workspace: Workspace, executor: Executor) -> None:
        self._config, self._workspace, self._executor = config, workspace, executor
        self._shard_rules: list[Rules] = []
        self._totals = RunTotals()

    def run(self, out: Path) -> RunTotals:
        # `sizes` holds the number of pieces in each shard.
        sizes = self._prepare()
        drops = self._drop_exact_matches(PREPARED, self._gather(PREPARED, USAGE))
        self._count(sizes, drops)
        sizes = self._filter(sizes, drops)
        # Cutting turns can make two dialogues equal, so exact matches are looked for again.
        usages = self._gather(FILTERED, USAGE)
        drops = self._drop_exact_matches(FILTERED, usages)
        self._cap_replies(sizes, usages, drops)
        self._drop_near_duplicates(sizes, usages, drops)
        self._hold_out(sizes, usages, drops)
        self._write(sizes, usages, drops, out)
        return self._totals

    def _prepare(self) -> list[int]:
        def tasks() -> Iterator[tuple[Any, ...]]:
            for shard, segments in enumerate(split_into_shards(self._config.files)):
                self._shard_rules.append(segments[0].input_file.rule_set.rules)
                yield self._workspace_of(shard), shard, segments, self._config.holdout > 0

        max_bad_share = self._config.inputs[0].options.max_bad_share
        bad_records = [BadRecords(name, max_bad_share) for name in self._workspace.file_names]
        frames_read: Counter[int] = Counter()
        sizes = []
        with ProgressBar("Reading", None, "records") as progress:
            for summary in self._executor.map(prepare_shard, tasks()):
                sizes.append(summary["pieces"])
                self._totals.counts.add(RuleCounts.from_json(summary[SUMMARY_KEY]))
                self._totals.published += summary["published"]
                for segment in summary["files"]:
                    index = segment["file"]
                    frames_read[index] += segment["frames"]
                    self._totals.read_by_file[index] += segment["read"]
                    for line, cause in segment["bad"]:
                        bad_records[index].add(line, cause)
                    bad_records[index].check_so_far(frames_read[index])
                    progress.advance(segment["frames"])
        for index, bad in enumerate(bad_records):
            bad.finish(frames_read[index])
        if not sizes:
            raise CorpusError(f"{self._config.inputs[0].path}: the corpus is empty. Give one that holds dialogues.")
        self._totals.bad_records = [bad for bad in bad_records if bad.count]
        return sizes

    def _count(self, sizes: list[int], drops: Drops) -> None:
        self._run_pass("Counting", count_shard, ((drops.codes[start:end],) for start, end in _bounds(sizes)))
        build_tables(self._workspace, self._shard_rules, self._index(PREPARED, sizes).starts)

    def _filter(self, sizes: list[int], drops: Drops) -> list[int]:
        index, has_duplicate = self._index(PREPARED, sizes), drops.has_duplicate()
        tasks = ((drops.for_shard(start, end), has_duplicate[start:end], index) for start, end in _bounds(sizes))
        return [summary["pieces"] for summary in self._run_pass("Filtering", filter_shard, tasks)]

    def _write(self, sizes: list[int], usages: Usages, drops: Drops, out: Path) -> None:
        index = self._index(FILTERED, sizes)
        tasks = ((usages[start:end], drops.for_shard(start, end), index, out) for start, end in _bounds(sizes))
        for summary in self._run_pass("Writing", write_shard, tasks):
            self._totals.written.update(summary["written"])
            self._totals.stats.add(summary["stats"])
        for name in (DROPPED_FILE, CUT_FILE):
            with (out / name).open("wb") as file:
                file.writelines(self._workspace.path(name, shard).read_bytes() for shard in range(len(sizes)))

    def _drop_exact_matches(self, stage: str, usages: Usages) -> Drops:
        rules, drops = self._workspace.rules, Drops(len(usages))
        if rules.in_test.enabled and (usages <= Usage.TEST).any():
            drop_leaked_pieces(self._gather(stage, "text_key"), usages, drops)
        if rules.duplicate.enabled:
            drop_duplicates(self._gather(stage, "key"), usages, drops)
        return drops

    def _cap_replies(self, sizes: list[int], usages: Usages, drops: Drops) -> None:
        is_enabled = np.array([rules.replies_per_context.enabled for rules in self._shard_rules])
        if is_enabled.any():
            limit = self._shard_rules[is_enabled.argmax()].replies_per_context.max_replies
            cap_replies(self._gather(FILTERED, "context_key"), np.repeat(is_enabled, sizes), usages, drops, limit)

    def _drop_near_duplicates(self, sizes: list[int], usages: Usages, drops: Drops) -> None:
        is_enabled = np.array([rules.near_duplicate.enabled for rules in self._shard_rules])
        if is_enabled.any():
            index = replace(self._index(FILTERED, sizes), workspace=self._workspace_of(int(is_enabled.argmax())))
            drop_near_duplicates(index, self._executor, is_enabled, usages, drops)

    def _hold_out(self, sizes: list[int], usages: Usages, drops: Drops) -> None:
        missing = [split for split, usage in ((VALID, Usage.VALID), (TEST, Usage.TEST)) if not (usages == usage).any()]
        if self._config.holdout and missing:
            has_duplicate = drops.has_duplicate() | self._gather(FILTERED, HAS_DUPLICATE)
            hold_out(self._index(FILTERED, sizes), usages, drops.is_kept, has_duplicate, self._config.holdout, missing)

    def _run_pass(
        self, label: str, function: Callable[..., dict[str, Any]], shard_arguments: Iterable[tuple[Any, ...]]
    ) -> list[dict[str, Any]]:
        """Call `function(workspace, shard, *arguments)` for every shard, and return the summaries."""
        tasks = ((self._workspace_of(shard), shard, *arguments) for shard, arguments in enumerate(shard_arguments))
        summaries = []
        with ProgressBar(label, len(self._shard_rules), "shards") as progress:
            for summary in self._executor.map(function, tasks):
                if SUMMARY_KEY in summary:
                    self._totals.counts.add(RuleCounts.from_json(summary.pop(SUMMARY_KEY)))
                summaries.append(summary)
                progress.advance()
        return summaries

    def _workspace_of(self, shard: int) -> Workspace:
        return replace(self._workspace, rules=self._shard_rules[shard])

    def _index(self, stage: str, sizes: list[int]) -> PieceIndex:
        return PieceIndex(self._workspace, stage, np.cumsum([0, *sizes[:-1]]))

    def _gather(self, stage: str, column: str) -> NDArray[Any]:
        return self._workspace.gather(stage, len(self._shard_rules), column)


def _bounds(sizes: list[int]) -> Iterator[tuple[int, int]]:
    return pairwise(np.cumsum([0, *sizes]).tolist())
