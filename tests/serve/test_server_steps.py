"""The server in this process, with a model that takes a step only when the test lets it."""

import http.client
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace

import pytest
import torch
import uvicorn

import gemma3n
from gemma3n.engine.executor import Executor
from gemma3n.scheduling import scheduler
from gemma3n.serve import Served, jobs
from gemma3n.serve.app import Settings, create_app
from gemma3n.serve.listening import listen

MAX_QUEUE, POISON = 4, 333
LONG = {"prompt": [9] * 700, "max_tokens": 200, "ignore_eos": True}  # three steps of prefill


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@pytest.fixture
def stepped(monkeypatch):
    lm, gate = gemma3n.load("demo", capacity=1000), threading.Semaphore(0)
    state = SimpleNamespace(lm=lm, scheduler=lm.runtime.engine().scheduler, allow=gate.release, started=0)
    executor, run = lm.runtime.engine().executor, Executor.run

    def gated(self, plan, *args):
        if self is executor and plan.work:
            state.started += 1
            assert gate.acquire(timeout=60)
        return run(self, plan, *args)

    def post(body, route="completions"):
        connection = http.client.HTTPConnection("127.0.0.1", listener.getsockname()[1], timeout=60)
        connection.request("POST", f"/v1/{route}", json.dumps(body))
        return connection

    monkeypatch.setattr(Executor, "run", gated)
    served, state.post = Served("demo", lm.runtime), post
    app = create_app(served, Settings(None, 10**6, MAX_QUEUE, "mean"))
    state.worker = app.state.worker
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, timeout_graceful_shutdown=1))
    with listen("127.0.0.1", 0) as listener, ThreadPoolExecutor() as pool:
        pool.submit(server.run, [listener])
        yield state
        server.should_exit = True
        gate.release(10**4)


def answer(connection):
    with closing(connection):
        response = connection.getresponse()
        return response.status, response.read().decode()


def assert_only_prefixes_remain(stepped):
    idle = stepped.scheduler
    until(lambda: not idle.running and not idle.waiting)
    stepped.lm.clear_cache()  # which waits for the step that is retiring the last request
    usage = idle.cache.usage()
    assert usage.full.pages == usage.sliding.pages == 0


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("steps", [0, 5], ids=["prefill", "decode"])
def test_work_stops_within_a_step_of_the_client_leaving(stepped, steps, stream):
    connection = stepped.post(LONG | {"stream": stream})
    for _ in range(steps):
        stepped.allow()
    until(lambda: stepped.started == steps + 1)
    (request,) = stepped.scheduler.running
    connection.close()
    until(lambda: request.cancelled)
    stepped.allow(100)
    assert_only_prefixes_remain(stepped)
    assert stepped.started == steps + 1 and bool(request.result.tokens) == bool(steps)


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_the_queue_costs_nothing(stepped, stream):
    first = stepped.post(LONG | {"max_tokens": 10})
    until(lambda: stepped.started == 1)
    second = stepped.post(LONG | {"prompt": [8] * 700, "stream": stream})  # the cache has no room for both
    until(lambda: stepped.worker._taken == 2)
    stepped.allow(4)
    until(lambda: stepped.started == 5)
    (request,) = stepped.scheduler.waiting
    second.close()
    until(lambda: request.cancelled)
    stepped.allow(100)
    assert answer(first)[0] == 200 and not request.sequence.started and stepped.started == 12
    assert_only_prefixes_remain(stepped)


def test_a_full_queue_is_a_429_without_waiting_for_a_step(stepped):
    held = stepped.post({"prompt": "A", "n": MAX_QUEUE - 1})
    until(lambda: stepped.started)
    status, body = answer(stepped.post({"prompt": "B", "n": 2}))
    assert status == 429 and json.loads(body)["error"]["type"] == "rate_limit_error"
    stepped.allow(1000)
    assert answer(held)[0] == answer(stepped.post({"prompt": "B", "n": MAX_QUEUE}))[0] == 200


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("fault", ["exception", "nan"])
def test_one_requests_fault_never_touches_another(stepped, fault, stream):
    def poisoned(module, args, out):
        if fault == "exception" and POISON in args[0]:
            raise ZeroDivisionError("a secret of the server's")
        return torch.where(args[0][..., None] == POISON, torch.nan, out)

    sound = [{"prompt": [2, token, 40], "max_tokens": 12, "temperature": 0} for token in (50, 60, 70)]
    expected = [gemma3n.load("demo").generate(**asked).text for asked in sound]
    stepped.lm.model.embed_tokens.register_forward_hook(poisoned)
    connections = [stepped.post(sound[0])]
    until(lambda: stepped.started)
    connections += map(stepped.post, [sound[1], {"prompt": [2, POISON], "stream": stream}, sound[2]])
    until(lambda: stepped.worker._taken == 4)
    stepped.allow(1000)
    answers = list(map(answer, connections))
    status, body = answers.pop(2)
    assert [json.loads(body)["choices"][0]["text"] for _, body in answers] == expected
    error = json.loads(body.removeprefix("data: "))["error"]
    assert status == (200 if stream else 500) and error["type"] == "server_error" and "secret" not in body
    assert ("NaN" in error["message"]) == (fault == "nan")
    assert_only_prefixes_remain(stepped)


def test_a_request_with_many_samples_leaves_room_for_others(stepped, monkeypatch):
    monkeypatch.setattr(jobs, "_MAX_SHARE", 1)
    monkeypatch.setattr(scheduler, "MAX_RUNNING", 2)
    greedy = stepped.post({"prompt": "A", "n": 3, "max_tokens": 30, "ignore_eos": True})
    until(lambda: stepped.started)
    modest = stepped.post({"prompt": "B", "max_tokens": 2})
    until(lambda: stepped.worker._taken == 4)
    stepped.allow(4)
    assert answer(modest)[0] == 200
    stepped.allow(1000)
    assert json.loads(answer(greedy)[1])["usage"]["completion_tokens"] == 90


def test_a_short_embedding_passes_a_long_one(stepped):
    pacing = stepped.post(LONG | {"prompt": [9]})  # each of its steps lets one of embedding through
    until(lambda: stepped.started)
    long = stepped.post({"input": [[9] * 250] * 8, "own_ids": True}, "embeddings")
    until(lambda: stepped.worker._taken == 2)
    short = stepped.post({"input": "hi"}, "embeddings")
    until(lambda: stepped.worker._taken == 3)
    stepped.allow(3)
    assert answer(short)[0] == 200
    until(lambda: stepped.worker._taken == 2)  # it gives its place back after its answer; no step runs meanwhile
    stepped.allow(1000)
    assert answer(long)[0] == answer(pacing)[0] == 200
