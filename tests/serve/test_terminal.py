import io

from pangu_dialogue.console import printable
from pangu_dialogue.decoding import PRESETS


def test_chat_keeps_the_history_until_reset(cli, monkeypatch, model_folder, chatbot):
    monkeypatch.setattr("sys.stdin", io.StringIO("你好\n\n吃饭了吗？\n/reset\n吃饭了吗？\n/quit\n不会读到\n"))
    finished = cli("chat", model_folder, "--decoding", "sampling", "--set", "seed=4")

    options = PRESETS["sampling"].but(seed=4)
    first = chatbot.reply(["你好"], decoding=options)
    later = [chatbot.reply(turns, decoding=options) for turns in (["你好", first, "吃饭了吗？"], ["吃饭了吗？"])]
    assert finished.out.splitlines() == [first, *later]


def test_escape_codes_cannot_reach_the_terminal():
    assert printable("好\x1b[2J\n") == "好\\x1b[2J\n"
