import json
import shutil

from pangu_dialogue import Chatbot
from pangu_dialogue.data_pipeline.records import to_json


def test_tuned_preset_travels_without_the_corpus_and_no_dialogue_retrieves_itself(
    cli, output_of, model_folder, starter_dialogues, write, tmp_path, capfd
):
    model = shutil.copytree(model_folder, tmp_path / "model")
    valid = write("chats.jsonl", [to_json(each) for each in starter_dialogues[:8]])
    corpus = write("corpus.jsonl", [to_json(each) for each in starter_dialogues[:60]])
    finished = cli("eval", "tune", model, valid, "--retrieve-from", corpus, "--set", "candidates=3", "--json")
    report = json.loads(finished.out)
    assert report["scores"]["f1"] < 40 and list(report["one_in_ten"]) == ["likelihood"]
    assert not any(starter_dialogues[20].turns[1].encode() in file.read_bytes() for file in model.iterdir())
    assert not any(str(tmp_path).encode() in file.read_bytes() for file in model.iterdir())
    shared = shutil.copytree(model, tmp_path / "elsewhere/model")
    own = (chatbot := Chatbot.load(shared)).presets["ranked"]
    assert chatbot.bank is None and "--retrieve-from" in capfd.readouterr().err
    assert own.candidates == 3 and report["weights"].items() <= own.model_dump().items()
    scores, replies = output_of("static", model, valid, "--decoding", "ranked", "--set", "similarity_weight=1000")
    assert scores["scores"]["f1"] > 90 and scores["habits"]["model"]["retrieved"] > 90
    assert scores["decoding"]["candidates"] == 3 and replies[0]["source"] == "retrieved"


def test_evaluation_takes_knowledge_and_the_safety_check(cli, output_of, model_folder, write):
    chats = write("chats.jsonl", [{"turns": ["故宫多少钱", "六十"]}, {"turns": ["你个傻逼", "别骂人"]}])
    options = ["--knowledge", write("kb.tsv", "故宫\t门票\t60元"), "--safety", "default"]
    report, replies = output_of("static", model_folder, chats, *options)
    assert report["habits"]["model"]["fallback"] == 50 and ["故宫 门票：60元"] in [
        each.get("facts") for each in replies
    ]
    cli("eval", "static", model_folder, chats, "--out", chats.parent / "x", "--retrieve-from", chats).fails_with(
        "ranked"
    )


def test_tuning_again_moves_a_released_models_corpus_out_of_it(cli, released):
    samples = released / "version-1-runs"
    text = (copy := samples / "tuned/reply_bank.jsonl").read_text()
    command = ("eval", "tune", copy.parent, samples / "data/array.json", "--samples", 20, "--set", "candidates=1")
    assert cli(*command, "--retrieve-from", copy).status == 0
    assert not copy.exists() and (samples / "tuned-reply_bank.jsonl").read_text() == text
    assert Chatbot.load(copy.parent).bank
