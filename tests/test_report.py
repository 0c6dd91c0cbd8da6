"""The report, opened from disk in real Chromium."""

import shutil

import pytest
import tiny
from conftest import HOSTILE, missing
from playwright.sync_api import expect, sync_playwright
from server import Says

import unmix
from unmix import Survey


@pytest.fixture(scope="module")
def browser():
    path = next(
        filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None
    )
    if not path:
        missing("Chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def page(browser, finished):
    page, problems, url = browser.new_page(color_scheme="light"), [], finished.report.as_uri()
    page.on("pageerror", lambda error: problems.append(error))
    page.on("console", lambda message: problems.append(message.text))
    page.on("request", lambda request: request.url.startswith(url) or problems.append(request.url))
    page.goto(url)
    page.wait_for_selector(".miss")
    yield page
    assert not problems
    page.close()


@pytest.fixture
def survey(finished):
    return Survey.load(finished.report.parent)


def test_the_overview_has_each_score_with_its_baseline_and_judge(page, finished):
    text = page.inner_text("#overview")
    for side in (finished.scores, finished.baseline):
        assert all(f"{score:.2f}" in text for score in side.values())
    assert "words judge" in text and "too rare to ask about" in text
    unclear = sum(not finished.evaluation.clear(key) for key in finished.scores)
    assert page.locator(".caution").count() == unclear
    assert page.locator("figure svg").count() == 3
    assert str(finished.report.parents[2]) not in page.content()


def test_a_link_opens_a_latent_with_its_examples(page, finished, survey):
    latent = 128 + int(survey.counts[128:].argmax())  # not in the first shard
    page.goto(f"{finished.report.as_uri()}#{latent}")
    page.reload()
    expect(page.locator("#feature h1")).to_have_text(f"Latent {latent}")
    first = page.locator("#feature .example .text").first
    assert first.text_content().strip() == survey.top(latent)[0].text.strip()
    assert first.locator("mark").count() == sum(map(bool, survey.top(latent)[0].activations))
    assert page.locator("#feature .histogram div").count() >= 16
    assert "of the maximum" in page.inner_text("#feature") and "Promotes" in page.inner_text(
        "#feature"
    )
    page.locator("#feature a.row").first.click()
    expect(page.locator("#feature h1")).to_have_text(f"Latent {survey.neighbours[latent, 0]}")
    page.go_back()
    expect(page.locator("#feature h1")).to_have_text(f"Latent {latent}")


def test_a_wide_report_loads_only_the_pages_that_are_opened(browser, folder, survey, monkeypatch):
    monkeypatch.setattr("unmix.reports.browser.INLINE", 128)
    path, latent = (
        unmix.report(folder, out=folder / "a #1.html"),
        128 + int(survey.counts[128:].argmax()),
    )
    page, asked = browser.new_page(), []
    page.on("request", lambda request: asked.append(request.url.rpartition("/")[2]))
    page.goto(f"{path.as_uri()}#{latent}")
    first = page.locator("#feature .example .text").first
    expect(first).to_have_text(survey.top(latent)[0].text.strip())
    assert "1.js" in asked and not {"0.js", "search.js"} & set(asked)
    page.fill("#search", survey.fires_on(latent)[0])
    expect(page.locator("#found")).not_to_have_text("256 found")
    expect(page.locator(f"#list a[href='#{latent}']")).to_have_count(1)
    shutil.rmtree(folder / "a #1-data")
    page.reload()
    expect(page.locator(".caution").first).to_contain_text("must stay beside this file")
    page.close()


def test_search_and_sorting(page, survey):
    page.click("#to-features")
    first = page.locator("#list .row").first
    page.select_option("#order", "frequent")
    expect(first.locator(".number")).to_have_text(str(int(survey.counts.argmax())))
    page.select_option("#order", "best")
    page.fill("#search", "201")
    expect(first.locator(".number")).to_have_text("201")
    word = next(w for i in range(256) for w in survey.fires_on(i)[:1] if len(w) == 5).strip()
    page.fill("#search", word.upper())
    expect(first.locator(".token").first).to_have_text(word)
    page.fill("#search", "(no such text")
    expect(page.locator("#found")).to_have_text("0 found")


def test_corpus_text_stays_text(page):
    assert "<b>words.jsonl" in page.inner_text(".lead")
    page.click("#to-features")
    page.fill("#search", HOSTILE[:13])
    expect(page.locator("#found")).not_to_have_text("Searching…")
    page.locator("#list .row").first.click()
    expect(page.locator("#feature")).to_contain_text(HOSTILE[:13])
    assert page.locator("img").count() == 0 and page.evaluate("window.hit") is None


def test_dark_mode_reaches_the_figures(page):
    def colours():
        style = "(element, name) => getComputedStyle(element)[name]"
        places = {"body": "backgroundColor", "svg text": "fill"}
        return [page.locator(at).first.evaluate(style, name) for at, name in places.items()]

    light = colours()
    page.click("#theme")
    assert all(a != b for a, b in zip(light, colours(), strict=True))


def test_it_fits_a_phone(page):
    page.set_viewport_size({"width": 380, "height": 700})
    for link in ("#to-overview", "#to-features"):
        page.click(link)
        assert page.evaluate("document.documentElement.scrollWidth") <= 380


def test_labels_and_self_explanations_are_shown_searched_and_stay_text(browser, server, folder):
    latent = int(Survey.load(folder).counts.argmax())
    server.script = lambda _: Says(f"LABEL: Zebras {HOSTILE}\nANSWER: none")
    unmix.explain(folder, latent, judge="openai:m")
    found = unmix.self_explain(folder, [latent])
    assert found.explanations[0].label.startswith("Zebras")
    page, problems = browser.new_page(), []
    page.on("pageerror", lambda error: problems.append(error))
    page.goto(found.report.as_uri())
    page.click(f"#overview a[href='#{latent}']")
    expect(page.locator(".meaning").first).to_contain_text(f"{HOSTILE}Written by openai:m")
    expect(page.locator(".meaning").nth(1)).to_contain_text("not model-written")
    assert page.locator(".meaning tr").count() == 33 and page.locator("td.best").count() == 2
    page.fill("#search", "zebra")
    expect(page.locator("#found")).to_have_text("1 found")
    assert not problems and page.locator("img").count() == 0


def test_a_comparison_leads_to_each_dictionarys_features(browser, compared):
    page, problems = browser.new_page(viewport={"width": 380, "height": 700}), []
    page.on("pageerror", lambda error: problems.append(error))
    page.on("console", lambda message: problems.append(message.text))
    page.goto(compared.report.as_uri())
    text = page.inner_text("main")
    assert "cannot tell apart" in text and "words judge" in text and "<b>words.jsonl" in text
    assert page.locator("figure svg").count() == 2
    assert page.evaluate("document.documentElement.scrollWidth") <= 380
    for target in page.locator("a").evaluate_all("links => links.map(a => a.getAttribute('href'))"):
        assert (compared.report.parent / target.partition("#")[0]).is_file()
    page.click("text=neurons at")
    expect(page.locator("#feature h1")).to_contain_text("Latent")
    assert not problems


def test_a_probes_report_shows_its_findings_and_keeps_text_as_text(browser, probe_folder):
    found = unmix.monitor(probe_folder, rate=0.1, test=tiny.labelled(60, 2))
    page, problems = browser.new_page(), []
    page.on("pageerror", lambda error: problems.append(error))
    page.on("console", lambda message: problems.append(message.text))
    page.goto(found.report.as_uri())
    expect(page.locator("h1")).to_contain_text("<b>$x^$")
    expect(page.locator(".conclusion")).to_contain_text("None of this shows that the model uses")
    expect(page.locator("td.text").first).to_contain_text(HOSTILE)
    expect(page.locator("figure svg")).to_have_count(3)
    expect(page.get_by_text(f"{found.heldout.recall.value:.3f}").first).to_be_visible()
    assert not problems and page.evaluate("window.hit") is None


def test_a_steering_report_plots_the_price_and_sets_samples_side_by_side(browser, steered):
    page = browser.new_page()
    page.goto(steered.report.as_uri())
    expect(page.locator("figure svg")).to_have_count(2)
    sample = page.locator(".miss").first
    expect(sample).to_contain_text(HOSTILE)
    assert len({side.bounding_box()["y"] for side in sample.locator(".label").all()}) == 1
    assert sample.locator(".label").count() == 4 and page.evaluate("window.hit") is None


def test_a_sheet_keeps_text_as_text_and_links_to_a_latent_by_a_relative_path(
    browser, finished, model_folder, tmp_path
):
    found = unmix.attribute(
        finished.report.parent, f"{HOSTILE} $x^$", top=3, model=model_folder, out=tmp_path / "a #b"
    )
    page = browser.new_page()
    page.goto(found.report.as_uri())
    expect(page.locator("figure svg")).to_have_count(1)
    assert page.evaluate("window.hit") is None and "file:" not in page.content()
    page.locator("td a").first.click()
    expect(page.locator("#feature h1")).to_have_text(f"Latent {found.causes[0].latent}")
