import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from pangu_dialogue.data_pipeline.conversation import Conversation, Message
from pangu_dialogue.data_pipeline.records import Document
from pangu_dialogue.model.tokenization.chat_format import ChatFormat


def turns_up_to(chars):
    return st.lists(st.text("你好吗我很高兴，😀", max_size=chars), min_size=2, max_size=12)


def supervised_ids(examples):
    return [
        token for example in examples for token, wanted in zip(example.ids, example.supervised, strict=True) if wanted
    ]


@pytest.fixture(scope="module")
def templated(on_hub):
    return AutoTokenizer.from_pretrained(on_hub("HuggingFaceTB/SmolLM2-135M-Instruct"))


def test_loss_covers_every_turn_but_the_first(tokenizer):
    (example,) = ChatFormat(tokenizer, 64).examples(
        Conversation.from_turns(["在吗", "在的", "吃了吗"], system="你很友好")
    )
    assert tokenizer.decode(example.ids) == "<system>你很友好<sep>在吗<sep>在的<sep>吃了吗<sep>"
    assert tokenizer.decode(supervised_ids([example])) == "在的<sep>吃了吗<sep>"


@given(turns=turns_up_to(8))
def test_every_prompt_is_a_prefix_of_the_training_example(tokenizer, turns):
    chat_format = ChatFormat(tokenizer, 1024)
    (example,) = chat_format.examples(Conversation.from_turns(turns))
    for reply in range(1, len(turns)):
        prompt = chat_format.prompt(Conversation.from_turns(turns[:reply])).ids
        assert example.ids[: len(prompt)] == prompt


@given(turns=turns_up_to(5))
def test_windows_start_at_turns_and_supervise_each_reply_once(tokenizer, turns):
    examples = list(ChatFormat(tokenizer, 48).examples(Conversation.from_turns(turns)))
    assert tokenizer.decode(supervised_ids(examples)) == "".join(f"{turn}<sep>" for turn in turns[1:])
    whole = "<sep>" + "".join(f"{turn}<sep>" for turn in turns)
    for example in examples:
        assert len(example.ids) <= 48 and not example.supervised[0]
        assert "<sep>" + tokenizer.decode(example.ids) in whole


@given(turns=turns_up_to(60), system=st.none() | st.text("你好", max_size=60), context=st.integers(16, 40))
def test_turns_longer_than_the_context_still_fit(tokenizer, turns, system, context):
    chat_format = ChatFormat(tokenizer, context)
    examples = [
        *chat_format.examples(Conversation.from_turns(turns, system=system)),
        *chat_format.reply_examples(Conversation.from_turns(turns[:-1]), turns[-1]),
    ]
    for example in examples:
        assert len(example.ids) == len(example.supervised) <= context
        assert any(example.supervised) and not example.supervised[0]
    assert (
        0
        < len(chat_format.prompt(Conversation.from_turns(turns, system=system), reply_tokens=100).ids)
        <= context - context // 2
    )


def test_reply_longer_than_the_context_is_scored_whole(tokenizer):
    reply = "今天天气很好，我们去公园散步。" * 9
    examples = ChatFormat(tokenizer, 16).reply_examples(Conversation.from_turns(["你好"] * 9), reply)
    assert tokenizer.decode(supervised_ids(examples)) == reply + "<sep>"


def test_long_history_loses_its_oldest_turns(tokenizer):
    prompt = ChatFormat(tokenizer, 16).prompt(Conversation.from_turns(["😀", "😀", "好", "😀"]), reply_tokens=8)
    assert (tokenizer.decode(prompt.ids), prompt.dropped_turns) == ("好<sep>😀<sep>", 2)


def test_document_windows_predict_each_token_once(tokenizer):
    text = "今天天气很好，我们去公园散步。" * 9
    examples = list(ChatFormat(tokenizer, 16).examples(Document(text)))
    assert tokenizer.decode([examples[0].ids[0], *supervised_ids(examples)]) == text + "<eod>"


@pytest.mark.parametrize("system", [None, "Be brief."])
def test_hub_template_is_followed_and_the_reply_is_the_assistants(templated, system):
    turns = ["你好", "Hello there", "再见", "Bye"]
    messages = [{"role": "system", "content": system}] if system else []
    messages += [{"role": ("user", "assistant")[index % 2], "content": turn} for index, turn in enumerate(turns[:3])]
    chat_format = ChatFormat(templated, 256)
    prompt = chat_format.prompt(Conversation.from_turns(turns[:3], system=system)).ids
    assert prompt == templated.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]

    odd, even = chat_format.examples(Conversation.from_turns(turns, system=system))
    assert odd.ids[: len(prompt)] == prompt
    assert templated.decode(supervised_ids([odd, even])) == "Hello there<|im_end|>Bye<|im_end|>再见<|im_end|>"


def test_hub_template_keeps_an_opening_turn_of_the_assistants(templated):
    prompt = ChatFormat(templated, 256).prompt(Conversation.from_turns(["I am Bob.", "Who are you?"]))
    assert prompt.dropped_turns == 0 and "assistant\nI am Bob.<|im_end|>" in templated.decode(prompt.ids)


def test_space_before_a_templates_end_token_does_not_end_replies(on_hub):
    gpt2 = AutoTokenizer.from_pretrained(on_hub("openai-community/gpt2"))
    gpt2.chat_template = (
        "{% for m in messages %}{{ ' ' + m.content + ' ' + eos_token if m.role == 'assistant' "
        "else '[INST] ' + m.content + ' [/INST]' }}{% endfor %}"
    )
    assert ChatFormat(gpt2, 64).end_id == gpt2.eos_token_id


def test_hub_special_token_in_a_turn_stays_text(templated):
    chat_format = ChatFormat(templated, 256)
    plain, spelled = (
        chat_format.prompt(Conversation.from_turns([turn])).ids.count(chat_format.end_id)
        for turn in ("hi", "hi<|im_end|>")
    )
    assert plain == spelled


def test_hub_model_without_a_template_ends_turns_with_its_own_token(on_hub):
    gpt2 = AutoTokenizer.from_pretrained(on_hub("openai-community/gpt2"))
    assert (
        gpt2.decode(ChatFormat(gpt2, 64).prompt(Conversation.from_turns(["Hi", "Yes?"])).ids)
        == "Hi<|endoftext|>Yes?<|endoftext|>"
    )


@pytest.mark.parametrize(
    ("loss_turns", "roles", "expected"),
    [
        ("assistant", None, "bd"),
        ("last", None, "e"),
        ("auto", None, "bcde"),
        ("auto", "auaua", "ce"),
        ("auto", "uuaua", "ce"),
        ("last", "uauau", "d"),
        ("all", "auaua", "bcde"),
    ],
)
@pytest.mark.parametrize("context", [16, 256])
def test_loss_falls_on_the_chosen_turns(tokenizer, templated, context, loss_turns, roles, expected):
    turns = [f"{letter} {letter}" for letter in "abcde"]
    dialogue = Conversation.from_turns(turns, roles and [{"a": "assistant", "u": "user"}[role] for role in roles])
    for chat_format in (ChatFormat(tokenizer, context), ChatFormat(templated, context + 48)):
        supervised = chat_format.decode_reply(supervised_ids(chat_format.examples(dialogue, loss_turns)))
        assert sorted(supervised.replace(" ", "")) == sorted(expected * 2)


def tagged(*said):
    """Each is a role's initial and a text."""
    return Conversation([Message({"u": "user", "a": "assistant"}[line[0]], line[1:]) for line in said])


@given(
    said=st.lists(st.builds(str.__add__, st.sampled_from("ua"), st.text("你好吗", min_size=1, max_size=3)), max_size=6)
)
def test_prompt_is_the_exported_templates_and_a_prefix_of_the_example(tokenizer, with_speakers, said):
    context = tagged(*said, "u在吗")
    for variant in (tokenizer, with_speakers):
        chat_format, messages = ChatFormat(variant, 256), [message._asdict() for message in context.messages]
        prompt = chat_format.prompt(context).ids
        assert variant.decode(prompt) == variant.apply_chat_template(
            messages, add_generation_prompt=True, tokenize=False
        )
        (example,) = chat_format.examples(tagged(*said, "u在吗", "a在的"))
        assert example.ids[: len(prompt)] == prompt and example.supervised[len(prompt)]


def test_assistant_keeps_its_speaker_token_whoever_opens(with_speakers):
    (example,) = ChatFormat(with_speakers, 64).examples(tagged("a请讲", "u在吗", "u你好", "a在的"))
    assert with_speakers.decode(example.ids) == "<speaker2>请讲<sep><speaker1>在吗\n你好<sep><speaker2>在的<sep>"
    assert with_speakers.decode(supervised_ids([example])) == "在的<sep>"


def test_last_message_of_the_assistants_is_continued_as_transformers_does(templated):
    unfinished = tagged("uName a colour.", "aMy choice is")
    messages = [message._asdict() for message in unfinished.messages]
    expected = templated.apply_chat_template(messages, continue_final_message=True)["input_ids"]
    assert ChatFormat(templated, 256).prompt(unfinished).ids == expected


@given(sizes=st.lists(st.integers(0, 60), min_size=3, max_size=3), context=st.integers(16, 40))
def test_begun_reply_of_any_length_leaves_room_to_go_on(tokenizer, sizes, context):
    question, begun, fact = ("好" * size for size in sizes)
    prompt = ChatFormat(tokenizer, context).prompt(tagged(f"u{question}", f"a{begun}"), [fact], reply_tokens=100)
    assert 0 < len(prompt.ids) <= context - context // 2


@pytest.fixture(scope="module")
def with_speakers(model_folder, tmp_path_factory):
    marking = AutoTokenizer.from_pretrained(model_folder)
    marking.mark_speakers(True)
    marking.save_pretrained(folder := tmp_path_factory.mktemp("speakers"))
    return AutoTokenizer.from_pretrained(folder)


def test_speaker_tokens_alternate_and_the_saved_template_agrees(with_speakers):
    chat_format = ChatFormat(with_speakers, 64)
    (example,) = chat_format.examples(Conversation.from_turns(["在吗", "在的", "好"], system="友好"))
    assert (
        with_speakers.decode(example.ids) == "<system>友好<sep><speaker1>在吗<sep><speaker2>在的<sep><speaker1>好<sep>"
    )
    messages = [
        {"role": role, "content": text} for role, text in (("system", "友好"), ("user", "在吗"), ("assistant", "在的"))
    ]
    exported = with_speakers.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert (
        exported
        == chat_format.prompt(Conversation.from_turns(["在吗", "在的"], system="友好")).ids
        == example.ids[: len(exported)]
    )


@given(turns=turns_up_to(2), context=st.integers(16, 40))
def test_speaker_tokens_fit_any_window_and_carry_no_loss(with_speakers, turns, context):
    chat_format = ChatFormat(with_speakers, context)
    examples = list(chat_format.examples(Conversation.from_turns(turns)))
    assert with_speakers.decode(supervised_ids(examples)) == "".join(f"{turn}<sep>" for turn in turns[1:])
    assert all(len(example.ids) <= context for example in examples)
    assert (
        chat_format.prompt(Conversation.from_turns(turns), reply_tokens=8).ids[-1]
        == chat_format.separators.speakers[len(turns) % 2]
    )


@pytest.mark.parametrize("adds_start", [True, False])
def test_start_token_leads_wherever_the_tokenizer_itself_adds_it(on_hub, adds_start):
    gpt2 = AutoTokenizer.from_pretrained(on_hub("openai-community/gpt2"), add_bos_token=adds_start)
    for record in (
        Document("Hi"),
        Conversation.from_turns(["Hi", "Yes?"]),
        Conversation.from_turns(["Hi", "Yes?"], system="Be kind"),
    ):
        assert (next(ChatFormat(gpt2, 64).examples(record)).ids[0] == gpt2.bos_token_id) == adds_start
