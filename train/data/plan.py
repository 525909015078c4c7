"""Which split of which input a run trains on, replays and validates on."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pangu_dialogue.data_pipeline.conversation import Conversation, LossTurns
from pangu_dialogue.data_pipeline.readers.inputs import Input, Selection
from pangu_dialogue.data_pipeline.records import STARTER_CORPUS, VALID, Record
from pangu_dialogue.errors import ConfigError, CorpusError
from pangu_dialogue.model.io.lineage import recorded_selection
from pangu_dialogue.train.config import DataConfig, WeightedInput
from pangu_dialogue.train.migrations import as_version_1_learned


class Part(NamedTuple):
    """One input of a stage. `holdout` is the share of its dialogues that is held out for validation."""

    selection: Selection
    weight: float | None = None
    holdout: float = 0.0

    def to_json(self) -> dict[str, Any]:
        source = self.selection
        place = {
            "name": source.input.name,
            "path": str(source.input.path),
            "split": source.split,
            "fingerprint": source.fingerprint,
        }
        return place | {"weight": self.weight, "holdout": self.holdout}

    @classmethod
    def from_json(cls, entry: Mapping[str, Any]) -> "Part":
        return cls(recorded_selection(entry), entry["weight"], entry["holdout"])


class StageData(NamedTuple):
    """The inputs that one stage trains and validates on."""

    name: str
    train: list[Part]
    valid: list[Part]
    loss_turns: LossTurns
    # Set only to resume a run that an earlier release began.
    began_in_version: int | None = None

    @classmethod
    def of(
        cls, inputs: Sequence[WeightedInput], valid_inputs: Sequence[WeightedInput], config: DataConfig
    ) -> "StageData":
        selections = [Input(entry.path).for_training() for entry in inputs]
        trained = {selection.fingerprint for selection in selections}
        named = [Part(Input(entry.path).for_validation(), entry.weight) for entry in valid_inputs]
        # If an input is named for both, validation uses only the share that is held out of training.
        valid = [part for part in named if part.selection.fingerprint not in trained]
        both = trained & {part.selection.fingerprint for part in named}
        train = []
        for selection, entry in zip(selections, inputs, strict=True):
            has_valid_split = selection.input.has(VALID) and selection.split != VALID
            holds_out = selection.fingerprint in both or not (valid_inputs or has_valid_split)
            train.append(Part(selection, entry.weight, config.holdout if holds_out else 0.0))
            if has_valid_split and not valid_inputs:
                valid.append(Part(selection.input.for_validation()))
        return cls("+".join(part.selection.input.name for part in train), train, valid, config.loss_turns)

    def records(self, selection: Selection) -> Iterator[Record]:
        for record in selection:
            if self.began_in_version == 1 and isinstance(record, Conversation):
                record = as_version_1_learned(record, self.loss_turns)
            yield record

    @property
    def replies(self) -> LossTurns:
        """Which messages of `records` carry loss."""
        return "assistant" if self.began_in_version == 1 else self.loss_turns

    def cache_key(self, selection: Selection) -> list[Any]:
        return [selection.fingerprint, self.loss_turns, self.began_in_version]

    def to_json(self) -> dict[str, Any]:
        train, valid = ([part.to_json() for part in parts] for parts in (self.train, self.valid))
        began = {"began_in_version": self.began_in_version} if self.began_in_version else {}
        return {"name": self.name, "data": train, "valid": valid, "loss_turns": self.loss_turns, **began}


def new_data(config: DataConfig) -> StageData:
    return StageData.of(config.train or [WeightedInput(path=STARTER_CORPUS)], config.valid or (), config)


@dataclass(frozen=True)
class DataPlan:
    """The data of this stage, and that of earlier stages, which is validated on and may be replayed."""

    new: StageData
    earlier: list[StageData] = field(default_factory=list)
    replay_share: float = 0.0
    warnings: list[str] = field(default_factory=list)

    @classmethod
    def of(
        cls,
        config: DataConfig,
        lineage: Sequence[Mapping[str, Any]] = (),
        name: str | None = None,
        began_in_version: int | None = None,
    ) -> "DataPlan":
        """Earlier data is what the config names, or else what the starting model was trained on."""
        new, warnings = new_data(config), list[str]()
        if began_in_version is None:
            lineage = list(map(_with_present_defaults, lineage))
        if config.earlier:
            earlier = [_with_recorded_settings(StageData.of([entry], (), config), lineage) for entry in config.earlier]
        else:
            earlier = list(_recorded_stages(lineage, new, warnings))
        if config.replay_share and warnings:
            raise ConfigError(f"data.replay_share: {warnings[0]} Name the data to replay in data.earlier.")
        if config.replay_share and not earlier:
            raise ConfigError(
                "data.replay_share: there is no earlier data to replay, apart from data.train itself. "
                "Name it in data.earlier, or set the share to 0."
            )
        new, *earlier = (stage._replace(began_in_version=began_in_version) for stage in (new, *earlier))
        return cls(new._replace(name=name or new.name), _with_distinct_names(earlier), config.replay_share, warnings)

    @property
    def replayed(self) -> list[StageData]:
        return self.earlier if self.replay_share else []

    def describe(self) -> Iterator[str]:
        for selection, _, holdout in self.new.train:
            if selection.input.path == STARTER_CORPUS:
                yield "Training on the starter corpus (model-written). Set data.train to use your own."
            elif selection.split == VALID:
                yield f"{selection.input.path} has no train split, so training uses its dev (valid) split."
            else:
                yield f"Training on {selection}."
            if holdout:
                yield f"Validation takes {100 * holdout:g}% of it, which is not learned. data.holdout=0 trains on all."
        if self.replayed:
            names = ", ".join(stage.name for stage in self.replayed)
            yield f"{self.replay_share:.0%} of the tokens replay earlier data: {names}."
        for warning in self.warnings:
            yield f"Warning: {warning} Its loss is not reported; data.earlier can name where it is now."


def _with_present_defaults(stage: Mapping[str, Any]) -> Mapping[str, Any]:
    """Version 1 learned from the user's turns by default. A new run must not replay them."""
    is_old_default = stage.get("began_in_version") == 1 and stage["loss_turns"] == "all"
    return {**stage, "loss_turns": "auto"} if is_old_default else stage


def _with_recorded_settings(moved: StageData, lineage: Sequence[Mapping[str, Any]]) -> StageData:
    """If the lineage knows this input, use the holdout and loss turns that it was trained with.

    Another holdout would validate on dialogues that were trained on, or replay ones that were held out.
    """
    (part,) = moved.train
    for stage in lineage:
        for entry in stage.get("data", ()):
            if part.selection.matches(entry["fingerprint"]):
                return moved._replace(train=[part._replace(holdout=entry["holdout"])], loss_turns=stage["loss_turns"])
    return moved


def _recorded_stages(lineage: Sequence[Mapping[str, Any]], new: StageData, warnings: list[str]) -> Iterator[StageData]:
    """The earlier stages' data, oldest first, each input only once. Unreadable data is reported in `warnings`."""
    known, seen = [part.selection for part in new.train], set[str]()
    paths = {(str(selection.input.path), selection.split) for selection in known}
    for stage in lineage:
        entries = [
            entry
            for entry in stage.get("data", ())
            if entry["fingerprint"] not in seen
            and (entry.get("path"), entry["split"]) not in paths
            and not any(selection.matches(entry["fingerprint"]) for selection in known)
        ]
        seen |= {entry["fingerprint"] for entry in entries}
        if entries:
            try:
                train, valid = list(map(Part.from_json, entries)), list(map(Part.from_json, stage["valid"]))
            except (CorpusError, OSError) as error:
                warnings.append(f"the data of the earlier stage {stage['name']} cannot be read as it was ({error}).")
            else:
                known += [part.selection for part in train]
                yield StageData(stage["name"], train, valid, stage["loss_turns"])


def _with_distinct_names(stages: Sequence[StageData]) -> list[StageData]:
    names = [stage.name for stage in stages]
    return [
        stage._replace(name=f"{stage.name}-{number}") if names.count(stage.name) > 1 else stage
        for number, stage in enumerate(stages, start=1)
    ]
