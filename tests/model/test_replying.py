"""Ranking, facts, safety and repeats through the Chatbot."""

from dataclasses import replace

import pytest
import torch

from pangu_dialogue import Chatbot, DecodingOptions, PanguDialogueError
from pangu_dialogue.data_pipeline.conversation import Conversation
from pangu_dialogue.data_pipeline.similarity import repeats_any
from pangu_dialogue.model.chat.ranking import ReplyScorer
from pangu_dialogue.model.chat.safety import SafetyCheck
from pangu_dialogue.model.chat.tasks import EngineTask, gather
from pangu_dialogue.model.engine.runner import PagedRunner
from pangu_dialogue.model.io.folder import load_tokenizer
from pangu_dialogue.model.pangu.copy_init import init_induction_heads
from pangu_dialogue.model.pangu.network import PanguAlphaConfig, PanguAlphaForCausalLM
from pangu_dialogue.model.tokenization.chat_format import ChatFormat

DRAWN = DecodingOptions(temperature=0.8, candidates=6, seed=1, max_tokens=40)
TURNS = ["今天天气怎么样？", "挺好的。", "我们去公园吧"]


def finished(chatbot, options, turns=TURNS):
    (output,) = gather(
        chatbot.engine, [chatbot.generate_reply(chatbot.prepare(Conversation.from_turns(turns), options))]
    )
    return output


@torch.no_grad()
def test_scores_equal_those_of_a_plain_forward_pass(model_folder, network, tokenizer, write):
    """The expected token ids are spelled out here, so that a fault in the chat format cannot cancel itself."""
    chatbot = Chatbot.load(model_folder, retrieve_from=write("bank.jsonl", [{"turns": ["去公园吧", "好呀，走。"]}]))
    output = finished(replace(chatbot, can_rate=True), DRAWN.but(retrieved=4, rating_weight=1))
    sources, texts = zip(*((candidate.source, candidate.text) for candidate in output.candidates), strict=True)
    assert sources.count("retrieved") == 1 < len(set(texts))
    separator, bad_mark = tokenizer.convert_tokens_to_ids(["<sep>", "<bad>"])

    def turn(text):
        return [*tokenizer.encode(text, add_special_tokens=False), separator]

    def mean_logprob(prompt, reply):
        logprobs = network(torch.tensor([prompt + reply]), use_cache=False).logits[0].log_softmax(-1)
        return logprobs[len(prompt) - 1 : -1][range(len(reply)), reply].mean().item()

    history, totals = [token for text in TURNS for token in turn(text)], []
    for candidate in output.candidates:
        good = mean_logprob(history, turn(candidate.text) if candidate.source == "retrieved" else candidate.token_ids)
        rating = good - mean_logprob([*history, bad_mark], turn(candidate.text))
        assert (candidate.scores["likelihood"], candidate.scores["rating"]) == pytest.approx((good, rating), abs=1e-3)
        totals.append(good + rating)
    assert output.chosen.text == texts[totals.index(max(totals))]


def test_candidates_read_their_prompt_once_and_leave_nothing_held(model_folder, monkeypatch):
    chatbot, spans_run, run = Chatbot.load(model_folder), [], PagedRunner.__call__
    engine, request = chatbot.engine, chatbot.prepare(Conversation.from_turns(TURNS), DRAWN)
    monkeypatch.setattr(PagedRunner, "__call__", lambda runner, spans: spans_run.extend(spans) or run(runner, spans))
    finished(chatbot, DRAWN)
    assert [len(span.tokens) for span in spans_run if len(span.tokens) > 1] == [len(request.generation.prompt_ids)]
    task = EngineTask(engine, chatbot.generate_reply(request))
    assert engine.num_waiting == 1
    engine.step()
    task.abort()
    engine.step()
    assert engine.scheduler.cache.num_available == engine.scheduler.cache.capacity


class Longest(ReplyScorer):
    name, calls = "length", 0

    def weight(self, options):
        return 1

    def score(self, request, candidates, logprobs):
        self.calls += 1
        return [len(candidate.text) for candidate in candidates]


def test_new_scorer_decides_the_reply_and_runs_outside_the_engines_step(chatbot):
    chatbot = replace(chatbot, scorers=[scorer := Longest()])
    task = EngineTask(chatbot.engine, chatbot.generate_reply(chatbot.prepare(Conversation.from_turns(TURNS), DRAWN)))
    while chatbot.engine.wait_for_work(0):
        chatbot.engine.step()
    assert task.is_ready and not scorer.calls
    task.resume()
    lengths = [len(candidate.text) for candidate in task.result.candidates]
    assert len(task.result.chosen.text) == max(lengths) > min(lengths)


class NothingLong(SafetyCheck):
    def fallback_for(self, text):
        return "太长了。" if len(text) > 9 else None

    def fallbacks(self):
        return ["太长了。"]

    def fingerprint(self):
        return "9"


def test_new_safety_check_covers_input_and_replies_and_streams_nothing_unchecked(chatbot):
    chatbot, long = replace(chatbot, safety=NothingLong()), DecodingOptions(min_tokens=20, no_repeat_ngram_size=1)
    assert chatbot.reply(["好" * 10]) == "太长了。"
    chunks = chatbot.stream(chatbot.prepare(Conversation.from_turns(["你好"]), long))
    assert [chunk.text for chunk in chunks] == ["太长了。"]


def test_search_offers_its_beams_as_candidates(chatbot):
    output = finished(chatbot, DecodingOptions(num_beams=4, candidates=3))
    assert len({candidate.text for candidate in output.candidates}) == 3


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
    init_induction_heads(network := PanguAlphaForCausalLM(PanguAlphaConfig(vocab_size=2000, **shape)).eval())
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
    output = finished(
        Chatbot.load(model_folder, **files), DRAWN.but(retrieved=8, grounding_weight=99), ["故宫门票多少钱"]
    )
    retrieved = [candidate.text for candidate in output.candidates if candidate.source == "retrieved"]
    assert retrieved == ["60元。", "故宫要60元呢。"]
    assert "60元" in output.chosen.text and output.chosen.as_reply().facts == ("故宫 门票：60元",)


def test_reply_without_the_model_reports_no_turns_as_left_out(model_folder):
    chatbot, earlier = Chatbot.load(model_folder), ["今天天气真不错，我们出去走走吧。"] * 200
    dropped = {
        said: chatbot.prepare(Conversation.from_turns([*earlier, said]), DRAWN.but(calculator=True)).dropped_turns
        for said in ("好啊", "3加5等于几")
    }
    assert dropped["好啊"] > 0 and dropped["3加5等于几"] == 0
