"""`atprompt attributes` against a mock endpoint on loopback."""

import json
import re
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

KEY, WORDS = "sk-a-secret-key", ["color", "shape", "size", "texture", "habitat"]


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Answers well, after first committing each fault in `faults`."""
    monkeypatch.setenv("ATPROMPT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.chdir(tmp_path)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            assert self.headers["Authorization"] == f"Bearer {KEY}"
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            question = request["messages"][0]["content"]
            mock.questions.append(question)
            fault = mock.faults.pop(0) if mock.faults else None
            if mock.rejects_schema and "response_format" in request:
                fault = 400
            reply = {"attributes": WORDS[: int(found[1])]} if (found := re.search(r"Name (\d+)", question)) else {}
            reply = reply or {"reasoning": KEY, "descriptions": ["A thing."] * question.count("\n- ")}
            text = f"```json\n{json.dumps(reply)}\n```"
            message = {
                "malformed": {"content": "Sure! {oops"},
                "short": {"content": '{"descriptions": []}'},
                "empty": {"content": None},
                "refusal": {"content": None, "refusal": "I cannot help with that."},
                "thinks": {"content": f'<think>Perhaps {{"attributes": ["wrong"]}}?</think>\n{text}'},
                "only thinks": {"content": f"<think>Perhaps {text}"},
                "thinks apart": {"content": "", "reasoning_content": "Perhaps"},
            }.get(fault, {"content": text})
            ending = {"truncated": "length", "thinks apart": "length", "filtered": "content_filter"}.get(fault, "stop")
            body = {"choices": [{"message": message, "finish_reason": ending}]}
            if fault == "quota":
                fault, body = 429, {"error": {"message": "You exceeded it", "code": "insufficient_quota"}}
            elif isinstance(fault, int):
                body = {"error": {"message": f"no: {KEY}"}}
            if fault == "slow":
                return time.sleep(0.4)
            self.send_response(fault if isinstance(fault, int) else 200)
            self.send_header("Content-Type", "text/html" if fault == "page" else "application/json")
            self.send_header("retry-after-ms", "1")
            self.end_headers()
            self.wfile.write(b"<html>" if fault == "page" else json.dumps(body).encode())

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as mock:
        mock.questions, mock.faults, mock.rejects_schema = [], [], False
        mock.flags = ["--base-url", f"http://127.0.0.1:{mock.server_port}/v1", "--model", "mock"]
        threading.Thread(target=mock.serve_forever, args=[0.01], daemon=True).start()
        yield mock
        mock.shutdown()


def test_base_names_alone_are_sent_once_and_the_key_is_kept_nowhere(cli, server, data, tmp_path):
    for _ in range(2):
        assert (
            cli("attributes", "--dataset", "eurosat", "--root", data, *server.flags, "-n", 3) == "color, shape, size\n"
        )
    assert len(server.questions) == 2
    assert "- sea or lake" in server.questions[0] and not any("River" in question for question in server.questions)
    assert len(json.loads((tmp_path / "attributes.json").read_text())["transcript"]) == 2
    assert not any(KEY in file.read_text() for file in tmp_path.rglob("*.json"))


def test_a_thousand_classes_go_in_batches(cli, server, tmp_path):
    (tmp_path / "names.txt").write_text("\n".join(f"class {i}" for i in range(1000)))
    assert cli("attributes", "--classes-file", "names.txt", *server.flags).split(", ")[0] == "color"
    assert len(server.questions) == 50 + 10 + 1 and max(q.count("\n- ") for q in server.questions) == 100


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("slow", "Raise --timeout"),
        (429, "rate limit"),
        (500, "server is running"),
        ("truncated", "cut off"),
        ("malformed", "not the JSON"),
        ("empty", "not the JSON"),
        ("page", "Check --base-url"),
        ("quota", "Add credit"),
        ("only thinks", "thinking off"),
        ("thinks apart", "thinking off"),
        ("short", "exactly 2 texts"),
    ],
)
def test_faults_get_bounded_retries_and_then_an_error(cli, server, fault, message):
    command = ["attributes", "--classes", "cat", "dog", *server.flags, "--timeout", 0.3 if fault == "slow" else 60]
    server.faults += [fault] * 4
    assert KEY not in cli(*command, fails=message)
    assert len(server.questions) == 3
    assert "color" in cli(*command[:-1], 60)


@pytest.mark.parametrize(
    ("fault", "message", "requests"),
    [
        ("refusal", "refused: I cannot help with that. Reword", 1),
        ("filtered", "content filter", 1),
        (402, "Add credit", 1),
        (400, "without a JSON schema too", 2),
    ],
)
def test_what_asking_again_cannot_mend_ends_at_once(cli, server, fault, message, requests):
    server.faults += [fault] * 4
    cli("attributes", "--classes", "cat", "dog", *server.flags, fails=message)
    assert len(server.questions) == requests


def test_thoughts_before_the_answer_are_skipped(cli, server):
    server.faults += ["thinks"] * 2
    assert cli("attributes", "--classes", "cat", "dog", *server.flags, "-n", 1) == "color\n"
    assert len(server.questions) == 2


def test_a_server_that_rejects_the_schema_is_asked_without_it_from_then_on(cli, server):
    server.rejects_schema = True
    assert cli("attributes", "--classes", "cat", "dog", *server.flags, "-n", 1) == "color\n"
    assert len(server.questions) == 3


def test_a_client_that_cannot_start_is_not_blamed_on_the_model(cli, server, monkeypatch):
    def outdated(**options):
        raise TypeError("Client.__init__() got an unexpected keyword argument 'proxies'")

    monkeypatch.setattr("openai.OpenAI", outdated)
    cli("attributes", "--classes", "cat", "dog", *server.flags, fails="pip install -U openai")


def test_a_query_names_the_extra_that_it_needs(cli, server, monkeypatch):
    monkeypatch.setitem(sys.modules, "openai", None)
    cli("attributes", "--classes", "cat", "dog", *server.flags, fails="pip install '.[llm]'")


def test_nothing_is_sent_unasked(cli, server, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", server.flags[1])
    assert cli("attributes", "--dataset", "eurosat") == "habitat, foliage, infrastructure, terrain, watercourse\n"
    assert len(cli("attributes").split(", ")) == 5
    cli("attributes", "--classes", "cat", fails="need a language model")
    cli("attributes", "--classes", "cat", "--model", "mock", fails="both --base-url and --model")
    assert not server.questions


def test_pool_search_and_training_in_one_command(cli, server, data, mini, tmp_path):
    cli(
        "search",
        "eurosat",
        *server.flags,
        "-n",
        2,
        "--train",
        "ATPDePT",
        "--root",
        data,
        "--backbone",
        mini,
        "OPTIM.MAX_EPOCH",
        1,
    )
    (results,) = tmp_path.glob("output/base2new/test_new/**/results.json")
    assert set(json.loads(results.read_text())["attributes"]) <= {"color", "shape"}


def test_a_mistyped_address_or_key_is_named(cli, server, monkeypatch):
    ask = ["attributes", "--classes", "cat", "dog", *server.flags]
    cli(*ask, "--base-url", "http://127.0.0.1:PORT/v1", fails="--base-url must look like")
    monkeypatch.setenv("OPENAI_API_KEY", f"“{KEY}”")
    cli(*ask, fails="curly quotes")
    assert not server.questions
