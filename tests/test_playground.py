"""The playground in a browser, on real servers."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack

import pytest
from playwright.sync_api import expect

from classifier_support import RERANKER, STORED_CLASSIFIER
from launch import Server
from support import find_free_port, find_program, make_words, wait_until
from view_support import browser

__all__ = ["browser"]

MARKUP_TEXT = """it's "$HOME" `id` \\n <img src=x onerror=alert(1)> 😀"""
KEY = "s3cret"
DESKTOP, PHONE = {"width": 1366, "height": 768}, {"width": 375, "height": 667}

expect.set_options(timeout=120_000)


@pytest.fixture
def open_playground(browser):
    """Return a function that opens a playground. Page errors, CSP violations and external requests fail the test."""
    problems = []
    with browser.new_context(permissions=["clipboard-read", "clipboard-write"]) as context:
        context.set_default_timeout(120_000)

        def open_tab(url, viewport=DESKTOP):
            tab = context.new_page()
            tab.set_viewport_size(viewport)
            tab.on("pageerror", problems.append)
            tab.on("dialog", problems.append)
            tab.on("console", lambda line: "Failed to load resource" in line.text or problems.append(line.text))
            tab.on("request", lambda request: request.url.startswith(url) or problems.append(request.url))
            tab.goto(url)
            return tab

        yield open_tab
    assert problems == []


@pytest.fixture(scope="module")
def keyed_server(tiny_directory):
    with Server("--model", tiny_directory, "--http-port", 0, env={"SKERRY_API_KEY": KEY}) as process:
        yield process


def sign_in(tab, key=KEY):
    tab.get_by_label("This server needs its API key").fill(key)
    tab.keyboard.press("Enter")
    return tab


def get_button(tab, name):
    return tab.get_by_role("button", name=name, exact=True)


def type_prompt(tab, text, target=""):
    tab.locator(".tabs", has_text="Chat").get_by_text("Prompt").click()
    tab.locator("[name=text]").fill(text)
    tab.locator("[name=target]").fill(target)


def submit_request(tab, control):
    """Click `control`, wait for the result, and return the request that the page sent."""
    with tab.expect_request("**/playground/explain") as request_info:
        control.click()
    expect(tab.locator("#status")).to_contain_text(" s")
    return {name: value for name, value in request_info.value.post_data_json.items() if name != "cache_scope"}


def test_candidates_set_the_target_and_the_contrast(open_playground, server, model):
    tab, text = open_playground(server.url), "Salt and"
    type_prompt(tab, text)
    assert submit_request(tab, get_button(tab, "Explain")) == {"text": text}
    first, second, *_ = model.predict(text).candidates
    heading, candidate_items = tab.locator("#picture .heading"), tab.locator("#candidates li")
    expect(heading).to_contain_text(first.text.strip())
    expect(candidate_items.first).to_contain_text(f"{first.text.strip()}{first.probability:.1%}")

    assert submit_request(tab, candidate_items.nth(1).locator("button").first) == {"text": text, "target": second.text}
    expect(heading).to_contain_text(second.text.strip())
    contrast_request = submit_request(tab, candidate_items.first.locator("button").last)
    assert contrast_request == {"text": text, "target": second.text, "contrast": first.text}
    expect(heading).to_contain_text(first.text.strip())
    expect(tab.locator("#candidates [aria-pressed=true]")).to_have_count(2)

    tab.locator("[name=text]").fill("Bread and")  # The picked candidates belong to the old prompt.
    assert submit_request(tab, get_button(tab, "Explain")) == {"text": "Bread and"}

    tab.locator("[name=target]").fill(second.text)  # Typed text is kept.
    tab.locator("[name=text]").fill(text)
    expect(tab.locator("[name=target]")).to_have_value(second.text)

    tab.locator("#modes").get_by_text("Chat").click()
    expect(tab.get_by_text("no chat template")).to_be_visible()
    expect(get_button(tab, "Explain")).to_be_disabled()


def test_non_word_candidate_is_sent_by_token_id(open_playground, server):
    tab = open_playground(server.url)
    type_prompt(tab, "The End\n")
    submit_request(tab, get_button(tab, "Explain"))
    newline = tab.locator("#candidates button", has_text="\\n").first
    assert submit_request(tab, newline)["target_token_ids"] == [198]


def test_a_chat_shows_its_answer_then_its_sources_and_can_be_cancelled(open_playground, smol_server):
    tab = open_playground(smol_server.url)
    expect(tab.get_by_label("Message", exact=True)).to_have_count(2)
    tab.evaluate("""() => {
        const draw = Skerry.draw;
        window.renderedTexts = [];
        Skerry.draw = (container, html) => (draw(container, html), html && renderedTexts.push(container.innerText));
    }""")
    before = len(smol_server.events("request"))

    def get_explain_codes():
        return [event["code"] for event in smol_server.events("request")[before:] if event["method"] == "ExplainStream"]

    def is_full_call_response(response):
        return response.url.endswith("/explain") and "quick" not in response.request.post_data_json

    with tab.expect_response(is_full_call_response):
        get_button(tab, "Explain").click()
    expect(tab.locator("#steps .done")).to_have_text(["Answer", "Sources"])
    get_button(tab, "Cancel").click()
    wait_until(lambda: len(get_explain_codes()) == 2)
    assert get_explain_codes() == ["OK", "CANCELLED"]

    answer, sources = tab.evaluate("renderedTexts")
    assert ("7 years" in answer, "≈" in answer, "≈" in sources, "im_start" in sources) == (True, False, True, False)
    expect(tab.locator("#status")).to_have_text("Cancelled.")
    expect(tab.locator("#error")).to_be_hidden()


def test_api_key_form_and_chat_editor(open_playground, keyed_server):
    tab = sign_in(open_playground(keyed_server.url), "guess")
    expect(tab.get_by_role("alert")).to_have_text("The API key is wrong.")
    sign_in(tab)
    get_button(tab, "Remove this message").first.click()
    tab.get_by_label("Message", exact=True).fill("Hi there")
    tab.get_by_label("never hide").check()
    get_button(tab, "+ Add a message").click()
    tab.keyboard.type("Well then")
    tab.get_by_role("button", name="Options").click()
    tab.get_by_label("Find").select_option("quick")
    tab.get_by_label("Answer of up to").fill("2")
    messages = [{"role": "user", "content": "Hi there", "frozen": True}, {"role": "assistant", "content": "Well then"}]
    assert submit_request(tab, get_button(tab, "Explain")) == {"messages": messages, "quick": True, "max_new_tokens": 2}
    expect(tab.locator("#steps .done:visible")).to_have_text(["Answer", "Sources"])


def test_user_text_is_escaped_and_copied_code_sends_the_same_request(open_playground, keyed_server):
    tab = sign_in(open_playground(keyed_server.url))
    type_prompt(tab, MARKUP_TEXT, target="<b>")
    tab.get_by_role("button", name="Options").click()
    tab.get_by_label("Find").select_option("quick")
    submit_request(tab, get_button(tab, "Explain"))
    expect(tab.locator("#picture")).to_contain_text("onerror=alert(1)>")

    tab.get_by_role("button", name="Copy as code").click()
    find_program("curl")
    runners = {
        "curl": ["bash", "-c"],
        "Python": [sys.executable, "-c"],
        "JavaScript": [find_program("node"), "--input-type=module", "-e"],
    }
    for language, runner in runners.items():
        tab.locator("#languages").get_by_text(language).click()
        get_button(tab, "Copy").click()
        expect(tab.locator("#copied")).to_have_text("Copied.")
        code = tab.evaluate("navigator.clipboard.readText()")
        assert KEY not in code
        as_json = code.replace("print(response.json())", "print(response.text)").replace(".json());", ".text());")
        result = json.loads(subprocess.check_output([*runner, as_json], env=os.environ | {"SKERRY_API_KEY": KEY}))
        assert (result["text"], result["target"].strip(), result["features"]) == (MARKUP_TEXT, "<b>", [])


def test_errors_are_sentences(open_playground, keyed_server):
    tab = sign_in(open_playground(keyed_server.url))
    for text, message in [("", "The text: the prompt is empty."), (make_words(300), "over the limit of 256")]:
        type_prompt(tab, text)
        get_button(tab, "Explain").click()
        expect(tab.get_by_role("alert")).to_contain_text(message)
    tab.context.set_offline(True)
    get_button(tab, "Explain").click()
    expect(tab.get_by_role("alert")).to_contain_text("The server cannot be reached.")


def get_field(tab, name):
    return tab.locator(f"#request [name={name}]")


def assert_messages(tab, expected):
    contents = tab.get_by_label("Message", exact=True)
    expect(contents).to_have_count(len(expected))
    assert [content.input_value() for content in contents.all()] == expected


def submit_for_error(tab):
    """Press Explain, and return the error, which must be within the viewport."""
    get_button(tab, "Explain").click()
    expect(tab.get_by_role("alert")).to_be_in_viewport(ratio=0.95)
    return tab.get_by_role("alert").inner_text()


def test_typed_text_survives_a_reload_and_going_back_and_the_key_is_not_stored(open_playground, keyed_server):
    tab = sign_in(open_playground(keyed_server.url))
    tab.get_by_label("Message", exact=True).last.fill("My question")
    tab.get_by_label("never hide").last.check()
    get_button(tab, "+ Add a message").click()
    tab.keyboard.type("My answer")
    type_prompt(tab, MARKUP_TEXT, target=" mine")
    for navigate in (tab.reload, lambda: (tab.goto(f"{keyed_server.url}/health"), tab.go_back())):
        navigate()
        sign_in(tab)
        expect(get_field(tab, "text")).to_be_visible()
        assert [get_field(tab, name).input_value() for name in ("text", "target")] == [MARKUP_TEXT, " mine"]
    stored = tab.evaluate(
        "JSON.stringify([{ ...sessionStorage }, { ...localStorage }, document.cookie, history.state])"
    )
    assert ("My answer" in stored, KEY in stored) == (True, False)
    tab.locator("#modes").get_by_text("Chat").click()
    assert [field.input_value() for field in tab.get_by_label("Message", exact=True).all()[1:]] == [
        "My question",
        "My answer",
    ]
    expect(tab.get_by_label("never hide").nth(1)).to_be_checked()


@pytest.mark.parametrize("viewport", [DESKTOP, PHONE], ids=["desktop", "phone"])
def test_text_that_an_example_a_candidate_or_a_removal_replaces_can_be_restored(
    open_playground, keyed_server, viewport
):
    tab = sign_in(open_playground(keyed_server.url, viewport))
    tab.get_by_label("Message", exact=True).first.fill("My rules")
    tab.get_by_label("Message", exact=True).last.fill("My question")
    for control in (get_button(tab, "Remove this message").first, get_button(tab, "a fact stated twice")):
        control.click()
        tab.keyboard.press("Control+z")
        assert_messages(tab, ["My rules", "My question"])

    type_prompt(tab, "First draft", target=" mine")
    submit_request(tab, get_button(tab, "Explain"))
    tab.locator("#candidates button").first.click()
    tab.keyboard.press("Control+z")
    expect(get_field(tab, "target")).to_have_value(" mine")

    get_button(tab, "a next word").click()
    get_field(tab, "text").fill("Second draft")
    for example in ("this or that", "several words"):
        get_button(tab, example).click()
    tab.reload()
    sign_in(tab)
    expect(tab.locator("#drafts button")).to_have_text(["“Second draft”", "“First draft”"])
    tab.locator("#drafts button").last.click()
    assert submit_request(tab, get_button(tab, "Explain")) == {"text": "First draft", "target": " mine"}
    assert tab.evaluate("document.documentElement.scrollWidth") <= viewport["width"]


def test_leaving_needs_confirmation_if_typed_text_cannot_be_stored(browser, keyed_server):
    with browser.new_context() as context:
        context.add_init_script("Storage.prototype.setItem = () => { throw new QuotaExceededError(); }")
        tab = context.new_page()
        tab.goto(keyed_server.url)
        type_prompt(sign_in(tab), "Mine")
        with tab.expect_event("dialog") as dialog:
            tab.close(run_before_unload=True)
        assert dialog.value.type == "beforeunload"
        dialog.value.accept()


def test_an_examples_question_does_not_apply_to_another_prompt(open_playground, keyed_server):
    tab = sign_in(open_playground(keyed_server.url))
    for example in ("this or that", "several words"):
        get_button(tab, example).click()
        tab.reload()
        get_field(sign_in(tab), "text").fill("Salt and")
        assert submit_request(tab, get_button(tab, "Explain")) == {"text": "Salt and"}
    get_button(tab, "this or that").click()
    get_field(tab, "target").fill(" pepper")
    get_field(tab, "text").fill("Salt and")
    assert submit_request(tab, get_button(tab, "Explain")) == {"text": "Salt and", "target": " pepper"}


@pytest.mark.parametrize("viewport", [DESKTOP, PHONE], ids=["desktop", "phone"])
def test_errors_use_the_labels_of_the_form(open_playground, keyed_server, viewport):
    tab = sign_in(open_playground(keyed_server.url, viewport))
    options = tab.get_by_role("button", name="Options")
    get_field(tab, "contrast").fill("No")
    assert submit_for_error(tab).endswith('; fill in "Why", or under Options set "Answer of up to".')
    get_field(tab, "contrast").fill("")
    for checkbox in tab.get_by_label("never hide").all():
        checkbox.check()
    assert submit_for_error(tab) == 'Every message with text has "never hide" ticked. Untick it on at least one.'

    type_prompt(tab, make_words(120))
    options.click()
    for length in ("0", "1.5"):
        tab.get_by_label("Answer of up to").fill(length)
        options.click()
        assert submit_for_error(tab) == '"Answer of up to" must be a whole number of tokens, 1 or more.'
        expect(tab.get_by_label("Answer of up to")).to_be_visible()
    tab.get_by_label("Answer of up to").fill("")

    tab.get_by_label("Split into").select_option("token")
    message = submit_for_error(tab)
    assert ("_" in message, "=" in message) == (False, False)
    splits = [f'"Split into" to "{name}"' for name in ("sentences", "lines", "paragraphs", "words (automatic)")]
    assert message.endswith(", or ".join(['"Find" to "only sources (fastest)"', *splits]) + ".")
    tab.get_by_label("Find").select_option(label="only sources (fastest)")
    submit_request(tab, get_button(tab, "Explain"))


def test_a_chat_that_ends_with_a_complete_answer_can_explain_it(open_playground, smol_server):
    tab = open_playground(smol_server.url)
    get_button(tab, "Remove this message").first.click()
    tab.get_by_label("Message", exact=True).fill("What is the capital of France?")
    get_button(tab, "+ Add a message").click()
    tab.keyboard.type("The capital of France is Paris.")
    tab.get_by_role("button", name="Options").click()
    tab.get_by_label("Find").select_option("quick")
    message = submit_for_error(tab)
    assert ("_" in message, message.endswith('tick "explain the last message".')) == (False, True)
    tab.get_by_label("explain the last message").check()
    assert submit_request(tab, get_button(tab, "Explain"))["target_message"] == -1
    expect(tab.locator("#picture")).to_contain_text("Paris")


def test_the_page_follows_a_restart_with_another_model_and_labels_a_rerankers_texts(
    open_playground, tiny_directory, reranker
):
    port = find_free_port()
    with Server("--model", tiny_directory, "--http-port", port) as first:
        tab = open_playground(first.url)
        tab.get_by_label("Message", exact=True).last.fill("My question")
        type_prompt(tab, "Salt and")
        submit_request(tab, get_button(tab, "Explain"))
        submit_request(tab, tab.locator("#candidates button").first)
    with Server("--model", RERANKER, "--http-port", port):
        expect(tab.locator("#model")).to_contain_text(RERANKER)
        expect(tab.locator("#modes")).to_be_hidden()
        expect(tab.locator("#picture")).to_be_empty()
        expect(tab.get_by_text("A higher score means")).to_be_visible()
        tab.get_by_label("Passage").fill("Pepper")
        expect(tab.get_by_label("Query")).to_have_value("Salt and")
        assert submit_request(tab, get_button(tab, "Explain")) == {"text": "Salt and", "text_pair": "Pepper"}
        picture = tab.locator("#picture").text_content()
        assert ("query" in picture, "passage" in picture, "text_pair" in picture) == (True, True, False)
        scores = []
        for example in tab.locator("#examples button").all():
            example.click()
            texts = {name: get_field(tab, name).input_value() for name in ("text", "text_pair")}
            assert all(texts.values())
            scores.append(reranker.predict(**texts).candidates[0].logit)
        assert scores[0] > 0 > scores[1]
        tab.keyboard.press("Control+z")
    with Server("--model", tiny_directory, "--http-port", port):
        tab.locator("#modes").get_by_text("Chat").click()
        expect(tab.get_by_label("Message", exact=True).last).to_have_value("My question")
        type_prompt(tab, "Salt")
        assert submit_request(tab, get_button(tab, "Explain")) == {"text": "Salt"}  # Without the hidden passage.


def test_tokens_that_are_part_of_a_character_are_omitted_with_a_note(open_playground, server, model):
    tab, text = open_playground(server.url), "今天天气"
    type_prompt(tab, text)
    tab.get_by_role("button", name="Options").click()
    tab.get_by_label("Find").select_option("quick")
    submit_request(tab, get_button(tab, "Explain"))
    ranked = [candidate.text for candidate in model.predict(text, max_candidates=40).candidates]
    complete = [token for token in ranked if "\N{REPLACEMENT CHARACTER}" not in token][:8]
    expect(tab.locator("#candidates bdi")).to_have_text([token.strip() or "␣" for token in complete])
    expect(tab.locator("#candidates-note")).to_contain_text("likely tokens are left out")
    assert "<token" not in tab.locator("main").inner_text()


def test_a_page_of_another_origin_can_neither_call_the_server_nor_frame_the_playground(browser, server, keyed_server):
    fetch_script = """async (url) => {
        const body = JSON.stringify({ text: "Hi" });
        const simple = await fetch(url, { method: "POST", body, mode: "no-cors" });
        const headers = { "Content-Type": "application/json" };
        return [simple.type, await fetch(url, { method: "POST", body, headers }).catch(() => "blocked")];
    }"""
    before = len(server.events("request"))
    with browser.new_context() as context:
        tab = context.new_page()
        tab.goto(f"{keyed_server.url}/health")
        assert tab.evaluate(fetch_script, f"{server.url}/v1/predict") == ["opaque", "blocked"]
        with tab.expect_console_message(lambda line: "frame-ancestors" in line.text):
            tab.set_content(f'<iframe src="{server.url}"></iframe>')
    server.wait_for("request", skip=before + 1)
    assert {event["code"] for event in server.events("request")[before:]} == {"PERMISSION_DENIED"}


# A server that does not load its model until a file exists.
DELAYED_LOAD_SCRIPT = """
import os, sys, time
from skerry.cli import server
from skerry.cli.main import main

def load(*arguments, real=server.load, **settings):
    while not os.path.exists(os.environ["LOAD_TRIGGER_FILE"]):
        time.sleep(0.05)
    return real(*arguments, **settings)

server.load = load
sys.exit(main())
"""


def test_the_command_opens_a_page_that_waits_for_a_classifier_and_explains_its_labels(
    open_playground, classifier, tmp_path
):
    opener = tmp_path / "browser"
    opener.write_text(f'#!/bin/sh\ncd {tmp_path} && echo "$1" > part && mv part url\n')
    opener.chmod(0o755)
    env = {"BROWSER": str(opener), "LOAD_TRIGGER_FILE": str(tmp_path / "go")}
    process = Server("--model", STORED_CLASSIFIER, env=env, program=("-c", DELAYED_LOAD_SCRIPT), command="playground")
    with ExitStack() as stack:
        stack.push(process)
        wait_until((tmp_path / "url").exists)
        tab = open_playground((tmp_path / "url").read_text().strip())
        expect(tab.get_by_text("The server is loading its model.")).to_be_visible()
        (tmp_path / "go").touch()

        texts = {"text": make_words(3), "text_pair": make_words(2)}
        for name, text in texts.items():
            tab.locator(f"[name={name}]").fill(text)
        assert submit_request(tab, get_button(tab, "Explain")) == texts
        labels = [candidate.text for candidate in classifier.predict(**texts).candidates]
        expect(tab.locator("#candidates bdi")).to_have_text(labels)
        contrast_request = submit_request(tab, get_button(tab, f'Why not "{labels[2]}"?'))
        assert contrast_request == texts | {"target": labels[0], "contrast": labels[2]}
        expect(tab.locator("#picture .heading")).to_contain_text(labels[2])
        expect(tab.locator("#modes")).to_be_hidden()
