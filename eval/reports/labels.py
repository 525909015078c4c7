"""The heading of each figure in tables and pages. Rows appear in this order."""

from pangu_dialogue.eval.metrics.registry import METRICS

LABELS = {
    **{key: label for metric in METRICS for key, label in metric.labels.items()},
    # Reply statistics.
    "length": "Length",
    "empty": "Empty, %",
    "cut_off": "Cut off, %",
    "copies_context": "Copies its context, %",
    "copies_training": "Copies a training turn, %",
    "retrieved": "Retrieved, %",
    "calculated": "Calculated, %",
    "fallback": "Blocked, %",
    "test_items_in_training": "Test items in training, %",
    # Self-chat.
    "repetition": "Repeats, %",
    "loops": "Loops, %",
    "keyword_coverage": "Keywords, %",
    "unsafe": "Unsafe, %",
    "coherence": "Coherence",
}
