import json
import shutil

from pangu_dialogue import Chatbot
from pangu_dialogue.data_pipeline.records import to_json


def test_tuned_preset_travels_with_the_model_and_no_dialogue_retrieves_itself(
    cli, output_of, model_folder, starter_dialogues, write, tmp_path
):
    model = shutil.copytree(model_folder, tmp_path / "model")
    valid = write("chats.jsonl", [to_json(each) for each in starter_dialogues[:8]])
    corpus = write("corpus.jsonl", [to_json(each) for each in starter_dialogues[:60]])
    finished = cli("eval", "tune", model, valid, "--retrieve-from", corpus, "--set", "candidates=3", "--json")
    report = json.loads(finished.out)
    assert report["scores"]["f1"] < 40 and list(report["one_in_ten"]) == ["likelihood"]
    corpus.unlink()
    moved = model.rename(tmp_path / "moved")
    own = Chatbot.load(moved).presets["ranked"]
    assert own.candidates == 3 and report["weights"].items() <= own.model_dump().items()
    scores, replies = output_of("static", moved, valid, "--decoding", "ranked", "--set", "similarity_weight=1000")
    assert scores["scores"]["f1"] > 90 and scores["habits"]["model"]["retrieved"] > 90
    assert scores["decoding"]["candidates"] == 3 and replies[0]["source"] == "retrieved"


def test_evaluation_takes_knowledge_and_the_safety_check(cli, output_of, model_folder, write):
    chats = write("chats.jsonl", [{"turns": ["故宫多少钱", "六十"]}, {"turns": ["你个傻逼", "别骂人"]}])
    aids = ["--knowledge", write("kb.tsv", "故宫\t门票\t60元"), "--safety", "default"]
    report, replies = output_of("static", model_folder, chats, *aids)
    assert report["habits"]["model"]["fallback"] == 50 and ["故宫 门票：60元"] in [
        each.get("facts") for each in replies
    ]
    cli("eval", "static", model_folder, chats, "--out", chats.parent / "x", "--retrieve-from", chats).fails_with(
        "ranked"
    )
