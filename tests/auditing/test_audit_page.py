"""The audit page, in Chromium."""

import datetime
import json
import re
import shlex
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect, sync_playwright
from scipy.stats import binomtest
from support.audits import LOGS, MARKUP, make_topic_dataset, run_audit
from support.training import make_random_model, make_trainer

from st_hardneg import ANCERefreshCallback, HardNegativeMiner, Recipe, audit, read_review
from st_hardneg.auditing.findings import HEADLINES
from st_hardneg.io.review_sheet import ReviewPair

MEASURE_CONTRAST_JS = """() => {
  const getLuminance = (color) => {
    const [r, g, b] = color.match(/[\\d.]+/g).map((v) => ((v / 255 + 0.055) / 1.055) ** 2.4);
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  };
  const getBackground = (node) => {
    const color = getComputedStyle(node).backgroundColor;
    return color.startsWith("rgba") ? getBackground(node.parentElement) : color;
  };
  const ratios = [...document.querySelectorAll("h1, h2, p, pre, td, dd, a, button:enabled, svg text")].map((node) => {
    const style = getComputedStyle(node);
    const ratio = getLuminance(node.tagName === "text" ? style.fill : style.color) / getLuminance(getBackground(node));
    return Math.max(ratio, 1 / ratio);
  });
  return [Math.min(...ratios), getLuminance(getBackground(document.body))];
}"""
COUNT_CLIPPED_MARKERS_JS = """() => [...document.querySelectorAll("figure circle")].filter((dot) => {
  const box = dot.getBoundingClientRect(), chart = dot.closest("figure > svg").getBoundingClientRect();
  return !(box.top >= chart.top + 8 && box.bottom <= chart.bottom - 34 && box.right <= chart.right);
}).length"""
MEASURE_SLIDER_EXTREMES_JS = f"""() => [...document.querySelectorAll("input[type=range]")].map((slider) => {{
  const boxes = [slider.min, slider.max].map((value) => {{
    Object.assign(slider, {{ value }}).dispatchEvent(new Event("input"));
    return [slider.offsetLeft, slider.offsetWidth];
  }});
  return [...boxes, ({COUNT_CLIPPED_MARKERS_JS})()];
}})"""


@pytest.fixture(scope="module")
def shared_page():
    """One tab for all tests, since each new one starts a renderer process."""
    with sync_playwright() as playwright:
        # A click misses its button while a key's scroll is still being animated.
        flags, errors = ["--disable-gpu", "--disable-smooth-scrolling"], []
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)
        page = browser.new_context(permissions=["clipboard-read", "clipboard-write"]).new_page()
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda message: errors.append(message.text))
        yield page, errors


@pytest.fixture
def page(shared_page, tmp_path):
    page, errors = shared_page
    errors.clear()
    yield page
    (empty_path := tmp_path / "empty.html").touch()
    page.goto(empty_path.as_uri())
    page.evaluate("localStorage.clear()")
    page.set_viewport_size({"width": 1280, "height": 720})
    page.emulate_media(color_scheme="light")
    assert errors == []


@pytest.fixture(scope="module")
def audits():
    """Return one audit per level."""
    noisy = make_topic_dataset(20, 20, 10, " " + "long" * 30)
    clean, unretrievable = make_topic_dataset(200, 1, 1), make_topic_dataset(600, 1, 1)
    return {
        "many": run_audit(*noisy[:3], log_history=LOGS, veto_overlap=False, near_duplicates=0.99),
        "some": run_audit(*(pairs := make_topic_dataset(100, 2, 2))[:3], full_labels=pairs[3]),
        "few": run_audit(*clean[:3], full_labels=clean[3]),
        "unproven": run_audit(*clean[:3]),
        "unclear": run_audit(make_random_model([*unretrievable[1]["anchor"], *unretrievable[2]]), *unretrievable[1:3]),
    }


def open_page(page, result, directory):
    result.save(directory / "audit.html")
    page.goto((directory / "audit.html").as_uri())
    page.wait_for_selector("#review-progress:not(:empty)")


@pytest.mark.parametrize("level", ["many", "some", "few", "unproven", "unclear"])
def test_page_is_legible_at_each_width_and_color_scheme(level, audits, page, tmp_path):
    open_page(page, audits[level], tmp_path)
    assert page.get_attribute("header", "class") == level
    assert not re.search(
        r"NaN|undefined|PAIRS|MODEL|verdict|\bone \w+ positives|\d\.\d (suspected |unlabeled )?(positives|false neg)",
        page.inner_text("body"),
    )
    for width in (400, 1280):
        page.set_viewport_size({"width": width, "height": 800})
        page.evaluate("dispatchEvent(new Event('resize'))")  # the browser's own event waits for the next frame
        for scheme in ("light", "dark"):
            page.emulate_media(color_scheme=scheme)
            contrast, background = page.evaluate(MEASURE_CONTRAST_JS)
            assert contrast >= 4.5 and (background < 0.1) == (scheme == "dark")
        assert page.evaluate("document.documentElement.scrollWidth") == width
        font_sizes = page.eval_on_selector_all("svg text", "nodes => nodes.map(t => 12 * t.getScreenCTM().a)")
        assert min(font_sizes) == pytest.approx(12, abs=0.1)
        assert page.locator("#review-document").bounding_box()["height"] > 11 * 22.5  # lines
        for start_box, end_box, clipped_count in page.evaluate(MEASURE_SLIDER_EXTREMES_JS):
            assert start_box == end_box and start_box[1] >= 200 and clipped_count == 0


def test_sliders_match_charts_after_back_navigation(audits, page, tmp_path):
    open_page(page, audits["many"], tmp_path)
    page.locator("#mining-depth").press("End")
    page.goto("about:blank")
    page.go_back()
    expect(page.locator("#depth-reading")).to_contain_text(f"Of the top {int(page.input_value('#mining-depth')) + 1},")


def test_page_shows_data_source_and_table_descriptions(audits, page, tmp_path):
    open_page(page, replace(audits["many"], data_name="faq.csv", model_name="my-model"), tmp_path)
    assert f"faq.csv with my-model, on {datetime.date.today()}" in page.inner_text("header")
    assert page.locator("#filters th:nth-child(2)").all_inner_texts() == ["Ranked", "Drawn"]
    example = audits["many"].examples[0]
    assert page.locator("#suspects td").all_inner_texts()[3:5] == [
        f"{example.score:.2f}",
        f"{example.positive_score:.2f}",
    ]
    assert "What to do. You need not edit your data" in page.inner_text("#suspects")
    open_page(page, audits["unclear"], tmp_path)
    assert "No document is a confirmed suspect" in page.inner_text("#suspects")


def test_keyboard_review_saves_valid_sheet(page, tmp_path):
    model, pairs, corpus, full_labels = make_topic_dataset(20, 20, 10, ' "=1+1", ünï\ncode')
    result, requests = run_audit(model, pairs, corpus), []
    answers = {(row["anchor"], row["positive"]) for row in full_labels}
    expected_marks = {question: question[:2] in answers for question in result.review_pairs[:60]}
    page.on("request", lambda request: requests.append(request.url))
    page.set_viewport_size({"width": 400, "height": 400})
    open_page(page, result, tmp_path)
    page.keyboard.press("y")  # outside the viewport, so it marks nothing
    page.click("#to-review")
    expect(page.locator("#review-progress")).to_have_text("Question 1 of 200; 0 marked")

    widths = []
    for index, (question, is_relevant) in enumerate(expected_marks.items()):
        assert page.evaluate("getElement('review-document').textContent") == question.document
        page.keyboard.type("ybsB" * (index == 3) + ("y" if is_relevant else "n"))  # first: mark, back, skip, back
        if index % 25 == 9:
            widths.append(page.eval_on_selector_all(".interval i", "nodes => nodes.map(node => node.offsetWidth)"))
            page.reload()
            page.click("#to-review")
            assert_progress(page, index + 2, index + 1)
    assert all(first > second > third for first, second, third in zip(*widths, strict=True))
    top = [
        answer
        for answer, is_top_ranked in zip(expected_marks.values(), result.is_top_ranked, strict=False)
        if is_top_ranked
    ]
    low, high = binomtest(sum(top), len(top)).proportion_ci(method="wilson")
    assert f"{low:.0%} to {high:.0%}), by {len(top)} of" in page.inner_text("#review-top")

    with page.expect_download() as download:
        page.click("#review-save")
    download.value.save_as(sheet := tmp_path / download.value.suggested_filename)
    assert sheet.name == "review.csv" and read_review(sheet).marks == expected_marks
    assert HardNegativeMiner(model, pairs, corpus, calibration=sheet).report.verdicts == 60
    assert set(requests) == {(tmp_path / "audit.html").as_uri()}


def start_review(page, result, directory):
    open_page(page, result, directory)
    page.evaluate("getElement('review').scrollIntoView()")


def enter_keys(page, keys):
    """Dispatch a key event for each of `keys` in one call, which is much faster than real key presses."""
    page.evaluate(
        "keys => keys.forEach(key => document.body.dispatchEvent(new KeyboardEvent('keydown', {key, bubbles: true})))",
        list(keys),
    )


def download_marks(page, directory):
    with page.expect_download() as download:
        page.click("#review-save")
    download.value.save_as(directory / "saved.csv")
    return read_review(directory / "saved.csv").marks


def assert_progress(page, question_number, mark_count):
    expect(page.locator("#review-progress")).to_have_text(f"Question {question_number} of 200; {mark_count} marked")


def test_navigation_keeps_marks_until_they_are_cleared(audits, page, tmp_path):
    start_review(page, audits["many"], tmp_path)
    page.keyboard.type("yysnnbbbbbnssss")  # correct the first mark, then skip past the others
    assert_progress(page, 6, 4)
    questions = audits["many"].review_pairs
    expected = {questions[0]: False, questions[1]: True, questions[3]: False, questions[4]: False}
    assert download_marks(page, tmp_path) == expected
    page.click("#review-first-unmarked")
    assert_progress(page, 3, 4)
    page.keyboard.press("b")
    page.click("#review-clear")
    assert_progress(page, 2, 3)
    for button, question_number, mark_count in [("keep", 2, 3), ("erase", 1, 0)]:
        page.dblclick("#review-restart")
        page.click(f"#review-{button}")
        page.reload()
        assert_progress(page, question_number, mark_count)


def test_narrow_page_shows_the_question_with_its_buttons(audits, page, tmp_path):
    page.set_viewport_size({"width": 400, "height": 700})
    open_page(page, audits["many"], tmp_path)
    page.click("#to-review")
    for selector in ("#review-query", "#review-document", "[data-mark=yes]"):
        expect(page.locator(selector)).to_be_in_viewport(ratio=1)


def test_unseen_question_is_never_marked(audits, page, tmp_path):
    start_review(page, audits["many"], tmp_path)
    page.dblclick("[data-mark=yes]")
    assert_progress(page, 2, 1)
    page.keyboard.down("n")
    page.keyboard.down("n")  # an automatic repeat
    page.keyboard.up("n")
    page.focus("[data-mark=no]")
    page.keyboard.down("Enter")
    page.keyboard.down("Enter")
    page.keyboard.up("Enter")
    page.evaluate("getElement('review-answers').scrollIntoView()")
    page.click("[data-mark=yes]")  # only scrolls the question into view
    for key in ("y", "Enter", "Space"):
        page.focus("[data-mark=no]")
        page.evaluate("getElement('debias').scrollIntoView()")
        page.keyboard.press(key)
    assert_progress(page, 4, 3)
    page.click("[data-mark=yes]")
    page.keyboard.press("Space")  # scrolls, since the click left no focus on the button
    assert_progress(page, 5, 4)


def test_two_tabs_share_their_marks(audits, page, tmp_path):
    start_review(page, audits["many"], tmp_path)
    start_review(other_page := page.context.new_page(), audits["many"], tmp_path)
    enter_keys(other_page, "ssyy")
    assert_progress(page, 1, 2)
    enter_keys(page, "n")
    assert_progress(other_page, 5, 3)
    other_page.close()


def test_marks_saved_by_a_released_page_load(audits, page, tmp_path):
    stored = json.loads((Path(__file__).parents[1] / "stored/release-54326f3/browser-marks.json").read_bytes())
    questions = [ReviewPair(query, text, tuple(positives)) for query, text, positives in stored["questions"]]
    open_page(page, replace(audits["many"], review_pairs=questions), tmp_path)
    for items, progress in [
        (dict.fromkeys(stored["local_storage"], "{"), "Question 1 of 6; 0 marked"),
        (stored["local_storage"], "Question 5 of 6; 3 marked"),
    ]:
        page.evaluate("items => Object.assign(localStorage, items)", items)
        page.reload()
        expect(page.locator("#review-progress")).to_have_text(progress)
    assert download_marks(page, tmp_path) == {questions[0]: True, questions[1]: False, questions[3]: False}


def make_keys(result, top_yes_count):
    """Return a key per question: "y" for the first `top_yes_count` of those from the top ranks, and otherwise "n"."""
    top_indices = [index for index, is_top_ranked in enumerate(result.is_top_ranked[:200]) if is_top_ranked]
    return ["y" if index in top_indices[:top_yes_count] else "n" for index in range(200)]


@pytest.mark.parametrize(
    ("audit_level", "top_yes_count", "header_level", "conclusion"),
    [
        ("many", 0, "few", "Few false negatives"),
        ("unproven", 4, "some", "Some false negatives"),
        ("unclear", 30, "many", "Many false negatives"),
        ("few", 0, "few", "consistent with the 0% from the full labels"),
        ("few", 30, "few", "contradicts the 0% from the full labels"),
    ],
)
def test_review_ends_in_a_conclusion(audit_level, top_yes_count, header_level, conclusion, audits, page, tmp_path):
    start_review(page, result := audits[audit_level], tmp_path)
    enter_keys(page, make_keys(result, top_yes_count))
    low, high = binomtest(top_yes_count, sum(result.is_top_ranked[:200])).proportion_ci(method="wilson")
    for is_reloaded in (False, True) if audit_level == "many" else (False,):
        if is_reloaded:
            page.reload()
        expect(page.locator("#review-progress")).to_have_text("Finished; 200 marked")
        text = page.inner_text("#review-conclusion")
        assert conclusion in text and f"{low:.0%} to {high:.0%}" in text
        assert (page.get_attribute("header", "class"), page.inner_text("h1")) == (header_level, HEADLINES[header_level])
        assert page.is_visible("#next-step") == (audit_level == "few")  # the command without the marks


def test_skipped_review_has_no_conclusion(audits, page, tmp_path):
    start_review(page, audits["many"], tmp_path)
    enter_keys(page, "n" * 8 + "s" * 192)
    assert "Too few marks" in page.inner_text("#review-conclusion") and page.inner_text("h1") == HEADLINES["many"]
    enter_keys(page, "u")
    assert_progress(page, 9, 8)


def test_calibrated_page_keeps_the_marks_of_its_sheet(audits, page, tmp_path):
    model, pairs, corpus, full_labels = make_topic_dataset(20, 20, 10, " " + "long" * 30)
    relevant = set(zip(full_labels["anchor"], full_labels["positive"], strict=True))
    questions = audits["many"].review_pairs
    marks = {question: question[:2] in relevant for question in questions[:120] + questions[300:310]}
    result = run_audit(model, pairs, corpus, calibration=SimpleNamespace(marks=marks), veto_overlap=False)
    start_review(page, result, tmp_path)
    assert_progress(page, 121, 120)
    assert "By 130 marks" in page.inner_text("header") and "verdict" not in page.inner_text("body")
    assert "from the calibration" in page.inner_text("#review-conclusion")
    enter_keys(page, "y")
    assert download_marks(page, tmp_path) == marks | {questions[120]: True}


def test_page_with_a_judge_and_real_logs_follows_contradicting_marks(page, tmp_path):
    model, pairs, corpus, _ = make_topic_dataset(10, 10, 5)
    trainer = make_trainer(model, pairs, tmp_path, callbacks=[ANCERefreshCallback(corpus, every=1)], max_steps=3)
    trainer.train()
    result = run_audit(model, pairs, corpus, calibration=lambda *_: False, log_history=trainer.state.log_history)
    start_review(page, result, tmp_path)
    assert "By 200 judged pairs" in page.inner_text("header") and page.inner_text("h1") == HEADLINES["few"]
    assert "the cheapest interval is 1 step," in page.inner_text("#staleness")
    assert not re.search("NaN|undefined|verdict", page.inner_text("body") + page.inner_html("#staleness"))
    enter_keys(page, "y" * 200)
    assert page.inner_text("h1") == HEADLINES["many"] and "contradicts" in page.inner_text("header")


@pytest.mark.parametrize(("suspect_count", "other_count"), [(0, 0), (0, 25), (1, 24), (25, 0)])
def test_suspect_table_lists_only_suspects(suspect_count, other_count, audits, page):
    examples = audits["many"].examples[: suspect_count + other_count]
    examples = [example._replace(is_suspect=index < suspect_count) for index, example in enumerate(examples)]
    page.set_content(replace(audits["many"], examples=examples, review_pairs=[]).to_html())
    assert [page.locator(f"#{name} tbody tr").count() for name in ("suspects", "outscoring")] == [
        suspect_count,
        other_count,
    ]
    assert ("What to do" if suspect_count else "nothing to correct") in page.inner_text("#suspects")


def test_displayed_commands_run_unchanged(run_cli, working_directory, page):
    (working_directory / "pairs.jsonl").rename(working_directory / "my pairs & more.jsonl")
    (working_directory / "trained").mkdir()
    printed = run_cli(
        "audit 'my pairs & more.jsonl' --model model --corpus corpus.txt --num-negatives 1 --query-prompt 'Q: '"
    )
    page.goto((working_directory / "audit.html").as_uri())
    assert not re.search(r"export_review|full_labels|log_history|ANCE|trainer\.", page.inner_text("body"))
    assert "my pairs & more.jsonl with" in page.inner_text("header")
    page.click("[data-mark=yes]")
    with page.expect_download() as download:
        page.click("#review-save")
    download.value.save_as(working_directory / "review.csv")

    for name, outcome in {"next-step": "from the model's ranks", "calibrated-step": "from 1 verdict"}.items():
        page.click(f"[data-copies={name}]")
        command = page.evaluate("navigator.clipboard.readText()")
        assert command == page.inner_text(f"#{name}") and command in printed
        assert shlex.split(command)[0] == "st-hardneg"
        trained = run_cli(command.removeprefix("st-hardneg"))
        assert outcome in trained and "from 80 documents" in trained
        assert Recipe.from_pretrained(working_directory / "trained-2").miner.num_negatives == 1
        shutil.rmtree(working_directory / "trained-2")


@pytest.mark.parametrize("model_type", ["model", "name", "bm25"])
def test_displayed_python_code_runs_unchanged(model_type, model, model_path, pairs, corpus, page, working_directory):
    encoder, faq, articles = {"model": model, "name": model_path}.get(model_type, model_type), pairs, corpus
    faq = faq.add_column("notes", ["no negative"] * 48)
    del model, pairs, corpus

    prompt = None if model_type == "bm25" else "Q: "

    def has_same_subject(query, _, document):
        return query.split()[-1] in document

    result = audit(
        encoder, faq, articles, num_negatives=1, rank_window=(0, 9), judges=[has_same_subject], query_prompt=prompt
    )
    open_page(page, result, working_directory)
    namespace = {"model": encoder, "pairs": faq, "corpus": articles, "judges": [has_same_subject]}
    exec(page.inner_text("#next-step"), namespace)
    if model_type == "bm25":
        assert namespace["mined"].column_names[-1] == "negative_1"
    else:
        trainer = namespace["trainer"]
        callback = next(callback for callback in trainer.callback_handler.callbacks if hasattr(callback, "report"))
        assert callback.report.documents == 80 and callback.report.rejected["has_same_subject"]
        assert trainer.state.global_step and trainer.args.prompts == {"anchor": "Q: "}


def test_page_size_is_bounded():
    assert (
        len(run_audit(*make_topic_dataset(60, 20, 20, " and more" * 200)[:3], veto_overlap=False).to_html()) < 250_000
    )


def test_sliders_update_charts_without_network_requests(page, tmp_path):
    noisy = make_topic_dataset(20, 20, 10)
    result = run_audit(*noisy[:3], full_labels=noisy[3], log_history=LOGS)
    result.save(tmp_path / "audit.html")
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.goto((tmp_path / "audit.html").as_uri())
    sliders = page.locator("input[type=range]").all()
    assert len(sliders) == 5
    for slider in sliders:
        section, snapshots = slider.locator("xpath=ancestor::section"), []
        for key in ("End", "Home"):
            slider.press(key)
            snapshots.append([node.inner_html() for node in section.locator(".reading, figure > svg").all()])
        assert len(snapshots[0]) == 3 and all(before != after for before, after in zip(*snapshots, strict=True))
    page.fill("#mining-depth", "39")
    true_rate = result.panels["depth"]["true"]["by_depth"][39]
    assert f"the true rate is {int(100 * true_rate + 0.5)}%" in page.inner_text("#depth-reading")
    assert "NaN" not in page.inner_text("body")
    assert requests == [(tmp_path / "audit.html").as_uri()]


@pytest.mark.parametrize("notebook", [False, True])
def test_markup_in_texts_is_escaped(page, notebook):
    def judge(query, positive, document):
        return False

    judge.__name__ = MARKUP
    result = run_audit(*make_topic_dataset(10, 10, 5, " " + MARKUP)[:3], judges=judge, veto_overlap=False)
    page.set_content(result._repr_html_() if notebook else result.to_html())
    frame = page.locator("iframe").element_handle().content_frame() if notebook else page
    suspect = result.suspects[0][0]
    frame.wait_for_selector("#gap-histogram rect")
    cells = frame.locator("#suspects td").all_inner_texts()
    assert cells[:3] == [suspect.query, suspect.positives[0], suspect.document]
    assert MARKUP in cells[0] and MARKUP in frame.inner_text("#filters")
    frame.wait_for_selector("#review-positive:not(:empty)")
    assert frame.inner_text("#review-document") == result.review_pairs[0].document
    frame.click("[data-mark=yes]")
    assert "1 marked" in frame.inner_text("#review-progress")
    assert ("cannot be stored" in frame.inner_text("#review-storage")) or not notebook
    assert frame.evaluate("[window.ran ?? null, document.images.length]") == [None, 0]
    assert "log_history=" in frame.inner_text("#staleness") and not frame.locator("#staleness svg").count()
