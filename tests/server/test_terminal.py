"""The chat of `soliton run`, on a pseudo-terminal."""

import json
import os
import pty
import select
import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from harness import BINARY, DEVICE, FIXTURES, PATIENCE

RUN = [BINARY, "run", FIXTURES / "models/qwen3", "--device", DEVICE, *(["--workers", "1"] if DEVICE == "cpu" else [])]
# The editor turns bracketed paste on once it is ready for keys, and off when it has its line.
READY = b"\x1b[?2004h"
DONE = b"\x1b[?2004l"
UP = "\x1b[A"


@contextmanager
def chat(home: Path, *flags: str, run: list[str | Path] = RUN) -> Iterator[Callable[[str], str]]:
    """Gives a function that types a line, and returns what is printed before the next prompt."""
    ours, theirs = pty.openpty()
    env = {**os.environ, "HOME": str(home), "XDG_STATE_HOME": "", "TERM": "xterm"}
    streams = {"stdin": theirs, "stdout": theirs, "stderr": theirs}
    process = subprocess.Popen(
        [*run, "--max-tokens", "4", *flags], cwd=home, env=env, start_new_session=True, **streams
    )
    os.close(theirs)

    def wait() -> str:
        seen = b""
        while READY not in seen:
            assert select.select([ours], [], [], PATIENCE)[0], seen
            seen += os.read(ours, 4096)
        return seen.split(READY)[0].split(DONE)[-1].decode().replace("\r\n", "\n").strip()

    def enter(line: str) -> str:
        os.write(ours, f"{line}\r".encode())
        return wait()

    try:
        wait()
        yield enter
        os.write(ours, b"/exit\r")
        assert process.wait(PATIENCE) == 0
    finally:
        process.kill()
        process.wait()
        os.close(ours)


def saved(path: Path) -> list[str]:
    return [message["content"] for message in json.loads(path.read_text())["messages"]]


def test_set_and_system_give_the_reply_of_their_flags(tmp_path: Path) -> None:
    flags = ["--system", "Be brief.", "--temperature", "1.5", "--seed", "7", "--max-tokens", "12", "--think", "off"]
    alone = subprocess.run([*RUN, "Hi", "--json", *flags], stdin=subprocess.DEVNULL, capture_output=True, check=True)
    with chat(tmp_path, "--top-k", "1", "--seed", "7") as enter:
        assert "/system" in enter("/help")
        enter("/system Be brief.")
        for change in ["top-k default", "temperature 1.5", "max_tokens=12", "think off"]:
            assert " is now " in enter(f"/set {change}")
        for change, error in [("top-p 2", "0 to 1"), ("think no", "on or off"), ("heat 1", "heat"), ("seed", "value")]:
            assert error in enter(f"/set {change}").partition("error: ")[2]
        assert "temperature 1.5 top-k default top-p default" in " ".join(enter("/set").split())
        enter("An earlier conversation")
        enter("/clear")
        enter("Hi")
        enter("/save chat.json")
        assert enter("/system") == "Be brief."
        enter("/system none")
        assert "no system message" in enter("/system")
    assert saved(tmp_path / "chat.json") == ["Be brief.", "Hi", json.loads(alone.stdout)["text"]]


def test_an_unknown_command_is_not_sent_and_other_slashes_are(tmp_path: Path) -> None:
    texts = ["/etc/hosts", "// a", " /hlep"]
    with chat(tmp_path) as enter:
        assert "/hlep is not a command" in enter("/hlep me")
        for text in texts:
            enter(text)
        enter("/save '~/my chat.json'")
    assert saved(tmp_path / "my chat.json")[::2] == texts


def test_a_loaded_conversation_goes_on_and_no_file_is_replaced_unasked(tmp_path: Path) -> None:
    with chat(tmp_path, "--system", "Día", "--temperature", "0") as enter:
        for line in ["One", "/save half.json", "Two", "/save whole.json"]:
            enter(line)
    half = tmp_path / "half.json"
    assert half.stat().st_mode & 0o777 == 0o600
    (tmp_path / "prose.txt").write_text("Hello")
    (tmp_path / "tool.json").write_text('[{"role": "tool", "content": "1"}]')
    with chat(tmp_path, "--temperature", "0") as enter:
        assert "> One" in enter("/load half.json")
        for line, error in [
            ("/load absent.json", "no file named absent.json"),
            ("/load prose.txt", "prose.txt is not a conversation"),
            ("/load tool.json", 'message 1 has the role "tool"'),
            ("/save absent/chat.json", "folder does not exist"),
            ("/save .", "is not a file"),
        ]:
            assert error in enter(line)
        enter("Two")
        enter("/save half.json")
        assert enter("") == "Nothing was saved."
        assert len(saved(half)) == 3
        enter("/save half.json")
        assert enter("y").startswith("Saved")
        assert enter("/save half.json").startswith("Saved")
    assert saved(half) == saved(tmp_path / "whole.json")


def test_history_is_private_and_shared_by_chats_unless_it_is_off(tmp_path: Path) -> None:
    history = tmp_path / ".local/state/soliton/history"
    with chat(tmp_path) as first, chat(tmp_path) as second:
        first("/set seed 1")
        second("/set seed 2")
        first("/set seed 3")
    assert [path.stat().st_mode & 0o777 for path in (history, history.parent)] == [0o600, 0o700]
    kept = history.read_text()
    with chat(tmp_path, "--no-history") as enter:
        assert enter(UP) == ""
        enter("A secret")
    assert history.read_text() == kept
    with chat(tmp_path) as enter:
        assert enter(UP * 3) == "seed is now 2."


def test_an_image_goes_with_the_next_message_and_is_saved_with_it(tmp_path: Path) -> None:
    picture = FIXTURES / "images/0.png"
    run = [*RUN[:2], FIXTURES / "images/qwen3_5", *RUN[3:]]
    with chat(tmp_path, run=run) as enter:
        assert "give the path of an image" in enter("/image absent.png")
        assert "53 by 37" in enter(f"/image '{picture}'")
        enter("What is this?")
        enter("/save first.json")
        enter("Go on.")
        enter("/save whole.json")
    with chat(tmp_path, run=run) as enter:
        assert "> [image] What is this?" in enter("/load first.json")
        enter("Go on.")
        enter("/save again.json")
    whole = json.loads((tmp_path / "whole.json").read_text())["messages"]
    assert [part["type"] for part in whole[0]["content"]] == ["image_url", "text"] and whole[2]["content"] == "Go on."
    assert saved(tmp_path / "again.json") == saved(tmp_path / "whole.json")
