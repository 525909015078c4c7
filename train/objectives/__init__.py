"""The losses that a run can train on.

To add one, subclass `backend.objective.Objective` in a module here, and return it from `build_objective`.
"""

from transformers import PreTrainedModel

from pangu_dialogue.train.backend.objective import Objective
from pangu_dialogue.train.objectives.language_modelling import PackedLanguageModelling, PaddedLanguageModelling


def build_objective(network: PreTrainedModel, *, packed: bool) -> Objective:
    return PackedLanguageModelling(network) if packed else PaddedLanguageModelling(network)
