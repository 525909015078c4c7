"""How well the relevance and fluency scores tell real text from shuffled text, as the area under the ROC curve."""

import argparse
import json
import random

import numpy as np
from varied_corpus import add_common_arguments

from pangu_dialogue.data_pipeline.cleaning.arrays.turns import TABLE_BITS, TurnArrays
from pangu_dialogue.data_pipeline.cleaning.filters import scores
from pangu_dialogue.data_pipeline.cleaning.filters.encoder import SentenceEncoder
from pangu_dialogue.data_pipeline.cleaning.rules import Fluency, Relevance
from pangu_dialogue.data_pipeline.readers.inputs import Input
from pangu_dialogue.data_pipeline.similarity import match_key
from pangu_dialogue.data_pipeline.words import cut_words

ENCODER = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
PAIRS = 1000


def separation(real: np.ndarray, shuffled: np.ndarray, threshold: float) -> dict[str, float]:
    auc = (real[:, None] > shuffled).mean() + (real[:, None] == shuffled).mean() / 2
    shares = {"auc": auc, "real_dropped": (real < threshold).mean(), "shuffled_dropped": (shuffled < threshold).mean()}
    return {name: round(float(share), 3) for name, share in shares.items()}


def arrays_of(dialogues: list[list[str]]) -> TurnArrays:
    is_reply = np.array([at > 0 for turns in dialogues for at in range(len(turns))])
    return TurnArrays("".join("\t".join(map(match_key, turns)) + "\n" for turns in dialogues), is_reply)


def measure(dialogues: list[list[str]], encoder: SentenceEncoder) -> dict[str, dict[str, float]]:
    """As in cleaning, every scored text is part of the counted corpus, and its own counts are left out."""
    rng = random.Random(0)
    exchanges = [
        turns[max(0, end - scores.CONTEXT_TURNS) : end + 1] for turns in dialogues for end in range(1, len(turns))
    ]
    real = rng.sample(exchanges, PAIRS)
    mismatched = [[*ours[:-1], theirs[-1]] for ours, theirs in zip(real, real[1:] + real[:1], strict=True)]
    replies = [turns[-1] for turns in real if len(match_key(turns[-1])) >= Fluency().min_chars]
    scrambled = {
        unit: ["".join(rng.sample(parts, len(parts))) for parts in map(cut, map(match_key, replies))]
        for unit, cut in (("characters", list), ("words", cut_words))
    }

    def table_of(corpus: list[list[str]]) -> np.ndarray:
        turns = arrays_of(corpus)
        return np.bincount(scores.counted_slots(turns, np.ones(len(turns.lengths), bool)), minlength=2**TABLE_BITS)

    def fluency(texts: list[str], table: np.ndarray) -> np.ndarray:
        return scores.fluency(arrays_of([[text] for text in texts]), table, np.ones(len(texts), bool))

    def overlap(pairs: list[list[str]]) -> np.ndarray:
        turns = arrays_of(pairs)
        return scores.overlap(turns, table)[turns.last_turn]

    def similarity(pairs: list[list[str]]) -> np.ndarray:
        return encoder.similarities([" ".join(turns[:-1]) for turns in pairs], [turns[-1] for turns in pairs])

    table = table_of(dialogues)
    results = {
        "relevance_overlap": separation(overlap(real), overlap(mismatched), Relevance().threshold),
        "relevance_encoder": separation(similarity(real), similarity(mismatched), Relevance(encoder=ENCODER).threshold),
    }
    for unit, texts in scrambled.items():
        mixed = table_of([*dialogues, *([text] for text in texts)])
        results[f"fluency_{unit}"] = separation(fluency(replies, mixed), fluency(texts, mixed), Fluency().min_score)
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_common_arguments(parser)
    arguments = parser.parse_args()
    encoder = SentenceEncoder(ENCODER)
    corpora = {
        name: measure([record.texts for record in Input(arguments.data / "corpora" / name).for_training()], encoder)
        for name in ("lccc", "kdconv")
    }
    ratios = {
        f"{score}_auc_{name}": values["auc"] for name, found in corpora.items() for score, values in found.items()
    }
    print(json.dumps({"corpora": corpora, "ratios": ratios}, indent=None if arguments.json else 2))


if __name__ == "__main__":
    main()
