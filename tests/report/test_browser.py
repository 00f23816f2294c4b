"""The report in real Chromium."""

import re
import zlib

import polars as pl
import pytest

import palate

MARKUP = "</script><img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """Every user id, title and genre contains markup."""
    rows = palate.simulate(300, 60, 9000).to_frame()
    items = rows["item"].value_counts().sort("count", "item", descending=True)["item"]
    titles = [f"{MARKUP} {index}" for index in range(len(items) - 2)] + ["Amélie", "Matrix, The"]
    genres = [[MARKUP, "constructor", "__proto__"][index % 3] for index in range(len(items))]
    catalog = pl.DataFrame(
        {"item": items, "title": titles, "genres": genres, "year": range(1950, 1950 + len(items))}
    )
    rows = rows.with_columns(user=MARKUP + pl.col("user").cast(pl.String))
    output_directory = tmp_path_factory.mktemp("report")
    return palate.run(
        rows, items=catalog, out=output_directory, rank=4, sweeps=30, refit=False, command=MARKUP
    )


def open_report(page, study):
    page.goto(study.files["report"].as_uri())
    page.wait_for_selector("body[data-drawn]")


def test_every_chart_renders_offline_and_markup_is_escaped(page, study):
    open_report(page, study)
    count_marks = "box => [box.dataset.chart, box.querySelectorAll('.role-mark > path').length]"
    mark_counts = dict(page.locator(".chart").evaluate_all(f"boxes => boxes.map({count_marks})"))
    assert mark_counts.keys() == study.charts.keys()
    assert all(mark_counts.values())

    for selector in (
        ".findings",
        "#most_rated_items table",
        "#genre_counts p",
        "#search-results",
        "pre",
    ):
        assert MARKUP in page.locator(selector).first.inner_text()
    labels = page.locator("#genre_counts .role-axis-label").all_text_contents()
    assert all(genre in "".join(labels) for genre in ("</script>", "constructor", "__proto__"))
    page.locator("#item_map .mark-symbol.role-mark path").last.hover(force=True)
    assert MARKUP in page.locator("#vg-tooltip-element.visible").inner_text()

    assert page.locator("img").count() == 0
    assert page.errors == []
    assert page.requested_urls == [study.files["report"].as_uri()]


def test_item_search_matches_titles_at_phone_width(page, study):
    page.set_viewport_size({"width": 360, "height": 740})
    open_report(page, study)
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    for query, title in (("amelie", "Amélie"), ("the matrix", "Matrix, The")):
        page.fill("#search", query)
        item, rating_count, mean = (
            study.tables["per_item"].filter(title=title).select("item", "ratings", "mean").row(0)
        )
        cell_texts = page.locator("#search-results td").all_inner_texts()
        assert cell_texts[:2] == [title, str(item)]
        assert cell_texts[4:] == [str(rating_count), f"{mean:.2f}"]
    page.fill("#search", "no such thing")
    assert page.inner_text("#search-status") == "0 items found."
    assert page.errors == []


def test_charts_render_for_two_ratings(page, tmp_path):
    rows = pl.DataFrame({"user": ["a", "b"], "item": "x", "rating": [3, 3], "time": 10**9})
    study = palate.run(rows, feedback="explicit", out=tmp_path, rank=2, sweeps=4)
    open_report(page, study)
    assert page.locator(".chart svg").count() == len(study.charts)
    assert page.errors == []


@pytest.fixture(scope="module")
def titled_study(tmp_path_factory):
    """Exact titles are the least popular matches, and item 7 has only test ratings."""
    titles = ["Make It Happen (2012)", "It Follows (2012)", "Amazing Spider-Man, The (2012)", "Tie (1990)"]
    titles += ["It (2017)", "2012 (2009)", "Spider-Man (2002)", "Unseen (1980)"]
    train = [(user, item, 4.0) for item in range(7) for user in range(2000 - 100 * item) if item != 3]
    # Means of 4.1649 and 4.125: rounding twice changes the first, and JavaScript rounds the second up.
    train = [(user, item, 4.1649 if item == 0 else rating) for user, item, rating in train]
    train += [(user, 3, 4.125) for user in range(1700)]
    holdout = [(0, 7, 4.0), (1, 7, 4.1), (1999, 6, 4.0)]
    catalog = pl.DataFrame({"item": range(8), "title": titles})
    output_directory = tmp_path_factory.mktemp("titled")
    return palate.run(train, holdout=holdout, items=catalog, models="item", out=output_directory)


def test_item_search_lists_exact_title_first_with_counts_of_all_data(page, titled_study):
    open_report(page, titled_study)
    for query, expected_title, expected_count in (
        ("2012", "2012 (2009)", "1,500"),
        ("It", "It (2017)", "1,600"),
        ("spiderman", "Spider-Man (2002)", "1,401"),
        ("unseen", "Unseen (1980)", "2"),
    ):
        page.fill("#search", query)
        title, _, rating_count, *_ = page.locator("#search-results td").all_inner_texts()
        assert (title, rating_count) == (expected_title, expected_count)


def test_item_search_and_tables_round_means_identically(page, titled_study):
    open_report(page, titled_study)
    for title, expected_mean in (("Make It Happen", "4.16"), ("Tie", "4.12")):
        page.fill("#search", title)
        for selector in ("#search-results tr", "#most_rated_items tr"):
            assert expected_mean in page.locator(selector, has_text=title).locator("td").all_inner_texts()


def test_every_map_point_responds_to_pointer_and_touch(chromium, study):
    with chromium.new_context(has_touch=True, viewport={"width": 1280, "height": 900}) as context:
        page = context.new_page()
        open_report(page, study)
        page.locator("#item_map").scroll_into_view_if_needed()
        points = page.locator("#item_map .mark-symbol.role-mark path").evaluate_all(
            """points => points.map(point => {
                const { x, y, width, height } = point.getBoundingClientRect();
                return [x + width / 2, y + height / 2, point.__data__.datum.title];
            })"""
        )
        assert len(points) == study.tables["item_map"].height
        tooltip_title = page.locator("#vg-tooltip-element.visible td.value").first
        for point_at, targets in ((page.touchscreen.tap, points[::6]), (page.mouse.move, points)):
            for x, y, title in targets:
                point_at(x, y)
                assert tooltip_title.inner_text(timeout=5000) == title


def test_printing_renders_the_remaining_charts_without_timers(page, study):
    page.add_init_script("window.setTimeout = () => {}")
    page.goto(study.files["report"].as_uri())
    assert page.locator(".chart svg").count() < len(study.charts)
    page.pdf()
    assert page.locator(".chart svg").count() == len(study.charts)


def test_printed_report_has_no_blank_or_footer_only_page(page, titled_study):
    open_report(page, titled_study)
    pdf = page.pdf(format="A4")
    streams = map(zlib.decompress, re.findall(rb"(?s)/FlateDecode[^>]*>> stream\n(.*?)\nendstream", pdf))
    text_run_counts = [stream.count(b" Tf\n") for stream in streams if b" Tf\n" in stream]
    assert len(text_run_counts) == len(re.findall(rb"/Type /Page\b", pdf))
    assert min(text_run_counts) > 2  # The footer has at most two lines.
