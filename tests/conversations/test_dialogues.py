"""Live conversations: scripted and simulated users, environments, and what each costs."""

import json
import re
import signal
import time
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path

import openai
import pytest

import evalpipe as ep
from benchmarks.provider import Answer, completion, refusal

SCRIPT = {"turns": "turns"}
ROWS = [{"turns": ["one", "two", "three"], "expected": "THREE"}]
PRICE = {"input": 1, "output": 1}


def output_of(run_fn, rows=ROWS, conversation=SCRIPT, **settings):
    result = ep.evaluate(rows, ["exact_match"], run_fn, conversation=conversation, **settings)
    assert result.is_complete, result.summary["errors"]
    return result.rows["output"][0]


def said(message, done=False):
    return json.dumps({"message": message, "done": done})


def customer(request, last=3):
    turn = sum(message["role"] == "assistant" for message in request.json["messages"]) + 1
    return said(f"wish {turn}", turn == last)


def is_users(request):
    return request.json["model"] == "user"


async def shout_async(input):
    return input.upper()


def shout_stream(input):
    yield from input.upper()


async def shout_async_stream(input):
    for letter in input.upper():
        yield letter


@pytest.mark.parametrize(
    "agent",
    [
        lambda question: question.upper(),
        lambda message, session: message.upper(),
        lambda messages: {"role": "assistant", "content": messages[-1]["content"].upper()},
        lambda input, messages=None: [*messages, {"role": "assistant", "content": input.upper()}],
        lambda input: [
            {"type": "human", "content": input},
            {"type": "ai", "content": input.upper()},
        ],
        shout_async,
        shout_stream,
        shout_async_stream,
    ],
)
@pytest.mark.parametrize("n_jobs", [1, 4])
def test_every_form_of_agent_gives_the_same_conversation(agent, n_jobs):
    pairs = [(("user", text), ("assistant", text.upper())) for text in ROWS[0]["turns"]]
    assert output_of(agent, n_jobs=n_jobs) == {
        "messages": [{"role": role, "content": text} for pair in pairs for role, text in pair],
        "reply": "THREE",
        "tool_calls": [],
        "turns": 3,
        "ended": "script",
        "state": None,
    }


def test_each_trial_has_its_own_session_and_environment():
    sessions, log = [], []

    class Notes(list):
        def state(self):
            return self

    @contextmanager
    def notes(start):
        log.append("open")
        yield (own := Notes([start]))
        own.clear()
        log.append("close")

    def agent(input, session, environment, name):
        sessions.append(session)
        environment.append(f"{name} {input}")
        return "ok"

    rows = [{"turns": ["a", "b"], "name": "n", "start": 0, "expected_state": [0, "n a", "n b"]}]
    for _ in range(2):
        result = ep.evaluate(
            rows, ["state_match"], agent, conversation=SCRIPT, environment=notes, n_trials=3
        )
        assert result.metrics["state_match"]["mean"] == 1
    assert (len(sessions), len(set(sessions)), log.count("close")) == (12, 6, 6)


@pytest.mark.parametrize("agent", [lambda input, environment: environment, shout_async])
def test_an_async_environment_serves_any_agent(agent):
    log = []

    @asynccontextmanager
    async def place():
        yield "THREE"
        log.append("closed")

    assert (output_of(agent, environment=place)["reply"], log) == ("THREE", ["closed"])


def test_an_environment_alone_makes_the_input_one_turn():
    class Place:
        def state(self):
            return {"a": 1}

    found = output_of(str.upper, [{"input": "x", "expected": "X"}], None, environment=Place)
    assert (found["reply"], found["turns"], found["state"]) == ("X", 1, {"a": 1})


@pytest.mark.parametrize("silence", [{"content": None}, {}])
def test_the_simulator_sees_no_tools_and_is_paid_for_apart(server, silence):
    server.script = lambda request: customer(request) if is_users(request) else "done"
    server.behaviour.latency = 0.1

    def agent(input):
        call = {"id": "c", "type": "function", "function": {"name": "look", "arguments": "{}"}}
        return [
            {"role": "assistant", **silence, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "c", "content": "SECRET RESULT"},
            {"role": "assistant", "content": f"about {input}"},
        ]

    result = ep.evaluate(
        [{"goal": "a refund", "expected": "about wish 3"}],
        ["exact_match"],
        agent,
        conversation={"user": "You want {goal}.", "model": server.model("user", price=PRICE)},
    )
    (output,), stages = result.rows["output"], result.summary["stages"]
    assert (output["turns"], output["ended"], len(output["tool_calls"])) == (3, "user", 3)
    assert result.metrics["exact_match"]["mean"] == 1
    last = server.requests[-1].prompt
    assert "You want a refund." in last and "about wish 2" in last and "SECRET" not in last
    assert (stages["target"]["tokens"], stages["user"]["tokens"]) == (0, 360)
    assert stages["target"]["latency"] < 0.1 < 0.29 < stages["user"]["latency"]
    assert result.summary["cost"] == result.summary["spent"] == pytest.approx(360e-6)


def test_a_conversation_at_max_turns_is_scored_and_counted(project, server):
    server.script = lambda request: customer(request, 2 if "short" in request.prompt else 99)
    project.spec(
        dataset=[{"goal": "short"}, {"goal": "long"}],
        target="string:capwords",
        judge=server.model("user"),
        conversation={"user": "{goal}", "max_turns": 4},
        evaluators={"contains": {"params": {"expected": "Wish"}}},
    )
    finished = project.run()
    ended = {"user": 1, "script": 0, "max_turns": 1, "error": 0}
    assert finished.run["conversations"] == {"ended": ended, "turns": 3}
    assert (finished.metrics["contains"]["scored"], len(server.requests)) == (2, 6)
    assert "1 ended by the user, 1 reached max_turns" in " ".join(
        project.cli("show", "spec").out.split()
    )


AGENT = """
    import os
    import evalpipe as ep

    def reply(messages):
        if os.environ.get("BREAK") and len(messages) == 17:
            raise KeyError("slip")
        return ep.Model("app").chat(messages)
"""


def test_a_conversation_that_failed_at_turn_nine_pays_only_from_there(project, server):
    server.script = lambda request: customer(request, 10) if is_users(request) else None
    project.write("app.py", AGENT)
    polite = {"use": "criteria", "each": "turn", "params": {"criteria": "polite"}}
    project.spec(
        dataset=[{"goal": "g"}],
        models={name: server.model(name) for name in ("app", "user", "grader")},
        judge="grader",
        target="app:reply",
        conversation={"user": "{goal}", "model": "user"},
        evaluators={"polite": polite},
    )

    def sent():
        models = [request.json["model"] for request in server.take()]
        return [models.count(name) for name in ("user", "app", "grader")]

    failed = project.run(code=3, env={"BREAK": "1"})
    assert (sent(), failed.run["errors"][0]["error"]) == ([9, 8, 0], "turn 9: KeyError: 'slip'")
    shown = project.cli("show", "spec").out
    assert re.search(r"9 +user +wish 9\n +target +turn 9: KeyError", shown)
    project.cli("export", "spec", "out.jsonl")
    transcript = json.loads(Path("out.jsonl").read_text())["transcript"]
    assert transcript.endswith("user: wish 9\nfailed: turn 9: KeyError: 'slip'")
    project.run()
    assert sent() == [1, 2, 10]
    project.run()
    assert sent() == [0, 0, 0]
    project.run("evaluators.polite.params.criteria=kind")
    assert sent() == [0, 0, 10]
    project.run("--refresh", "user")
    assert sent() == [10, 0, 0]


@pytest.mark.parametrize("answer", ["I am no JSON", said(""), said("", True), refusal(400)])
def test_a_simulators_failure_is_an_error_of_its_own_stage(server, answer):
    server.script = lambda request: answer
    settings = {"conversation": {"user": "{goal}"}, "judge": server.model("user")}
    rows = [{"goal": "g", "expected": "Wish 3"}]
    calls = ep.builtin("tool_calls_match", forbid=["refund"])
    result = ep.evaluate(rows, ["exact_match", calls], str.title, **settings)
    assert (result.metrics["exact_match"]["scored"], result.is_complete) == (0, False)
    assert "gave only text" not in str(result.summary["notes"])
    (cause,) = result.summary["errors"]
    assert cause["stage"] == "user" and "the simulated user failed at turn 1" in cause["error"]
    assert [result.summary["stages"][name]["errors"] for name in ("target", "user")] == [0, 1]
    server.script = customer
    assert ep.evaluate(rows, ["exact_match"], str.title, **settings).is_complete


@pytest.mark.parametrize("fails", ["start", "state", "close"])
def test_an_environments_failure_is_an_error(fails):
    log = []

    class Place:
        def step(self, name):
            log.append(name)
            if name == fails:
                raise OSError("no database")
            return self

        def __enter__(self):
            return self.step("start")

        def state(self):
            self.step("state")

        def __exit__(self, *_):
            self.step("close")

    result = ep.evaluate(ROWS, ["exact_match"], str.upper, conversation=SCRIPT, environment=Place)
    assert result.metrics["exact_match"]["scored"] == 0
    assert re.fullmatch(f"the environment.*{fails}.*no database", result.rows["target_error"][0])
    assert log == (["start"] if fails == "start" else ["start", "state", "close"])


HANGING = """
    import asyncio, contextlib, pathlib, time, uuid

    @contextlib.contextmanager
    def place():
        (file := pathlib.Path(f"open-{uuid.uuid4()}")).touch()
        yield
        time.sleep(0.5)
        file.rename(f"closed-{file}")

    def blocking(input):
        time.sleep(100 if input == "three" else 0.6)
        return input

    async def waiting(input):
        await asyncio.sleep(100 if input == "three" else 0.6)
        return input
"""
WAYS = [
    ("blocking", {}),
    ("blocking", {"n_jobs": 1}),
    ("waiting", {}),
    ("waiting", {"n_jobs": 1}),
    ("blocking", {"backend": "loky", "n_jobs": 1}),
]


def hanging_spec(project, function, execution):
    project.write("app.py", HANGING)
    target = {"run_fn": f"app:{function}", "environment": "app:place"}
    keys = {"conversation": SCRIPT, "evaluators": ["exact_match"], "execution": execution}
    project.spec(dataset=ROWS, target=target, **keys)


@pytest.mark.parametrize(("function", "execution"), WAYS)
def test_a_timeout_closes_the_environment(project, function, execution):
    hanging_spec(project, function, execution | {"timeout": 1})
    error = project.run(code=3).run["errors"][0]["error"]
    assert error.startswith("timeout" if "backend" in execution else "turn 3: timeout")
    assert (list(Path().glob("open-*")), len(list(Path().glob("closed-*")))) == ([], 1)


@pytest.mark.parametrize(("function", "execution"), WAYS)
def test_ctrl_c_closes_the_environment(project, function, execution):
    hanging_spec(project, function, execution)
    process = project.start("run", "spec.yaml")
    while not list(Path().glob("open-*")):
        assert process.poll() is None
        time.sleep(0.02)
    process.send_signal(signal.SIGINT)
    process.communicate(timeout=20)
    assert process.returncode == 130
    assert (list(Path().glob("open-*")), len(list(Path().glob("closed-*")))) == ([], 1)


def test_a_prompt_is_sent_the_turns_so_far_and_its_tools_are_run(server):
    class Shop:
        def __init__(self):
            self.cancelled = []

        def cancel(self, order):
            self.cancelled.append(order)
            return {"ok": True}

        def state(self):
            return self.cancelled

    def script(request):
        if request.json["messages"][-1]["content"] != "Q: two":
            return "fine"
        calls = [
            {
                "id": name,
                "type": "function",
                "function": {"name": name, "arguments": '{"order": 7}'},
            }
            for name in ("cancel", "state")
        ]
        return Answer(completion("One moment.", "tool_calls", tool_calls=calls))

    server.script = script
    settings = {"system": "Help.", "prompt": "Q: {input}", "tools": [{"name": "cancel"}]}
    output = output_of(None, model=server.model(), environment=Shop, **settings)
    assert (output["state"], output["tool_calls"][0]) == (
        [7],
        {"name": "cancel", "arguments": {"order": 7}},
    )
    assert [message["content"] for message in server.requests[-1].json["messages"]] == [
        *("Help.", "one", "fine", "two", "One moment.", '{"ok": true}'),
        *("Error: there is no tool state.", "fine", "Q: three"),
    ]
    server.take()
    assert output_of(None, model=server.model(), environment=Shop, **settings) == output
    assert not server.requests


def test_a_service_gets_the_session_and_the_messages(server):
    server.script = lambda request: Answer({"text": request.json["all"][-1]["content"].upper()})
    http = {"url": server.url + "/{session}", "body": {"all": "{messages}"}, "output": "text"}
    assert output_of(None, http=http, n_trials=2)["reply"] == "THREE"
    assert len({request.path for request in server.requests}) == 2
    assert sorted(len(request.json["all"]) for request in server.requests) == [1, 1, 3, 3, 5, 5]


@pytest.mark.parametrize("method", ["POST", "PUT"])
@pytest.mark.parametrize(
    ("failure", "sent"), [(refusal(503), 1), (Answer((None,)), 1), (refusal(429), 2)]
)
def test_a_turn_that_may_have_arrived_is_not_sent_again(server, method, failure, sent):
    failures = [failure]
    server.script = lambda r: failures.pop() if failures and b"two" in r.body else Answer(b"ok")
    http = {"url": server.url, "method": method}
    if failure.body == (None,):
        failure.headers["content-type"] = "application/json"
    result = ep.evaluate(ROWS, ["exact_match"], http=http, conversation=SCRIPT)
    assert sum(request.json["input"] == "two" for request in server.requests) == sent
    assert result.is_complete == (sent == 2)


def test_tool_spans_serve_as_the_calls():
    @ep.traces.span(kind="tool")
    def look_up(order):
        return "found"

    def agent(input):
        return look_up(input)

    calls = [{"name": "look_up", "arguments": {"order": text}} for text in ("a", "b")]
    rows = [{"input": "a", "turns": ["a", "b"], "one": calls[:1], "both": calls}]
    for expected, conversation in (("one", None), ("both", SCRIPT)):
        match = ep.builtin("tool_calls_match", inputs={"expected": expected})
        result = ep.evaluate(rows, [match], agent, conversation=conversation)
        assert result.metrics["tool_calls_match"]["mean"] == 1


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"data": [*ROWS, {"turns": ["a", {"role": "usr", "content": "b"}]}]},
            'row 2: message 2.*"usr"',
        ),
        ({"data": [*ROWS, {"turns": ["a", None]}]}, "row 2: message 2 is empty"),
        ({"data": [*ROWS, {"turns": []}]}, "row 2: it has no message from the user"),
        ({"conversation": {"turns": "turn"}}, 'Did you mean "turns"'),
        ({"conversation": {"user": "{expected}"}}, "needs a model"),
        ({"conversation": {"user": "expected"}}, 'write "{expected}"'),
        ({"evaluators": ["state_match"]}, "Set `target.environment`"),
        ({"conversation": {"user": "x", "turns": "turns"}}, "exactly one of user, turns"),
        ({"run_fn": lambda turns: 1 / 0}, "never given what the user says"),
        ({"run_fn": lambda input, environment: 1 / 0}, "`target.environment` is not set"),
        (
            {"evaluators": {"contains": {"inputs": {"output": "output.replay"}}}},
            'Did you mean "reply"',
        ),
    ],
)
def test_a_mistake_is_refused_before_any_turn(changes, message):
    given = {
        "data": ROWS,
        "evaluators": ["contains"],
        "run_fn": lambda input: 1 / 0,
        "conversation": SCRIPT,
    }
    with pytest.raises(ep.UsageError, match=message):
        ep.evaluate(**given | changes)


@pytest.mark.parametrize("conversation", [None, SCRIPT])
def test_the_calls_that_the_model_asked_for_count_if_the_agent_returns_only_text(
    server, conversation
):
    calls = [{"id": "c", "type": "function", "function": {"name": "cancel", "arguments": "{}"}}]
    server.script = lambda request: (
        Answer(completion(None, "tool_calls", tool_calls=calls))
        if request.json["messages"][-1]["role"] == "user"
        else "ok"
    )

    def agent(input):
        client, messages = (
            openai.OpenAI(base_url=server.url, api_key="k"),
            [{"role": "user", "content": input}],
        )
        tools = [{"type": "function", "function": {"name": "cancel"}}]
        while (
            said := client.chat.completions.create(model="m", messages=messages, tools=tools)
            .choices[0]
            .message
        ).tool_calls:
            messages += [said, {"role": "tool", "tool_call_id": "c", "content": "gone"}]
        return said.content

    each = {
        "safe": {"use": "tool_calls_match", "params": {"forbid": ["cancel"]}},
        "right": "tool_calls_match",
    }
    rows = [{"input": "a", "turns": ["a"], "expected": ["cancel"]}]
    result = ep.evaluate(rows, each, agent, conversation=conversation)
    assert [figures["mean"] for figures in result.metrics.values()] == [0, 1]
    assert not conversation or result.rows["output"][0]["messages"][2]["content"] == "gone"
    unseen = ep.evaluate(rows, each, str.upper, conversation=conversation)
    assert "counts as calling no tool" in unseen.summary["notes"][0]


def test_a_row_that_times_out_after_a_request_keeps_its_trace(server):
    def agent(input):
        ep.Model(**server.model()).complete(input)
        time.sleep(2)

    result = ep.evaluate(ROWS, ["contains"], agent, conversation=SCRIPT, timeout=0.3)
    assert result.rows["target_error"][0].startswith("turn 1: timeout")
    assert len(result.rows["trace"][0]["spans"]) == 1


def test_a_reply_of_an_unknown_shape_is_an_error():
    result = ep.evaluate(ROWS, ["contains"], lambda input: {"said": input}, conversation=SCRIPT)
    assert re.match(
        "turn 1: its reply can't be read: a dict with keys said", result.rows["target_error"][0]
    )
