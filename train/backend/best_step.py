"""Track the step with the lowest validation loss, for early stopping and for choosing the step to export."""

import math
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class BestStep:
    """Each checkpoint stores this, so a resumed run stops where an uninterrupted one would.

    Step 0 is the starting model. `validation_id` is a checksum of the validation examples, because losses on
    different examples cannot be compared.
    """

    validation_id: int
    step: int | None = None
    loss: float | None = None
    validations_since: int = 0

    def after(self, step: int, loss: float | None) -> "BestStep":
        if loss is None:
            return self
        if math.isfinite(loss) and (self.loss is None or loss < self.loss):
            return BestStep(self.validation_id, step, loss)
        return replace(self, validations_since=self.validations_since + 1)

    def should_stop(self, patience: int | None) -> bool:
        return patience is not None and self.validations_since >= patience


def step_to_export(best: BestStep, last_step: int, export: str, *, is_intact: bool) -> tuple[int, str]:
    """The step, and the reason in words. `is_intact` says whether the best step's weights can still be loaded."""
    if best.step is None:
        return last_step, "the last" if export == "last" else "the last, since there is no validation loss to choose by"
    lowest = f"the lowest validation loss ({best.loss:.3f})"
    if best.step == last_step:
        return last_step, f"the last, which has {lowest}"
    if not is_intact:
        return last_step, f"the last. Step {best.step:,} had {lowest}, but its checkpoint is missing or damaged"
    if export == "last":
        return last_step, f"the last. Step {best.step:,} has {lowest}: run again with train.export=best to export it"
    if best.step == 0:
        return 0, f"the starting model as it was, which has {lowest}. Try a lower train.learning_rate"
    return best.step, f"which has {lowest}"
