"""Who may call the server, by the headers that browsers and proxies send."""

import http.client
import json
from contextlib import closing

import pytest
from serving import running

import gemma3n

ROUTES = [
    ("GET", "/"),
    ("GET", "/page/chat.js"),
    ("GET", "/health"),
    ("GET", "/metrics"),
    ("GET", "/v1/models"),
    ("POST", "/tokenize"),
    ("POST", "/v1/completions"),
]
BODIES = {"/tokenize": {"content": "a"}, "/v1/completions": {"prompt": "a", "max_tokens": 1}}
PROXY = {"X-Forwarded-For": "192.0.2.1", "X-Forwarded-Proto": "https"}
PUBLIC = "https://llm.example"

SERVED = {
    "a program": {},
    "curl's form type": {"Content-Type": "application/x-www-form-urlencoded"},
    "our page": {"Origin": "http://127.0.0.1:PORT", "Sec-Fetch-Site": "same-origin"},
    "our page in an old browser": {"Host": "LocalHost:PORT", "Origin": "http://localhost:PORT"},
    "our page over IPv6": {"Host": "[::1]:PORT", "Origin": "http://[::1]:PORT"},
    "our page through a tunnel": {"Host": "localhost:9", "Origin": "http://localhost:9"},
    "a container": {"Host": "host.docker.internal:PORT"},
    "a service's name": {"Host": "gemma_1:PORT"},
    "this machine's name": {"Host": "gpu.lab.example:PORT"},
    "an extension": {"Origin": "chrome-extension://abcdef", "Sec-Fetch-Site": "none"},
    "an allowed site": {"Origin": "https://app.example", "Sec-Fetch-Site": "cross-site"},
    "a program, Host kept": {"Host": "llm.example"},
    "a browser under TLS, Host kept": {"Host": "llm.example", "Accept-Language": "en", "Sec-Fetch-Mode": "cors"},
    "our page, Host kept": {"Host": "llm.example", "Origin": PUBLIC} | PROXY,
    "our page, Host kept with its port": {"Host": "llm.example:443", "Origin": PUBLIC},
    "our page, Host rewritten": {"Origin": PUBLIC, "Sec-Fetch-Site": "same-origin"},
    "our page, X-Forwarded-Host": {"Origin": PUBLIC, "X-Forwarded-Host": "llm.example"} | PROXY,
    "our page, Forwarded": {"Origin": PUBLIC, "Forwarded": 'for=192.0.2.1;host="llm.example";proto=https'},
}
REFUSED = {
    "another site": {"Origin": "https://other.example"},
    "without a preflight": {"Origin": "https://other.example", "Content-Type": "text/plain"},
    "a sandboxed frame": {"Origin": "null"},
    "another local port": {"Origin": "http://127.0.0.1:9"},
    "a name that begins like ours": {"Origin": "http://127.0.0.1.other.example:PORT"},
    "an image or a script": {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "script"},
    "a frame": {"Sec-Fetch-Site": "same-site", "Sec-Fetch-Dest": "iframe"},
    "rebound": {"Host": "other.example:PORT", "Origin": "http://other.example:PORT"},
    "rebound, without an Origin": {"Host": "localhost.other.example.:PORT"},
    "rebound, posing as a proxy": {"Host": "other.example:PORT", "X-Forwarded-Host": "localhost:PORT"} | PROXY,
    "rebound, through a tunnel": {"Host": "other.example:9", "Origin": "http://other.example:9"} | PROXY,
    "rebound, through a tunnel, without an Origin": {"Host": "other.example:9", "Accept-Language": "en"} | PROXY,
    "rebound, with a guessed key": {"Host": "other.example:PORT", "Authorization": "Bearer "},
    "another site through a proxy": {"Host": "llm.example", "Origin": "https://other.example"} | PROXY,
    "a Host that is no address": {"Host": "localhost:PORT@other.example"},
}


@pytest.fixture(scope="module")
def server():
    with running(gemma3n.load("demo"), origins=("https://app.example",), host_names=("GPU.lab.example",)) as server:
        yield server


def call(server, method, path, headers):
    headers = {name: value.replace("PORT", str(server.port)) for name, value in headers.items()}
    with closing(http.client.HTTPConnection("127.0.0.1", server.port, timeout=60)) as connection:
        connection.request(method, path, json.dumps(BODIES[path]) if method == "POST" else None, headers)
        response = connection.getresponse()
        return response.status, response.read().decode()


@pytest.mark.parametrize("caller", SERVED)
def test_the_users_own_callers_are_served(server, caller):
    assert {call(server, *route, SERVED[caller])[0] for route in ROUTES} == {200}


@pytest.mark.parametrize("caller", REFUSED)
def test_other_sites_are_refused_on_every_route(server, caller):
    routes = [*ROUTES, ("OPTIONS", "/v1/completions"), ("GET", "/missing")]
    assert {call(server, *route, REFUSED[caller])[0] for route in routes} == {403}


def test_a_link_opens_only_the_page(server):
    link = {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Mode": "navigate", "Sec-Fetch-Dest": "document"}
    assert call(server, "GET", "/", link)[0] == 200
    assert call(server, "GET", "/metrics", link)[0] == 403


def test_the_flag_that_a_refusal_names_lets_the_caller_in(server):
    plain_proxy = {"Host": "llm.example:8080", "Origin": "http://llm.example:8080"}
    message = json.loads(call(server, "POST", "/tokenize", plain_proxy)[1])["error"]["message"]
    with running(gemma3n.load("demo"), origins=(message.partition("--cors ")[2],)) as allowing:
        assert call(allowing, "POST", "/tokenize", plain_proxy)[0] == 200


def test_a_client_with_the_key_may_use_any_name():
    alias = {"Host": "alias.example:PORT"}
    with running(gemma3n.load("demo"), api_key="sesame") as server:
        assert call(server, "GET", "/v1/models", alias | {"Authorization": "Bearer sesame"})[0] == 200
        assert call(server, "GET", "/health", alias)[0] == 403
