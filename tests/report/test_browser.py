import shutil

import pytest
from helpers import make_folders
from report.browser import Browser
from report.support import HOSTILE, LOGS, edit_json, make_run, report

# Whatever reaches past its card, other than within a table that scrolls.
SPILLING = """[...document.querySelectorAll('.card :is(text, img, dd, p, .key, .scroll)')].filter(part => {
    const box = part.getBoundingClientRect(), card = part.closest('.card').getBoundingClientRect();
    return !part.parentElement.closest('.scroll') && (box.left < card.left || box.right > card.right);
}).map(part => part.outerHTML)"""


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    if not (program := shutil.which("chromium")):
        pytest.skip("needs Chromium; .ci/services installs it")
    browser = Browser(program, tmp_path_factory.mktemp("profile"))
    yield browser
    browser.close()


def check(browser, path):
    """Returns the page's visible text."""
    browser.open(path)
    for width, scheme, background in (
        (320, "dark", "rgb(14, 18, 25)"),
        (1400, "light", "rgb(245, 246, 249)"),
    ):
        browser.show_as(width, scheme)
        assert (
            browser.evaluate("document.documentElement.scrollWidth - document.documentElement.clientWidth")
            == 0
        )
        assert browser.evaluate(SPILLING) == []
        assert browser.evaluate("getComputedStyle(document.body).backgroundColor") == background
    assert (
        browser.evaluate("[...document.querySelectorAll('.line')].filter(l => l.getTotalLength()).length")
        >= 4
    )
    assert browser.evaluate("document.querySelectorAll('script, body style, [onerror]').length") == 0
    assert browser.evaluate("window.hacked") is None
    assert browser.heard("Log.entryAdded", "Runtime.consoleAPICalled", "Runtime.exceptionThrown") == []
    urls = [event["request"]["url"] for event in browser.heard("Network.requestWillBeSent")]
    assert [url for url in urls if not url.startswith("data:")] == [path.as_uri()]
    return browser.evaluate("document.body.innerText")


def test_hostile_names_stay_text(browser, tmp_path):
    settings = {"network": HOSTILE[1], HOSTILE[2]: HOSTILE[4]}
    folder = make_run(tmp_path / HOSTILE[1], hosts=HOSTILE, names=HOSTILE, resumed_at=[1], **settings)
    edit_json(folder / "summary.json", status=HOSTILE[0], error=HOSTILE[2])
    report(tmp_path / "one.html", folder)
    text = check(browser, tmp_path / "one.html")
    assert all(name in text for name in HOSTILE)


def test_a_comparison_with_many_classes_and_a_log(browser, tmp_path):
    large = make_run(tmp_path / HOSTILE[4][:200], names=[f"class {n}" for n in range(1000)], speed=123456)
    report(tmp_path / "all.html", large, make_run(tmp_path / "two", hosts="ab"), LOGS / "dist_sync.log")
    assert "Scaling efficiency" in check(browser, tmp_path / "all.html")


def test_pictures_are_shown(browser, train_here, tmp_path):
    data = make_folders(tmp_path / "data", 3, ["red", HOSTILE[1], HOSTILE[2]])
    (data / "red/0.png").rename(data / "red" / f"{HOSTILE[1]}.png")
    flags = ["--network", "mlp", "--initializer", "zero", "--lr", 0, "--epochs", 2, "--batch-size", 3]
    report(tmp_path / "one.html", train_here("--data-train", data, "--data-val", data, *flags), "--images")
    assert f"taken for {HOSTILE[1]}" in check(browser, tmp_path / "one.html")
    assert browser.evaluate("[...document.images].map(image => image.naturalWidth)") == [12] * 6
