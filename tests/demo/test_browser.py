"""`sd-npu demo`, in Chromium."""

import os
import shutil
import signal
import socket
import subprocess
import sys

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.commands import forked_command
from tests.ranks import free_port

CHROMIUM = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("chromium-browser")


@pytest.fixture
def page():
    if CHROMIUM is None and not os.environ.get("CI"):
        pytest.skip("needs Chromium on PATH, or CHROMIUM")
    expect.set_options(timeout=120_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM)
        yield browser.new_page(viewport={"width": 1400, "height": 1000}, reduced_motion="reduce")
        browser.close()


@pytest.fixture
def server(tmp_path):
    line = [sys.executable, "-m", "sd_npu", "demo", "--device", "cpu", "--port", str(free_port()), "--auth", "me:a:b"]
    process = subprocess.Popen(line, cwd=tmp_path, stdout=subprocess.PIPE, text=True)
    yield process
    process.kill()
    process.communicate()


def test_a_visit(server, page):
    address, fetched, dialogs = server.stdout.readline().split()[4], [], []
    assert address.startswith("http://127.0.0.1:")
    page.on("request", lambda request: fetched.append(request.url))
    page.on("dialog", lambda dialog: dialogs.append(dialog.dismiss()))
    assert page.request.get(f"{address}gradio_api/info").status == 401
    assert page.request.post(f"{address}login", form={"username": "me", "password": "a:b"}).ok
    page.goto(address)
    page.add_style_tag(content="* { animation: none !important }")  # drawn without a GPU, they take a core

    page.get_by_role("button", name="a red circle").click()
    expect(page.locator("#code")).to_contain_text("prompt='a red circle'")
    page.get_by_label("Prompt").fill(prompt := "a red circle <img src=x onerror=alert(1)>")
    page.get_by_text("More options").click()
    expect(page.locator("#graph").get_by_label("ge")).to_be_disabled()
    expect(page.locator("#graph")).to_contain_text("this is no Ascend NPU")
    page.locator("#compile").get_by_label("off").check()
    page.get_by_label("balanced").check()
    page.get_by_label("number input for Steps").fill("100")
    page.get_by_role("button", name="Compare").click()
    expect(page.locator(".pictures")).to_contain_text("Stock")
    expect(page.locator(".pictures")).to_contain_text("of 100")
    page.get_by_role("button", name="Stop", exact=True).click()
    expect(page.get_by_text("The request was stopped.").first).to_be_visible()

    page.get_by_label("number input for Steps").fill("12")
    page.get_by_role("button", name="Compare").click()
    expect(page.locator(".plot .step")).to_have_count(12)
    skipped = page.locator(".plot .skipped").count()
    assert skipped > 0
    expect(page.locator(".tiles")).to_contain_text(f"{skipped} of 12 skipped")
    expect(page.locator(".pictures img")).to_have_count(3)
    expect(page.locator("#code")).to_contain_text(prompt)
    page.get_by_role("tab", name="Report").click()
    expect(page.locator("#report")).to_contain_text(f"{skipped} skipped")
    page.get_by_role("tab", name="Doctor").click()
    expect(page.locator(".findings")).to_contain_text("diffusers")

    page.set_viewport_size({"width": 380, "height": 800})
    page.wait_for_function("document.documentElement.scrollWidth <= 380")
    assert page.locator(".pictures").bounding_box()["y"] < page.locator("#cache").bounding_box()["y"]
    assert not dialogs
    assert [url for url in fetched if url.startswith("http") and not url.startswith(address)] == []
    server.send_signal(signal.SIGTERM)
    assert server.wait(60) == 0


def test_mistakes_end_in_one_line():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        mistakes = {"--port": taken.getsockname()[1], "--auth": "me", "--model": "./nowhere"}
        for cause, flag in zip(("cannot listen", "USER:PASSWORD", "was not found"), mistakes.items(), strict=True):
            result = forked_command("demo", *flag)
            assert (result.returncode, len(result.stderr.splitlines()), cause in result.stderr) == (1, 1, True)
