"""Images and sound in requests to a server on loopback."""

import base64
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from multimodal import asking, audio, image, image_file, picture, sound, sound_file
from serving import running

from gemma3n.serve import media_lane

MAX_TEXT = 5000


def encoded(data):
    return base64.b64encode(data).decode()


PICTURE = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{encoded(image_file(picture()))}"}}
CLIP = {"type": "input_audio", "input_audio": {"data": encoded(sound_file(sound())), "format": "wav"}}


@pytest.fixture
def post(lm):
    options = {"max_tokens": 4, "temperature": 0, "ignore_eos": True, "logprobs": True}
    with running(lm, max_body=MAX_TEXT, max_body_with_media=10**6) as server:
        yield lambda messages: server.post("/v1/chat/completions", {"messages": messages} | options)


def test_inline_media_give_what_python_gives(post, seeing):
    status, body = post(asking(PICTURE, CLIP, "What?"))
    messages = asking(image(picture()), audio((sound(), 16_000)), "What?")
    expected = seeing.chat(messages, max_tokens=4, temperature=0, ignore_eos=True)
    assert status == 200 and body["usage"]["prompt_tokens"] == expected.prompt_tokens
    assert [each["logprob"] for each in body["choices"][0]["logprobs"]["content"]] == expected.logprobs


def test_no_path_is_opened_and_no_url_fetched(post, tmp_path):
    picture().save(path := tmp_path / "private.png")
    parts = [
        image(str(path)),
        {"type": "image", "path": str(path)},
        image({"path": str(path)}),
        audio([[0.0] * 600, 8000]),
    ]
    parts += [
        {"type": "image_url", "image_url": {"url": url}} for url in (str(path), path.as_uri(), "https://a.invalid/b")
    ]
    for part in parts:
        status, body = post(asking(part))
        assert status == 400 and "must be inline" in body["error"]["message"]
    status, body = post(asking({"type": "input_audio", "input_audio": {"data": str(path)}}))
    assert status == 400 and "the audio in message 0 is" in body["error"]["message"]


def test_only_media_may_pass_the_limit_on_text(post):
    for parts in (["a" * MAX_TEXT], [CLIP, "a" * MAX_TEXT], [PICTURE] * 5):
        assert post(asking(*parts))[0] == 413


def test_a_running_tower_holds_up_only_other_media(post, lm, monkeypatch):
    monkeypatch.setattr(media_lane, "MAX_WAITING", 1)
    has_started, may_end = threading.Event(), threading.Event()
    layer = lm.tower("audio").audio_tower.conformer[0]
    layer.register_forward_pre_hook(lambda *_: has_started.set() or (may_end.wait(60) and None))
    with ThreadPoolExecutor() as pool:
        audio_reply = pool.submit(post, asking(CLIP))
        try:
            assert has_started.wait(60) and post(asking("Hi"))[0] == 200 and post(asking(CLIP))[0] == 429
            assert not audio_reply.done()
        finally:
            may_end.set()
        assert audio_reply.result()[0] == 200
