"""The editor's routes, and its page in a real browser: Chromium or Chrome from the PATH."""

import json
import multiprocessing
import os
import random
import shutil
import signal
import socket
import threading
import time
import urllib.error
import urllib.request
from http.client import HTTPConnection
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect, sync_playwright

from ilm import Blank, InputError
from ilm.cli.serve import serve
from ilm.integrations.editing import EditorService
from ilm.integrations.web_ui import create_server

BROWSER = next(filter(None, map(shutil.which, ["chromium", "google-chrome"])), None)
OFFLINE_FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
TIMEOUT_MS = 60_000
DRAFT = "The [word] sat."
SEARCH_BODY = {"source": DRAFT, "num": 2, "temperature": 1}


class BackgroundServer:
    def __init__(self, infiller):
        self.infiller = infiller
        self.port = 0
        self.start_serving()
        self.url = f"http://127.0.0.1:{self.port}/"

    def start_serving(self):
        listener = socket.create_server(("127.0.0.1", self.port))
        self.port = listener.getsockname()[1]
        self.http_server = create_server(EditorService(self.infiller))
        self.thread = threading.Thread(target=self.http_server.run, args=([listener],))
        self.thread.start()

    def stop_serving(self):
        self.http_server.should_exit = True
        self.thread.join()

    def send_request(self, route, body=None, **headers):
        data = body and json.dumps(body).encode()
        headers = {"Content-Type": "application/json", **headers}
        request = urllib.request.Request(f"{self.url}api/{route}", data, headers)
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            response = opener.open(request)
        except urllib.error.HTTPError as error:
            response = error
        with response:
            return response.status, response.read().decode()


@pytest.fixture(scope="module")
def server(infiller):
    background_server = BackgroundServer(infiller)
    yield background_server
    background_server.stop_serving()


@pytest.fixture(scope="module")
def shared_tab(server):
    if not BROWSER:
        pytest.skip("needs Chromium")
    external_urls = []
    script_errors = []

    def block_request(route):
        external_urls.append(route.request.url)
        route.abort()

    expect.set_options(timeout=TIMEOUT_MS)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=BROWSER, args=OFFLINE_FLAGS)
        context = browser.new_context(
            permissions=["clipboard-read", "clipboard-write"],
            viewport={"width": 360, "height": 740},
        )
        context.set_default_timeout(TIMEOUT_MS)
        context.route(lambda url: urlsplit(url).hostname != "127.0.0.1", block_request)
        tab = context.new_page()
        tab.on("pageerror", lambda error: script_errors.append(error))
        tab.goto(server.url)
        yield tab
    assert external_urls == script_errors == []


@pytest.fixture
def tab(shared_tab):
    shared_tab.locator("#draft").fill("")
    shared_tab.locator("#draft").fill(DRAFT)
    return shared_tab


@pytest.fixture
def infill_gate(infiller, monkeypatch):
    """`infill` blocks while this event is clear."""
    gate = threading.Event()
    infill = infiller.infill

    def infill_when_set(*args, **kwargs):
        gate.wait(TIMEOUT_MS / 1000)
        return infill(*args, **kwargs)

    monkeypatch.setattr(infiller, "infill", infill_when_set)
    yield gate
    gate.set()


def click_button(tab, name):
    tab.get_by_role("button", name=name, exact=True).click()


def select_text(tab, text):
    script = """(area, text) => {
        const start = area.value.indexOf(text);
        area.setSelectionRange(start, start + text.length);
    }"""
    tab.locator("#draft").focus()
    tab.locator("#draft").evaluate(script, text)


def replace_with_blank(tab, text, blank_type="word"):
    select_text(tab, text)
    click_button(tab, blank_type)


def wait_for_fills(tab):
    expect(tab.locator("#fill-message")).to_be_empty()
    return tab.locator("#filled mark")


def fill_blanks(tab):
    click_button(tab, "Fill")
    return wait_for_fills(tab)


def open_options(tab, index=0):
    tab.locator("#filled mark").nth(index).click()
    expect(tab.locator("#alternatives-message")).not_to_contain_text("Searching")
    return tab.locator("#options button")


def get_result_text(tab):
    return tab.locator("#filled").text_content()


def fill_and_get_originals(tab):
    fill_blanks(tab)
    fills = json.loads(tab.evaluate("sessionStorage.getItem('ilm-result')"))["fills"]
    return [fill["original"] for fill in fills]


def test_interrupt_stops_the_server_during_a_search(infiller, monkeypatch):
    def interrupt_search(*_, **__):
        os.kill(os.getpid(), signal.SIGINT)
        time.sleep(TIMEOUT_MS / 1000)

    monkeypatch.setattr(infiller, "infill", interrupt_search)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        run_server = create_server(EditorService(infiller)).run
        process = multiprocessing.get_context("fork").Process(target=run_server, args=([listener],))
        process.start()
        connection = HTTPConnection(*listener.getsockname())
        headers = {"Content-Type": "application/json"}
        connection.request("POST", "/api/fill", json.dumps(SEARCH_BODY), headers)
        process.join(TIMEOUT_MS / 2000)
        exit_code = process.exitcode
        process.kill()
        connection.close()
    assert exit_code == -signal.SIGINT


def test_refuses_other_hosts_and_form_posts(server):
    assert server.send_request("blank-types", Host="example.org")[0] == 400
    assert server.send_request("fill", SEARCH_BODY, **{"Content-Type": "text/plain"})[0] == 422


def test_reports_a_port_in_use_before_loading_the_model(server):
    with pytest.raises(InputError, match="another --port"):
        serve(model="no/such/directory", port=server.port)


@pytest.mark.parametrize(
    ("route", "changes", "expected"),
    [
        ("fill", {"source": "The cat."}, "no blank"),
        ("fill", {"source": "x" * 20_001}, "20,001 characters"),
        ("fill", {"source": "\ud83d [word]"}, "half a character"),
        ("fill", {"source": "[word colour=red]"}, "colour is not an option"),
        ("fill", {"num": 11}, "from 1 to 10"),
        ("fill", {"temperature": None}, "temperature is invalid"),
        ("alternatives", {"fills": ["cat"], "index": 1}, "from 0 to 0"),
        ("alternatives", {"fills": [], "index": 0}, "one for each"),
    ],
)
def test_refusal_names_its_cause(server, route, changes, expected):
    status, body = server.send_request(route, SEARCH_BODY | changes)
    assert status == 422
    assert expected in json.loads(body)["error"]


def test_alternatives_use_the_other_fills_and_the_blanks_options(server, infiller, monkeypatch):
    sources = []
    infill = infiller.infill
    monkeypatch.setattr(
        infiller,
        "infill",
        lambda text, **settings: sources.append(text) or infill(text, **settings),
    )
    body = {"source": "[word] a [word start=c] b ___", "fills": ["[word]", "cat", "z"], "index": 1}
    body |= {"num": 2, "temperature": 0}
    first_texts = json.loads(server.send_request("alternatives", body)[1])
    next_texts = json.loads(
        server.send_request("alternatives", body | {"excluded": first_texts})[1]
    )
    assert sources[0] == ["[word] a ", Blank("word", start="c"), " b z"]
    assert len({*first_texts, *next_texts}) == 4


def test_changes_one_fill_alone_and_restores_its_original(tab):
    tab.locator("#draft").fill("😀 The cat sat on the old mat.")
    replace_with_blank(tab, "the old", "phrase")
    replace_with_blank(tab, "cat ")
    expect(tab.locator("#draft")).to_have_value("😀 The [word] sat on [phrase] mat.")
    marks = fill_blanks(tab)
    phrase = marks.last.text_content()
    options = open_options(tab)
    popover = tab.locator("#alternatives").bounding_box()
    mark = marks.first.bounding_box()
    assert 0 <= popover["y"] - mark["y"] - mark["height"] < 10
    assert 0 <= popover["x"] <= tab.viewport_size["width"] - popover["width"]
    word = options.last.get_attribute("value")
    options.last.click()
    assert get_result_text(tab) == f"😀 The {word} sat on {phrase} mat."
    for index in range(2):
        open_options(tab, index).filter(has=tab.locator("small")).click()
    assert get_result_text(tab) == "😀 The cat sat on the old mat."
    assert word in open_options(tab).locator("bdi").all_text_contents()
    tab.keyboard.press("Escape")


def test_keyboard_selects_an_alternative(tab):
    tab.keyboard.press("ControlOrMeta+Enter")
    mark = wait_for_fills(tab)
    tab.locator("#accept").focus()
    for key in ["Tab", "Enter", "ArrowDown", "Escape", "Space", "ArrowDown", "Enter"]:
        tab.keyboard.press(key)
    expect(mark).to_be_focused()
    expect(tab.locator("#alternatives")).to_be_hidden()
    options = open_options(tab)
    expect(options).to_have_count(5)
    assert get_result_text(tab) == f"The {options.nth(1).text_content()} sat."
    click_button(tab, "More alternatives")
    expect(options).to_have_count(10)
    tab.keyboard.press("Escape")


def test_late_alternatives_do_not_appear_under_another_fill(tab, infill_gate):
    tab.locator("#draft").fill("[word start=a] and [word start=t]")
    infill_gate.set()
    marks = fill_blanks(tab)
    infill_gate.clear()
    marks.first.click()
    marks.last.click()
    infill_gate.set()
    options = tab.locator("#options button")
    expect(options).to_have_count(6)
    assert all(text.startswith("t") for text in options.all_text_contents())
    tab.keyboard.press("Escape")


def test_text_stays_literal_in_the_page_the_clipboard_and_the_draft(tab):
    original = '<img src=x onerror="alert(1)"> \\[word]'
    suffix = ' <b>sat</b>\u00a0**now**\t$& &amp;\n\n  "שלום" 😀 \\___ \n'
    draft = tab.locator("#draft")
    draft.fill(f" C:\\{original}{suffix}")
    replace_with_blank(tab, original)
    fill_blanks(tab)
    open_options(tab).first.click()
    expected = " C:\\" + f"{original}{suffix}".replace("\\", "")
    assert get_result_text(tab) == expected
    expect(tab.locator("#result img, #result b")).to_have_count(0)
    click_button(tab, "Copy")
    expect(tab.locator("#result-message")).to_have_text("Copied.")
    assert tab.evaluate("navigator.clipboard.readText()") == expected
    click_button(tab, "Use this text")
    expect(draft).to_have_value(f" C:\\{original}{suffix}")


def test_original_follows_its_blank_through_edits_undo_and_reload(tab):
    tab.locator("#draft").fill("one two three")
    for text in ["one", "two", "three"]:
        replace_with_blank(tab, text)
    select_text(tab, "[word] ")
    tab.keyboard.press("Backspace")
    assert fill_and_get_originals(tab) == ["two", "three"]
    tab.locator("#draft").press("ControlOrMeta+z")
    assert fill_and_get_originals(tab) == ["one", "two", "three"]
    select_text(tab, "d")
    tab.keyboard.type("d ban=cat")
    replace_with_blank(tab, "[word] [word]", "phrase")
    tab.reload()
    assert fill_and_get_originals(tab) == ["one", "two three"]
    tab.locator("#draft").press("Home")
    tab.keyboard.type("\\")
    assert fill_and_get_originals(tab) == ["two three"]


def test_originals_survive_random_edits_between_blanks(tab):
    generator = random.Random(0)
    words = ["one", "two", "three"]
    tab.locator("#draft").fill("|one|two|three|")
    for word in words:
        replace_with_blank(tab, word)
    edits = [[generator.random(), generator.choice(["|", "😀|", "\n|\n", "[|"])] for _ in range(30)]
    script = """(area, edits) => edits.forEach(([fraction, text]) => {
        const separators = [...area.value.matchAll(/[|]/g)];
        const { index } = separators[Math.floor(fraction * separators.length)];
        area.setSelectionRange(index, index + 1);
        document.execCommand("insertText", false, text);
    })"""
    tab.locator("#draft").evaluate(script, edits)
    assert fill_and_get_originals(tab) == words


def test_blank_button_can_be_undone_and_redone(tab):
    replace_with_blank(tab, "sat", "phrase")
    tab.keyboard.press("ControlOrMeta+z")
    expect(tab.locator("#draft")).to_have_value(DRAFT)
    tab.keyboard.press("ControlOrMeta+Shift+z")
    expect(tab.locator("#draft")).to_have_value("The [word] [phrase].")
    assert fill_and_get_originals(tab) == [None, "sat"]


def test_accept_preserves_text_typed_during_and_after_fill(tab, infill_gate):
    draft = tab.locator("#draft")
    click_button(tab, "Fill")
    draft.press_sequentially(" During.")
    infill_gate.set()
    wait_for_fills(tab)
    draft.press_sequentially(" After.")
    for index in (1, 2):
        open_options(tab).nth(index).click()
        click_button(tab, "Use this text")
        expect(draft).to_have_value(f"{get_result_text(tab)} During. After.")
    for _ in range(2):
        tab.keyboard.press("ControlOrMeta+z")
    expect(draft).to_have_value(f"{DRAFT} During. After.")


@pytest.mark.parametrize("edited", ["The old [word] sat.", f"{DRAFT} {DRAFT}"])
def test_accept_is_refused_when_submitted_text_is_missing_or_ambiguous(tab, edited):
    fill_blanks(tab)
    tab.locator("#draft").fill(edited)
    click_button(tab, "Use this text")
    expect(tab.locator("#result-message")).to_contain_text("changed since Fill")
    expect(tab.locator("#draft")).to_have_value(edited)


def test_refusal_is_shown_as_text_and_labels_the_earlier_result(tab):
    fill_blanks(tab)
    tab.locator("#draft").fill('[word colour="<b>red</b>"]')
    click_button(tab, "Fill")
    message = tab.locator("#fill-message")
    expect(message).to_contain_text('[word colour="<b>red</b>"]: colour is not an option')
    expect(message).to_contain_text("from an earlier Fill")


def test_continues_after_a_server_restart_without_a_reload(tab, server):
    fill_blanks(tab)
    server.stop_serving()
    try:
        click_button(tab, "Fill")
        expect(tab.locator("#fill-message")).to_contain_text("not responding")
        options = open_options(tab)
        click_button(tab, "More alternatives")
        expect(tab.locator("#alternatives-message")).to_contain_text("not responding")
    finally:
        server.start_serving()
    click_button(tab, "More alternatives")
    expect(options).to_have_count(10)
    expect(tab.locator("#fill-message")).not_to_contain_text("not responding")
    tab.keyboard.press("Escape")
    expect(fill_blanks(tab)).to_have_count(1)


def test_each_tab_restores_its_draft_and_result_after_reload(tab, server):
    draft = "First [word]\n\ndraft "
    tab.locator("#draft").fill(draft)
    fill_blanks(tab)
    open_options(tab).last.click()
    expected = get_result_text(tab)
    second_tab = tab.context.new_page()
    second_tab.goto(server.url)
    expect(second_tab.locator("#draft")).to_have_value(draft)
    second_tab.locator("#draft").fill("Second draft")
    second_tab.close()
    tab.reload()
    expect(tab.locator("#draft")).to_have_value(draft)
    assert get_result_text(tab) == expected
