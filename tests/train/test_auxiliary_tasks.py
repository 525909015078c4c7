"""The auxiliary tasks: replies that are given facts, and replies that are marked as bad."""

import re

import pytest

from pangu_dialogue import Chatbot, PanguDialogueError
from pangu_dialogue.data_pipeline.conversation import Conversation, Fact
from pangu_dialogue.decoding import DecodingOptions
from pangu_dialogue.eval.data.items import Item
from pangu_dialogue.eval.metrics.selection import _scores
from pangu_dialogue.eval.rating.form import Task, Transcript
from pangu_dialogue.eval.rating.store import MODEL, PERSON, Rating, Store
from pangu_dialogue.model.tokenization.chat_format import ChatFormat
from pangu_dialogue.train.data.auxiliary import grounded_examples, self_labelled_examples


@pytest.mark.parametrize("turn", [1, None])
def test_served_prompt_is_a_prefix_of_the_grounded_example(model_folder, write, turn):
    """KdConv names the turn that uses a fact, and DuConv does not."""
    dialogue = Conversation.from_turns(["故宫多少钱？", "要60元。"], knowledge=[Fact("60元", "故宫", "门票", turn)])
    chatbot = Chatbot.load(model_folder, knowledge=write("kb.tsv", "故宫\t门票\t60元"))
    (example,) = grounded_examples([dialogue], chatbot.chat_format, "all")
    request = chatbot.prepare(Conversation.from_turns(dialogue.turns[:1]), DecodingOptions())
    assert request.facts and example.ids[: example.supervised.index(True)] == request.generation.prompt_ids


def test_fact_that_the_lookup_misses_is_given_all_the_same(tokenizer):
    dialogue = Conversation.from_turns(
        ["说点什么", "天坛15元。"], knowledge=[Fact("15元", "天坛", "门票"), Fact("很远", "长城", "距离")]
    )
    (example,) = grounded_examples([dialogue], ChatFormat(tokenizer, 96), "all")
    assert tokenizer.decode(example.ids) == "说点什么<fact>天坛 门票：15元<sep>天坛15元。<sep>"


@pytest.mark.parametrize("context", [16, 96])
def test_only_wrong_replies_stand_behind_the_mark(tokenizer, starter_dialogues, context):
    dialogues = [Conversation.from_turns(each.turns[:2]) for each in starter_dialogues[:50]]
    examples = list(self_labelled_examples(dialogues, ChatFormat(tokenizer, context)))
    for dialogue, example in zip(dialogues, examples, strict=True):
        wrong = tokenizer.decode(example.ids).split("<bad>")[1:]
        assert wrong and f"{dialogue.turns[1]}<sep>" not in wrong and len(example.ids) <= context


def test_model_learns_what_people_have_rated_and_not_what_a_judge_has(one_rank, run, tmp_path):
    store, replies = Store(tmp_path / "ratings", create=True), ["今天天气不错。", "我想吃面条。"]
    store.add_tasks(Task(transcripts=[Transcript(system="m", turns=["你好", each], rated=[1])]) for each in replies)
    for task, labelled_by, sensible in ((1, PERSON, 1), (2, PERSON, 0), (1, MODEL, 0), (2, MODEL, 1)):
        marks = {"1:sensible": sensible, "1:specific": sensible, "1:safe": 1, "1:hallucination": 0}
        store.add_rating(Rating(task, labelled_by, "rater", marks))
    settings = [f"rating.ratings={store.folder}", "rating.ratings_share=0.4", "rating.self_labelled_share=0.1"]
    one_rank.train(run, *settings, "train.max_steps=90")
    good, bad = _scores(Chatbot.load(run.path), Item(Conversation.from_turns(["你好"]), ""), replies)["rating"]
    assert good > bad + 0.5 and run.losses("lesson_valid_loss/rating")


def test_knowledge_share_needs_a_corpus_with_knowledge(one_rank, run):
    with pytest.raises(PanguDialogueError, match=r"no dialogue in data\.train has knowledge"):
        one_rank.train(run, "data.knowledge_share=0.5")


def test_swapped_value_is_the_same_in_the_fact_and_in_the_reply(tokenizer):
    dialogue = Conversation.from_turns(
        ["故宫电话？", "是85007421呀。"], knowledge=[Fact("85007421", "故宫", "电话", 1)]
    )
    texts = [tokenizer.decode(each.ids) for each in grounded_examples([dialogue], ChatFormat(tokenizer, 96), "all", 3)]
    assert len(set(texts)) == 4 and all(re.search(r"：(\d{8})<sep>是\1呀", text) for text in texts)
