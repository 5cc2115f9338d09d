"""Real clients and a real browser against a server on loopback. The demo is told what to write, within the grammar."""

import json
import re
import shutil

import openai
import pydantic
import pytest
from multimodal import image_file, picture, save_multimodal, sound, sound_file
from serving import running

import gemma3n

pytestmark = pytest.mark.clients
ALICE = '{"name": "Alice", "age": 31}'
HTML = '<img src=x onerror="window.hit=1"><script>window.hit=1</script><b>&amp;</b>'


class Person(pydantic.BaseModel):
    name: str
    age: int


def call(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


@pytest.fixture
def script():
    return []


@pytest.fixture
def server(script, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with running(gemma3n.load("demo"), script, api_key="key") as server:
        yield server


@pytest.fixture
def address(server):
    return {"base_url": f"{server.url}/v1", "api_key": "key"}


@pytest.fixture
def age_of():
    def age_of(name: str) -> int:
        """Looks up an age."""
        age_of.asked.append(name)
        return 31

    age_of.asked = []
    return age_of


def test_openai(address, script):
    script += [call("Person", ALICE), ALICE]
    ask, messages = openai.OpenAI(**address).chat.completions.parse, [{"role": "user", "content": "Alice is 31."}]
    (made,) = (
        ask(model="m", messages=messages, tools=[openai.pydantic_function_tool(Person)]).choices[0].message.tool_calls
    )
    parsed = ask(model="m", messages=messages, response_format=Person).choices[0].message.parsed
    assert made.function.parsed_arguments == parsed == Person(name="Alice", age=31)


@pytest.mark.parametrize("mode", ["TOOLS", "JSON_SCHEMA"])
def test_instructor(address, script, mode):
    import instructor

    script += [call("Person", ALICE) if mode == "TOOLS" else ALICE]
    client = instructor.from_openai(openai.OpenAI(**address), mode=instructor.Mode[mode])
    found = client.chat.completions.create(
        model="m", response_model=Person, messages=[{"role": "user", "content": "Alice is 31."}]
    )
    assert found.model_dump() == json.loads(ALICE) and not script


@pytest.mark.parametrize("interface", ["OpenAIChatModel", "OpenAIResponsesModel"])
def test_pydantic_ai(address, script, age_of, interface):
    from pydantic_ai import Agent
    from pydantic_ai.models import openai as models
    from pydantic_ai.providers.openai import OpenAIProvider

    script += [call("age_of", '{"name": "Alice"}'), call("final_result", ALICE)]
    agent = Agent(
        getattr(models, interface)("m", provider=OpenAIProvider(**address)), output_type=Person, tools=[age_of]
    )
    assert agent.run_sync("How old is Alice?").output == Person(name="Alice", age=31) and age_of.asked == ["Alice"]


@pytest.mark.parametrize("responses", [False, True])
def test_langchain(address, script, age_of, responses):
    from langchain_core.tools import tool
    from langchain_openai import ChatOpenAI, OpenAIEmbeddings

    script += [call("age_of", '{"name": "Alice"}'), "She is 31.", ALICE]
    model, looking_up = ChatOpenAI(model="m", use_responses_api=responses, **address), tool(age_of)
    first, *rest = model.bind_tools([looking_up]).stream("How old is Alice?")
    (made,) = (reply := sum(rest, first)).tool_calls
    assert (
        model.bind_tools([looking_up]).invoke(["How old is Alice?", reply, looking_up.invoke(made)]).text
        == "She is 31."
    )
    assert model.with_structured_output(Person).invoke("Alice is 31.") == Person(name="Alice", age=31)
    assert (
        len(OpenAIEmbeddings(model="m", dimensions=16, check_embedding_ctx_length=False, **address).embed_query("a"))
        == 16
    )


@pytest.fixture
def page():
    from playwright.sync_api import sync_playwright

    flags = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags) as browser,
    ):
        page, errors = browser.new_page(viewport={"width": 340, "height": 640}), []
        page.on("pageerror", lambda error: errors.append(error))
        yield page
    assert not errors


def say(page, text):
    page.keyboard.type(text)
    page.keyboard.press("Enter")


def test_the_page_by_keyboard_on_a_phone(server, script, page):
    from playwright.sync_api import expect

    script += [HTML + "x" * 90, "Again", "y" * 3000]
    requests, turns = [], page.locator("article")
    page.on("request", lambda request: requests.append(request))
    page.goto(server.url)
    expect(page.get_by_label("API key")).to_be_focused()
    say(page, "key")
    expect(page.get_by_label("Message")).to_be_focused()
    expect(page.get_by_role("button", name="Attach")).to_be_hidden()
    page.get_by_text("Settings").press("Enter")
    page.get_by_label("System prompt").fill("Be brief.")
    page.get_by_label("Temperature").fill("0.5")
    page.get_by_label("Colour tokens").press("Space")
    page.get_by_label("Message").focus()
    say(page, HTML)
    for _ in range(2):
        expect(turns).to_have_text([HTML, HTML + "x" * 90], timeout=60_000)
        expect(page.get_by_role("button", name="Send")).to_be_visible()
        assert page.evaluate("[window.hit, document.querySelector('main :is(img, script, b)')]") == [None, None]
        assert page.evaluate("document.documentElement.scrollWidth") <= 340
        expect(page.locator("article span").first).to_have_css("background-color", re.compile("255, 90, 0"))
        page.reload()
    page.get_by_role("button", name="Regenerate").press("Enter")
    expect(turns).to_have_text([HTML, "Again"])
    expect(page.get_by_role("button", name="Send")).to_be_visible()
    sent = requests[-1].post_data_json
    assert sent["temperature"] == 0.5 and [each["content"] for each in sent["messages"]] == ["Be brief.", HTML]
    say(page, "More")
    expect(turns.last).to_contain_text("yyy")
    page.keyboard.press("Escape")
    expect(page.get_by_role("button", name="Send")).to_be_visible()
    assert len(turns.last.inner_text()) < 3000 and all(request.url.startswith(server.url) for request in requests)
    page.get_by_label("Message").fill("z" * 9000)
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("prompt is too long")
    expect(page.get_by_label("Message")).to_have_value("z" * 9000)
    expect(turns).to_have_count(4)


def test_the_page_takes_images_and_sound_when_the_model_does(page, tmp_path):
    from playwright.sync_api import expect

    lm = gemma3n.load(save_multimodal(tmp_path))
    given = [("<i>.png", "image/png", image_file(picture(0, 1500, 900))), ("a.wav", "audio/wav", sound_file(sound()))]
    with running(lm, ["Both"], max_body_with_media=10**7) as server:
        page.goto(server.url)
        with page.expect_file_chooser() as chooser:
            page.get_by_role("button", name="Attach").press("Enter")
        chooser.value.set_files([dict(zip(("name", "mimeType", "buffer"), each, strict=True)) for each in given])
        expect(page.locator("#attached button")).to_have_text(["<i>.png ×", "a.wav ×"])
        page.get_by_label("Message").focus()
        say(page, "What?")
        expect(page.locator("article")).to_have_text(["What?", "Both"], timeout=60_000)
        assert (
            lm.runtime.towers.loaded.keys() == {"image", "audio"}
            and page.locator("article :is(img, audio)").count() == 2
        )
