"""The chat page, in headless Chromium. Any error in its console, and so any breach of its content
security policy, fails the test."""

import contextlib
import re
import shutil

import pytest
from harness import MODEL_ALIAS, MODEL_NAME, PATIENCE_SECONDS, Server
from playwright.sync_api import expect, sync_playwright
from tuning import conversations, serve_tuner, start_job, upload

expect.set_options(timeout=PATIENCE_SECONDS * 1000)
# The browser reaches nothing but the tests' servers.
CONFINED = ["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium")
    if not program:
        pytest.skip("chromium is not on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=CONFINED)


@pytest.fixture
def visit(browser):
    complaints = []

    def open_page(server, **options):
        page = stack.enter_context(browser.new_context(**options)).new_page()
        page.set_default_timeout(PATIENCE_SECONDS * 1000)
        page.on("pageerror", lambda error: complaints.append(str(error)))
        page.on("console", lambda message: complaints.append(message.text))
        page.goto(server.url)
        return page

    with contextlib.ExitStack() as stack:
        yield open_page
    # The browser also reports the refusals that the page shows.
    assert [text for text in complaints if not re.search("status of 40[013]", text)] == []


def send(page, text):
    """Returns the body of the request."""
    page.get_by_label("Message", exact=True).fill(text)
    with page.expect_request("**/v1/chat/completions") as sent:
        page.keyboard.press("Enter")
    return sent.value.post_data_json


def last_reply(page):
    reply = page.locator(".assistant").last
    expect(reply).to_have_attribute("aria-busy", "false")
    return reply


def test_a_conversation_with_the_real_model(visit, server):
    page = visit(server)
    expect(page.locator("#model option")).to_have_text([MODEL_NAME, MODEL_ALIAS])
    page.get_by_label("Model").select_option(MODEL_ALIAS)
    page.get_by_label("Temperature").fill("0")
    page.get_by_label("System message").fill("Be brief.")
    first = send(page, "What is the capital of France?")
    assert (first["model"], first["temperature"]) == (MODEL_ALIAS, 0)
    assert "top_p" not in first
    expect(last_reply(page)).to_contain_text(re.compile("Paris.*tokens/s", re.DOTALL))
    answer = last_reply(page).locator("> .text").text_content()

    page.get_by_label("Max tokens").fill("2")
    assert send(page, "And of Italy?")["messages"] == [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "What is the capital of France?"},
        {"role": "assistant", "content": answer},
        {"role": "user", "content": "And of Italy?"},
    ]
    expect(last_reply(page)).to_contain_text("cut at the limit")
    page.get_by_role("button", name="New chat").click()
    assert len(send(page, "Hello")["messages"]) == 2


@pytest.fixture
def slow_server(model_dir):
    """Takes minutes to fill its context, so a reply without end is still running when stopped."""
    with Server(model_dir, "--threads=1", "--no-speculation", "--kv-cache-tokens=8192") as server:
        yield server


def test_the_plots_follow_a_reply_and_stop_ends_it(visit, slow_server):
    def without_end(route):
        route.continue_(post_data=route.request.post_data_json | {"ignore_eos": True})

    server = slow_server
    page = visit(server)
    expect(page.locator("#load")).to_have_text("0 running · 0 waiting")
    page.route("**/v1/chat/completions", without_end)
    send(page, "Tell me a story.")
    for unit, plot in zip(["tok/s", "s", "s", "%"], page.locator(".plot").all(), strict=True):
        expect(plot.locator(".scale")).to_have_text(re.compile(f"peak [0-9].*{unit}"))
        assert re.fullmatch(r"(M[-0-9.,e ]+)+", plot.locator(".line").get_attribute("d"))
    page.get_by_role("button", name="Stop").click()
    expect(last_reply(page)).to_contain_text("stopped")
    server.wait_until_idle()
    assert server.metric("request_success_total", finished_reason="abort") == 1


def test_model_text_stays_text_and_fits_a_phone(visit, scripted):
    markup = '<img src="x" onerror="alert(1)"><b>é</b>&amp;' + "w" * 200
    scripted.say(f"<think><i>Hm</i></think>{markup}")
    page = visit(scripted, viewport={"width": 360, "height": 640}, color_scheme="dark")
    send(page, "<u>Hi</u>")
    reply = last_reply(page)
    assert reply.locator("> .text").text_content() == markup
    reply.get_by_text("Reasoning").click()
    expect(reply.get_by_text("<i>Hm</i>")).to_be_visible()
    assert page.locator("#turns :is(img, b, i, u)").count() == 0
    for part in page.locator("header > :visible, #turns .text, #send").all():
        box = part.bounding_box()
        assert box["x"] >= 0 and box["x"] + box["width"] <= 360
    expect(page.get_by_label("Temperature")).to_be_hidden()
    page.get_by_role("button", name="Server").click()
    expect(page.get_by_label("Temperature")).to_be_visible()


def test_a_key_is_asked_for_and_a_refusal_is_shown(visit, start_server):
    server = start_server("--api-key=right", max_model_len=48)
    assert "default-src 'none'" in server.request("/").headers["Content-Security-Policy"]
    page = visit(server)
    expect(page.get_by_role("alert")).to_contain_text("needs an API key")
    page.get_by_label("API key").fill("right")
    page.keyboard.press("Tab")
    expect(page.get_by_role("alert")).to_be_hidden()
    send(page, "word " * 50)
    expect(last_reply(page)).to_contain_text("prompt is too long")
    expect(page.get_by_label("Message", exact=True)).to_have_value("word " * 50)


def test_a_jobs_loss_is_plotted_and_its_model_is_offered(visit, tmp_path):
    with serve_tuner(tmp_path, "--admin-key=admin") as server:
        page = visit(server)
        client = server.client("admin")
        validation = upload(client, conversations(2)).id
        settings = {"n_epochs": 3, "batch_size": 2}
        start_job(client, conversations(8), settings, validation_file=validation)
        expect(page.locator("#tuning")).to_be_hidden()
        page.get_by_label("API key").fill("admin")
        expect(page.locator("#job-status")).to_have_text("succeeded · step 12 of 12")
        name = client.fine_tuning.jobs.list().data[0].fine_tuned_model
        expect(page.locator("#job-note")).to_have_text(name)
        expect(page.locator(f'#model option[value="{name}"]')).to_have_count(1)
        lines = page.locator("#job-plots .line").all()
        assert [len(line.get_attribute("d").split()) for line in lines] == [12, 4]
        page.close()
