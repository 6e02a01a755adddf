"""`nibble chat`, through pipes and on a terminal."""

import contextlib
import os
import pty
import re
import select
import signal
import socket
import subprocess

from harness import BINARY, PATIENCE_SECONDS, clean_environment


def chat(address, text, *flags, env=None):
    return subprocess.run(
        [BINARY, "chat", "--grpc", address, *flags],
        input=text,
        env=clean_environment() | (env or {}),
        capture_output=True,
        timeout=PATIENCE_SECONDS,
        check=False,
    )


class Terminal:
    """`nibble chat` with a pseudo-terminal for its three streams."""

    def __init__(self, server, *flags):
        self._master, slave = pty.openpty()
        self.process = subprocess.Popen(
            [BINARY, "chat", "--grpc", server.grpc_address, *flags],
            env=clean_environment(),
            **dict.fromkeys(("stdin", "stdout", "stderr"), slave),
        )
        os.close(slave)

    def type(self, keys):
        os.write(self._master, keys.encode())

    def read_until(self, end):
        shown = b""
        while not shown.endswith(end.encode()):
            assert select.select([self._master], [], [], PATIENCE_SECONDS)[0], shown
            shown += os.read(self._master, 1)
        return shown.decode()

    def close(self):
        self.process.kill()
        self.process.wait()
        os.close(self._master)


def prompt_tokens_of(server, action):
    before = server.metric("prompt_tokens_total")
    action()
    return server.metric("prompt_tokens_total") - before


def test_the_real_model_answers_with_its_speed(server):
    result = chat(
        server.grpc_address, b"What is the capital of France?", "--temperature=0", "--max_tokens=9"
    )
    assert result.returncode == 0 and b"Paris" in result.stdout
    assert re.fullmatch(rb"\[\d tokens, [\d.]+ tokens/s, first after [\d.]+ s.*\]\n", result.stderr)


def test_history_is_kept_until_it_is_cleared(scripted):
    scripted.say("R")
    system = {"role": "system", "content": "S"}
    a, b, c = ({"role": "user", "content": text} for text in ("a", "bb", "cccc"))
    requests = [[system, a], [system, a, {"role": "assistant", "content": "R"}, b], [system, c]]
    expected = sum(scripted.post("/tokenize", messages=each)["count"] for each in requests)
    saved_on_windows = "a\r\n\r\nbb\r\n/clear\r\ncccc".encode("utf-8-sig")
    assert expected == prompt_tokens_of(
        scripted, lambda: chat(scripted.grpc_address, saved_on_windows, "--system=S")
    )


def test_model_text_cannot_drive_the_terminal(scripted):
    scripted.say("<think>\x1b[2Jhm</think>a\x1b]0;title\x07\x9b2J\x08\x7f\rb\tç\nd")
    result = chat(scripted.grpc_address, b"Hi\n")
    assert result.stdout.decode() == "a␛]0;title␇\ufffd2J␈␡b\tç\nd\n"
    assert result.stderr.decode().startswith("␛[2Jhm\n")


def test_ctrl_c_stops_the_reply_and_then_the_program(scripted):
    scripted.say("Once" + " more" * 6000)
    scripted.wait_until_idle()
    with contextlib.closing(Terminal(scripted)) as terminal:
        terminal.read_until("\n> ")
        terminal.type("Hi\n")
        terminal.read_until("Once")
        terminal.process.send_signal(signal.SIGINT)
        assert "stopped]" in terminal.read_until("\n> ")
        scripted.wait_until_idle()
        scripted.say("Yes.")
        terminal.type("two lines\nof one paste\n")
        assert terminal.read_until("\n> ").count("Yes.") == 1
        terminal.process.send_signal(signal.SIGINT)
        assert terminal.process.wait(PATIENCE_SECONDS) == 128 + signal.SIGINT


def test_failures_are_explained(start_server):
    address = (server := start_server("--api-key=right", max_model_len=48)).grpc_address
    key = {"NIBBLE_API_KEY": "right"}
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        for result, reason in [
            (chat(f"127.0.0.1:{deaf.getsockname()[1]}", b"Hi"), b"no answer over gRPC"),
            (chat(address, b"Hi"), b"key"),
            (chat(address, b"Hi", "--model=absent", env=key), b"not served"),
            (chat(address, b"\xff", env=key), b"not UTF-8"),
        ]:
            assert result.returncode == 1 and reason in result.stderr

    with contextlib.closing(Terminal(server, "--api-key=right")) as terminal:
        terminal.read_until("\n> ")
        terminal.type("word " * 50 + "\n")
        assert "prompt is too long" in terminal.read_until("\n> ")
        terminal.type("\x04")
        assert terminal.process.wait(PATIENCE_SECONDS) == 0
