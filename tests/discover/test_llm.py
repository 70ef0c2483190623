"""Suggestions from an LLM: a function, a real server, and a stub for the ways in which servers fail."""

import json
import os
import sys
import threading
import traceback
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download
from servers import free_port, serving

import mindcraft_tl as mc
from mindcraft_tl.cli.main import main
from mindcraft_tl.discover import llm as endpoint

TEXT = "The rich farmer drove 1,200 km/h to New York {x} on Monday"
KEY = "sk-test-0123456789"


def scripted(*replies):
    def ask(prompt):
        ask.prompts.append(prompt)
        return replies[min(len(ask.prompts), len(replies)) - 1]

    ask.prompts = []
    return ask


def suggest(model, llm, n=2, **options):
    return [str(swap) for swap in mc.suggest_pairs(model, TEXT, n, llm=llm, **options)]


@pytest.mark.parametrize(
    ("words", "pairs", "expected"),
    [
        ("rich farmer", "rich/poor farmer/king", "rich/poor|farmer/king"),
        ("Words: rich, farmer, Monday.", "Pairs: farmer/king, rich/poor.", "rich/poor|farmer/king"),
        ('1. "rich"\n2. **farmer**', "- rich / poor\n- **farmer**/**king**", "rich/poor|farmer/king"),
        ('["rich", "farmer"]', '<think>rich/wealthy</think>["rich/poor", "farmer/king"]', "rich/poor|farmer/king"),
        ("New York, 1,200", "New York/San Diego, 1,200/3,500", "New York/San Diego|1,200/3,500"),
        ("km/h, rich", "km/h/m/s, rich/poor", r"km\/h/m\/s|rich/poor"),
    ],
)
def test_two_stages(gpt2, words, pairs, expected):
    ask = scripted(words, pairs)
    assert "|".join(suggest(gpt2, ask)) == expected
    assert len(ask.prompts) == 2 and all(f"Text: {TEXT}\n" in prompt for prompt in ask.prompts)


def test_a_faulty_reply_is_sent_back_with_its_faults(gpt2):
    ask = scripted("banker", "rich, farmer", "rich/richer, farmer/king", "rich/poor, farmer/queen")
    assert suggest(gpt2, ask) == ["rich/poor", "farmer/king"]
    assert "'banker' is not a word of the text" in ask.prompts[1]
    assert "'rich/richer' gives the same word" in ask.prompts[3]


@pytest.mark.parametrize(
    "junk", ["", "Sorry but I cannot help a farmer with that", "far", "x" * 100_000, "\x00"], ids=len
)
def test_junk_is_reported_after_three_tries(gpt2, junk):
    ask = scripted(junk)
    with pytest.raises(ValueError, match="no usable words in 3 tries") as raised:
        suggest(gpt2, ask)
    assert len(ask.prompts) == 3 and len(str(raised.value)) < 400


@pytest.mark.parametrize("junk", ["rich/", "rich/Rich", "cat/dog", "rich/poor (an antonym)", "rich/a/b", "rich/?!"])
def test_bad_pairs_are_never_returned(gpt2, junk):
    ask = scripted("rich", junk)
    with pytest.raises(ValueError, match="no usable pairs"):
        suggest(gpt2, ask, n=1)
    assert len(ask.prompts) == 4


def test_a_partly_usable_answer_comes_with_a_warning(gpt2):
    with pytest.warns(UserWarning, match="only 1 of 2 pairs.*farmer/farmers"):
        assert suggest(gpt2, scripted("rich, farmer", "rich/poor, farmer/farmers")) == ["rich/poor"]


def test_a_reply_must_be_text(gpt2):
    with pytest.raises(TypeError, match="as a string, not NoneType"):
        suggest(gpt2, scripted(None))


@pytest.mark.filterwarnings("ignore:The LLM gave only")
@pytest.mark.long
def test_a_real_server(gpt2, tmp_path):
    folder = snapshot_download("HuggingFaceTB/SmolLM2-360M-Instruct", allow_patterns=["*.json", "model.safetensors"])
    port = free_port()
    command = [Path(sys.executable).with_name("transformers"), "serve", folder, "--host", "127.0.0.1", "--port", port]
    command += ["--device", "cpu", "--dtype", "float32"]
    text = "The rich farmer sold three horses in Paris."
    with serving(
        command, f"http://127.0.0.1:{port}/health", tmp_path / "log", env=os.environ | {"HF_HUB_OFFLINE": "1"}
    ):
        swaps = mc.suggest_pairs(gpt2, text, 2, llm=f"http://127.0.0.1:{port}/v1", llm_model=folder)
    assert swaps and all(swap.word in text and swap.replacement != swap.word for swap in swaps)
    assert (tmp_path / "log").read_text().count("POST /v1/chat/completions") >= 2


def completion(content, finish_reason="stop"):
    message = {"role": "assistant", "content": content}
    return 200, json.dumps({"choices": [{"index": 0, "message": message, "finish_reason": finish_reason}]})


@pytest.fixture
def stub(monkeypatch):
    """A server that plays `stub.script`, repeating its last (status, body). A status of `None` never answers."""
    finished = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            server.seen.append((self.headers["Authorization"], sent and json.loads(sent)))
            server.headers = self.headers
            status, body = server.script[min(len(server.seen), len(server.script)) - 1]
            if status is None:
                finished.wait()
                return
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Retry-After-Ms", "1")
            self.end_headers()
            self.wfile.write(body.encode())

        do_GET = do_POST

        def log_message(self, *_):
            pass

    monkeypatch.setenv("MINDCRAFT_LLM_KEY", KEY)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.seen, server.url = [], f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        finished.set()
        server.shutdown()


def test_a_429_is_waited_out(gpt2, stub):
    stub.script = [(200, '{"data": [{"id": "only"}]}'), (429, "{}"), completion("rich"), completion("rich/poor")]
    assert suggest(gpt2, stub.url, n=1) == ["rich/poor"]
    assert [body["model"] for _, body in stub.seen[1:]] == ["only"] * 3
    assert {key for key, _ in stub.seen} == {f"Bearer {KEY}"}


@pytest.mark.parametrize(
    ("answer", "error", "message", "requests"),
    [
        ((429, "{}"), ConnectionError, "answered 429.*later", 3),
        ((500, "<html>oops"), ConnectionError, "answered 500", 3),
        ((401, json.dumps({"error": f"wrong key {KEY}"})), ConnectionError, r"401.*\[key\].*MINDCRAFT_LLM_KEY", 1),
        ((200, json.dumps({"error": {"message": f"No quota for {KEY}"}})), ConnectionError, "error: No quota", 1),
        ((200, '{"choices": [{"error": "overloaded"}]}'), ConnectionError, "error: overloaded", 1),
        (completion("rich", "length"), ValueError, "cut off", 3),
        ((400, "too many tokens"), ConnectionError, "answered 400", 2),
        ((200, "<html>"), ValueError, "no usable words", 3),
        ((200, '{"choices": []}'), ValueError, "no usable words", 3),
        (completion(None), ValueError, "no usable words", 3),
        (completion(KEY), ValueError, "no usable words", 3),
    ],
)
def test_failures_are_bounded_and_never_show_the_key(gpt2, stub, capfd, answer, error, message, requests):
    stub.script = [answer]
    with pytest.raises(error, match=message) as raised:
        suggest(gpt2, stub.url, llm_model="m")
    assert len(stub.seen) == requests
    assert KEY not in "".join([*traceback.format_exception(raised.value), *capfd.readouterr()])


def test_the_command_line_reports_a_refusal_in_one_line(stub, tiny_folder, capsys):
    stub.script = [(401, f"wrong\nkey {KEY}")]
    with pytest.raises(SystemExit, match="2"):
        main(["tree", TEXT, "--model", str(tiny_folder("gpt2")), "--llm", stub.url, "--llm-model", "m"])
    last = capsys.readouterr().err.splitlines()[-1]
    assert last.startswith("error: The endpoint at 127.0.0.1") and KEY not in last and stub.seen[0][1]["model"] == "m"


def test_a_time_out(gpt2, stub, monkeypatch):
    stub.script = [(None, "")]
    monkeypatch.setattr(endpoint, "TIMEOUT", 0.05)
    with pytest.raises(TimeoutError, match="did not answer in time"):
        suggest(gpt2, stub.url, llm_model="m")


def test_a_client_of_the_users_own_and_a_server_that_has_gone(gpt2, stub):
    from openai import OpenAI

    stub.script, client = [(200, '{"data": [{"id": "a"}, {"id": "b"}]}')], OpenAI(base_url=stub.url, api_key="mine")
    with pytest.raises(ValueError, match="offers a, b. Name one with llm_model"):
        suggest(gpt2, client)
    assert stub.seen[0][0] == "Bearer mine"
    stub.shutdown()
    stub.socket.close()
    with pytest.raises(ConnectionError, match="cannot be reached"):
        suggest(gpt2, client.with_options(max_retries=0))


def test_openais_key_is_not_sent_to_another_server(gpt2, stub, monkeypatch):
    monkeypatch.delenv("MINDCRAFT_LLM_KEY")
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    stub.script = [(400, "{}")]
    with pytest.raises(ConnectionError, match="answered 400"):
        suggest(gpt2, stub.url, llm_model="m")
    assert KEY not in stub.seen[0][0]


def test_nor_are_its_organisation_and_headers(gpt2, stub, monkeypatch):
    for name in ("OPENAI_ORG_ID", "OPENAI_PROJECT_ID", "OPENAI_ADMIN_KEY"):
        monkeypatch.setenv(name, "private")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Team: private\nauthorization: Bearer private")
    stub.script = [completion("rich"), completion("rich/poor")]
    assert suggest(gpt2, stub.url, n=1, llm_model="m") == ["rich/poor"]
    assert "private" not in str(stub.headers) and stub.headers.get_all("Authorization") == [f"Bearer {KEY}"]


def test_the_last_item_of_a_reply_that_was_cut_off_is_not_used(gpt2, stub):
    stub.script = [completion("rich, farmer"), completion("rich/poor, farmer/kin", "length"), completion("farmer/king")]
    assert suggest(gpt2, stub.url, llm_model="m") == ["rich/poor", "farmer/king"]
    assert [body["max_tokens"] for _, body in stub.seen] == [512, 512, 8192]


def test_a_reasoning_model(gpt2, stub):
    stub.script = [
        (400, "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead."),
        (400, "Unsupported value: 'temperature' does not support 0 with this model."),
        completion(None, "length"),
        completion("<think>Perhaps farmer, Monday, or", "length"),
        completion([{"type": "thinking", "thinking": "farmer"}, {"type": "text", "text": "rich"}]),
        completion("rich/poor"),
    ]
    assert suggest(gpt2, stub.url, n=1, llm_model="m") == ["rich/poor"]
    settings = [{key: body[key] for key in body.keys() - {"model", "messages"}} for _, body in stub.seen[2:]]
    assert settings == [{"max_completion_tokens": 512}, {"max_completion_tokens": 8192}, {}, {}]


def test_credentials_in_the_url_are_refused_unprinted(gpt2, stub):
    for url in (stub.url.replace("//", f"//me:{KEY}@"), f"{stub.url}?key={KEY}", KEY):
        with pytest.raises(ValueError, match="URL") as raised:
            suggest(gpt2, url)
        assert KEY not in str(raised.value) and not stub.seen
