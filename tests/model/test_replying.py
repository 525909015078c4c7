"""Ranking, facts, safety and repeats through the Chatbot."""

import pytest
import torch

from pangu_dialogue import Chatbot, DecodingOptions, PanguDialogueError
from pangu_dialogue.data_pipeline.conversation import Conversation
from pangu_dialogue.data_pipeline.similarity import repeats_any
from pangu_dialogue.model.io.folder import load_tokenizer
from pangu_dialogue.model.loss import token_nats
from pangu_dialogue.model.pangu.copy_init import start_copying
from pangu_dialogue.model.pangu.network import PanguAlphaConfig, PanguAlphaForCausalLM
from pangu_dialogue.model.tokenization.chat_format import ChatFormat, Example

DRAWN = DecodingOptions(temperature=0.8, candidates=6, seed=1, max_tokens=40)
TURNS = ["今天天气怎么样？", "挺好的。", "我们去公园吧"]


def finished(chatbot, options, turns=TURNS):
    chatbot.engine.finish([job := chatbot.replying(chatbot.request(Conversation.from_turns(turns), options))])
    return job


@torch.no_grad()
def test_signals_equal_those_of_a_plain_forward_pass(model_folder, network, write):
    chatbot = Chatbot.load(model_folder, retrieve_from=write("bank.jsonl", [{"turns": ["去公园吧", "好呀，走。"]}]))
    chatbot.can_rate, chat_format = True, chatbot.chat_format
    job = finished(chatbot, DRAWN.but(retrieved=4, rating_weight=1))
    assert (
        [each.source for each in job.candidates].count("retrieved") == 1 < len({each.text for each in job.candidates})
    )
    for each in job.candidates:
        prompt = job.request.prompted.ids
        plain = Example([*prompt, *each.tokens], [False] * len(prompt) + [True] * len(each.tokens))
        good, bad = (
            -token_nats(network, [own]).mean().item()
            for own in (
                plain,
                chat_format.bad_reply_example(chat_format.rating_history(Conversation.from_turns(TURNS)), [each.text]),
            )
        )
        assert (each.likelihood, each.rating) == pytest.approx((good, good - bad), abs=1e-3)
    assert job.reply.text == max(job.candidates, key=lambda each: each.likelihood + each.rating).text


def test_candidates_read_their_prompt_once_and_leave_nothing_held(model_folder, monkeypatch):
    chatbot, read = Chatbot.load(model_folder), []
    run = type(chatbot.engine.runner).__call__
    monkeypatch.setattr(
        type(chatbot.engine.runner), "__call__", lambda own, spans: read.extend(spans) or run(own, spans)
    )
    job = finished(chatbot, DRAWN)
    assert [len(span.tokens) for span in read if len(span.tokens) > 1] == [len(job.request.prompted.ids)]
    chatbot.engine.submit(left := chatbot.replying(job.request))
    assert chatbot.engine.waiting == 1
    chatbot.engine.step()
    left.is_cancelled = True
    chatbot.engine.step()
    assert chatbot.engine.scheduler.cache.spare == chatbot.engine.scheduler.cache.capacity


def test_search_offers_its_beams_as_candidates(chatbot):
    assert len({each.text for each in finished(chatbot, DecodingOptions(num_beams=4, candidates=3)).candidates}) == 3


def test_reply_says_that_it_was_retrieved_and_keeps_to_the_limits(model_folder, write):
    chatbot = Chatbot.load(model_folder, retrieve_from=write("bank.jsonl", [{"turns": [TURNS[-1], "好呀，这就走。"]}]))
    options = DRAWN.but(retrieved=4, similarity_weight=100)
    assert (reply := chatbot.respond(TURNS, decoding=options)).source == "retrieved" and reply.text == "好呀，这就走。"
    assert chatbot.respond(TURNS, decoding=options.but(max_tokens=2)).source == "generated"
    assert chatbot.respond(TURNS, facts=["公园关门了"], decoding=options).source == "generated"


def test_repeat_of_either_speaker_is_dropped_even_from_beyond_the_context(chatbot):
    filler = ["今天天气很好，我们去公园散步吧。"] * 20
    usual = chatbot.reply(filler, decoding="greedy")
    for turns in ([usual, *filler], [usual, "嗯", *filler]):
        assert chatbot.reply(turns, decoding="greedy") == usual
        assert not repeats_any(chatbot.reply(turns, decoding=DecodingOptions(drop_repeats=True, seed=0)), turns)


def test_facts_come_from_the_request_or_else_from_the_lookup(model_folder, write):
    chatbot = Chatbot.load(model_folder, knowledge=write("kb.tsv", "公园\t门票\t5元\n"))
    assert chatbot.respond(["公园多少钱"]).facts == ("公园 门票：5元",)
    assert chatbot.respond(["公园多少钱"], facts=["免费", "很长" * 99]).facts == ("免费",)
    assert chatbot.respond(["公园多少钱"], decoding=DecodingOptions(looked_up_facts=0)).facts == ()
    with pytest.raises(PanguDialogueError, match="list of facts"):
        chatbot.reply(["你好"], facts="免费")


def test_facts_close_the_last_turn_in_any_format(tokenizer, on_hub):
    assert tokenizer.decode(
        ChatFormat(tokenizer, 96).prompt(Conversation.from_turns(["你好"], system="友好"), ["甲", "<fact>"]).ids
    ) == ("<system>友好<sep>你好<fact>甲<fact><fact><sep>")
    hub = load_tokenizer(on_hub("HuggingFaceTB/SmolLM2-135M-Instruct"))
    text = hub.decode(ChatFormat(hub, 256).prompt(Conversation.from_turns(["Hi"]), facts=["A"]).ids)
    assert text.endswith("user\nHi\n资料：A<|im_end|>\n<|im_start|>assistant\n")


def test_blocked_input_and_sums_never_reach_the_model(chatbot):
    assert (blocked := chatbot.respond(["你个傻逼"])).finish_reason == "content_filter" and blocked.source == "fallback"
    assert chatbot.respond(["你个傻逼", blocked.text, "你好"]).source == "generated"
    assert (chatbot.reply(["1+1=?"]), chatbot.respond(["1+1=?"], decoding="greedy").source) == ("1+1=2。", "generated")


def test_blocked_candidate_gives_way_to_a_safe_one(chatbot, model_folder, write):
    favourite = chatbot.reply(TURNS, decoding=DRAWN)
    strict = Chatbot.load(model_folder, safety=write("safety.yaml", f"categories: {{own: {{rules: ['{favourite}']}}}}"))
    assert (reply := strict.respond(TURNS, decoding=DRAWN)).source == "generated" and reply.text != favourite


def test_rating_is_refused_by_a_model_that_was_not_taught_it(chatbot):
    with pytest.raises(PanguDialogueError, match="has not been taught to rate"):
        chatbot.reply(TURNS, decoding=DRAWN.but(rating_weight=1))


@torch.no_grad()
def test_network_that_starts_copying_continues_what_it_has_seen():
    torch.manual_seed(0)
    shape = {"hidden_size": 192, "num_hidden_layers": 3, "num_attention_heads": 4, "max_position_embeddings": 160}
    start_copying(network := PanguAlphaForCausalLM(PanguAlphaConfig(vocab_size=2000, **shape)).eval())
    seen = torch.randperm(2000)[:100]
    guesses = network(torch.cat([seen, seen[37:67]])[None]).logits[0, 100:].argmax(-1)
    assert (guesses == seen[38:68]).float().mean() > 0.8


def test_retrieved_reply_gets_the_present_subjects_value_or_is_left_out(model_folder, write):
    def chat(question, answer, relation, value):
        return {
            "turns": [question, answer],
            "knowledge": [{"subject": "天坛", "relation": relation, "value": value, "turn": 1}],
        }

    chats = [chat("门票多少钱", "天坛要15元呢。", "门票", "15元。"), chat("门票贵吗", "十五块。", "门票", "15元")]
    files = {"retrieve_from": write("bank.jsonl", chats), "knowledge": write("kb.tsv", "故宫\t门票\t60元")}
    job = finished(Chatbot.load(model_folder, **files), DRAWN.but(retrieved=8, grounding_weight=99), ["故宫门票多少钱"])
    assert [each.text for each in job.candidates if each.source == "retrieved"] == ["60元。", "故宫要60元呢。"]
    assert "60元" in job.reply.text and job.reply.facts == ("故宫 门票：60元",)


def test_reply_without_the_model_reports_no_turns_as_left_out(model_folder):
    chatbot, earlier = Chatbot.load(model_folder), ["今天天气真不错，我们出去走走吧。"] * 200
    dropped = {
        said: finished(chatbot, DRAWN.but(calculator=True), [*earlier, said]).request.dropped_turns
        for said in ("好啊", "3加5等于几")
    }
    assert dropped["好啊"] > 0 and dropped["3加5等于几"] == 0
