"""The web page, in Chromium."""

import json
import os
import re

import numpy as np
import polars as pl
import pytest
from playwright.sync_api import expect
from server_fixtures import HTML_INJECTION, LETTERBOXD_EXPORT, get_model_with_titles, start_server

import palate

TOKEN = "a-long-test-token"

expect.set_options(timeout=20_000)


@pytest.fixture(scope="module")
def server_url(tmp_path_factory):
    path = tmp_path_factory.mktemp("served") / "m.palate"
    get_model_with_titles().save(path)
    with start_server(path) as server:
        yield server.url


@pytest.fixture
def app_page(page, server_url):
    page.goto(server_url)
    expect(page.locator("#list li")).to_have_count(10)
    yield page
    assert page.errors == []
    assert all(url.startswith(server_url) for url in page.requested_urls)


def get_recommended_titles(page):
    return page.locator("#list .title").all_inner_texts()


def search_for_card(page, text, title):
    page.get_by_role("searchbox").fill(text)
    expect(page.locator("#show-starters")).to_have_attribute("aria-pressed", "false")
    card = page.locator("#rating-list li").first
    expect(card).to_contain_text(title)
    return card


def test_rating_a_search_result_updates_recommendations_and_explanation(app_page):
    expect(app_page.locator("#rating-list li")).to_have_count(24)
    initial_titles = get_recommended_titles(app_page)
    search_for_card(app_page, "harbour", "Harbour Lights").get_by_label("5 of 5 stars").click()
    expect(app_page.locator("#list-note")).to_contain_text("From your 1 rating")
    expected = get_model_with_titles().recommend(ratings={"The Harbour Lights": 5})
    assert initial_titles != get_recommended_titles(app_page) == expected["title"].to_list()
    expect(app_page.locator("#list")).to_contain_text("Because you rated The Harbour Lights")
    expect(app_page.locator("#list .prediction").first).to_contain_text(f"{expected['prediction'][0]:.1f}")

    app_page.locator("#list li").first.get_by_text("Why?").click()
    expect(app_page.locator("#why")).to_contain_text("You gave 5★ to The Harbour Lights")
    expect(app_page.locator("#why .total")).to_contain_text(f"{expected['prediction'][0]:.2f}")
    most_similar_title = get_model_with_titles().similar(expected["item"][0])["title"][0]
    app_page.locator("#similar .title").first.click()
    expect(app_page.locator("#item-title")).to_have_text(most_similar_title)

    app_page.reload()
    expect(app_page.locator("#list-note")).to_contain_text("From your 1 rating")


def test_uploaded_export_and_filters_determine_recommendations(app_page):
    export = {"name": "ratings.csv", "mimeType": "text/csv", "buffer": LETTERBOXD_EXPORT.encode()}
    app_page.locator("#upload").set_input_files(export)
    expect(app_page.locator("#list-note")).to_contain_text("From your 2 ratings")
    app_page.get_by_text("What was left out").click()
    expect(app_page.get_by_text("A Film Nobody Made")).to_be_visible()

    genre = app_page.locator("#filters option").nth(1).inner_text()
    app_page.get_by_label("Genre").select_option(genre)
    app_page.get_by_label("From").fill("1990")
    ratings = {"The Harbour Lights": 4.5, "Señor Winter": 1}
    expected = (
        get_model_with_titles().recommend(ratings=ratings, genre=genre, year="1990-")["title"].to_list()
    )
    assert expected
    expect(app_page.locator("#list .title")).to_have_text(expected)


def test_dropped_imdb_export_is_imported_and_rescaled(app_page):
    text = (
        "Const,Your Rating,Date Rated,Title,Title Type,Year\ntt0000001,8,2025-03-09,Señor Winter,Movie,2004\n"
    )
    data_transfer = app_page.evaluate_handle(
        "text => { const all = new DataTransfer(); all.items.add(new File([text], 'a.csv')); return all }",
        text,
    )
    app_page.dispatch_event("body", "drop", {"dataTransfer": data_transfer})
    expect(app_page.locator("#list-note")).to_contain_text("From your 1 rating")
    expect(app_page.locator("#rating-list li")).to_have_count(1)
    expect(app_page.locator("#rating-list").get_by_label("4 of 5 stars")).to_have_attribute(
        "aria-pressed", "true"
    )


def test_page_is_operable_by_keyboard(app_page):
    for _ in range(2):
        app_page.keyboard.press("Tab")
    app_page.keyboard.type("winter")
    app_page.keyboard.press("Enter")
    expect(app_page.locator("#rating-list .star").first).to_be_focused()
    app_page.wait_for_timeout(300)  # A pending debounced search must not move the focus.
    for key in "ArrowRight", "ArrowRight", "Enter":
        app_page.keyboard.press(key)
    expect(app_page.locator("#rating-list .star").nth(2)).to_have_attribute("aria-pressed", "true")
    for key in "Shift+Tab", "Enter":
        app_page.keyboard.press(key)
    expect(app_page.get_by_role("dialog")).to_contain_text("Señor Winter")
    app_page.keyboard.press("Escape")
    expect(app_page.locator("#rating-list .title").first).to_be_focused()


def test_html_in_title_is_escaped_and_fits_narrow_viewport(app_page):
    app_page.set_viewport_size({"width": 340, "height": 700})
    card = search_for_card(app_page, "script img src onerror", HTML_INJECTION)
    card.get_by_label("5 of 5 stars").click()
    expect(app_page.locator("#list")).to_contain_text(f"Because you rated {HTML_INJECTION}")
    card.locator(".title").click()
    expect(app_page.locator("#item-title")).to_contain_text(HTML_INJECTION)
    assert app_page.locator("img").count() == 0
    assert app_page.evaluate("document.documentElement.scrollWidth") <= 340


def make_stored_rows(ratings_by_index):
    """Return localStorage rows for the items at these indices of the onboarding list."""
    items = get_model_with_titles().starters()
    return [
        {"item": str(items["item"][index]), "title": items["title"][index], "rating": rating}
        for index, rating in ratings_by_index.items()
    ]


def store_rows_and_reload(page, rows, key="palate ratings 0.5 to 5"):
    page.evaluate("([key, value]) => localStorage.setItem(key, value)", [key, json.dumps(rows)])
    page.reload()


def upload_file(page, content, name="ratings.csv", media_type="text/csv"):
    buffer = content if isinstance(content, bytes) else content.encode()
    page.locator("#upload").set_input_files({"name": name, "mimeType": media_type, "buffer": buffer})


def get_stored_ratings(page):
    return [row["rating"] for row in page.evaluate("JSON.parse(localStorage['palate ratings'])")]


def fail_next_request(page, route_name):
    page.route(f"**/{route_name}*", lambda route: route.fulfill(body="Bad gateway"), times=1)


def test_back_returns_to_previous_item_and_then_to_list(app_page, server_url):
    title = app_page.locator("#item-title")
    first_title = get_recommended_titles(app_page)[0]
    app_page.locator("#list .title").first.click()
    second_title = app_page.locator("#similar .title").first.inner_text()
    app_page.locator("#similar .title").first.click()
    expect(title).to_have_text(second_title)
    second_url = app_page.url
    app_page.go_back()
    expect(title).to_have_text(first_title)
    app_page.go_back()
    expect(app_page.get_by_role("dialog")).to_be_hidden()
    expect(app_page.locator("#list .title").first).to_be_focused()

    app_page.goto(second_url)  # As from a link, with no history state.
    expect(title).to_have_text(second_title)
    app_page.get_by_role("button", name="Close").click()
    expect(app_page).to_have_url(server_url.rstrip("/") + "/")


def test_invalid_year_shows_hint_and_filters_survive_reload(app_page):
    genre = app_page.locator("#filters option").nth(1).inner_text()
    titles = app_page.locator("#list .title")

    def expect_list(**filters):
        expected = get_model_with_titles().recommend(ratings={}, genre=genre, **filters)
        expect(titles).to_have_count(len(expected))
        for card, item in zip(app_page.locator("#list li").all(), expected["item"], strict=True):
            expect(card).to_have_attribute("data-item", str(item))

    app_page.get_by_label("From").fill("90")
    app_page.get_by_label("Genre").select_option(genre)
    expect(app_page.locator("#year-hint")).to_contain_text("four digits")
    expect(app_page.get_by_label("From")).to_have_attribute("aria-invalid", "true")
    expect_list()
    app_page.get_by_label("From").fill("1970")
    app_page.get_by_label("To", exact=True).fill("1960")
    expect(app_page.locator("#year-hint")).to_contain_text("1970 is after 1960")
    app_page.get_by_label("To", exact=True).fill("1995")
    app_page.get_by_role("searchbox").fill("harbour")
    app_page.reload()
    expect_list(year="1970-1995")
    expect(app_page.locator("#rating-list li").first).to_contain_text("Harbour Lights")
    expect(app_page.locator("#year-hint")).to_be_hidden()


@pytest.mark.parametrize("has_touch", [False, True])
def test_second_press_gives_half_star_to_same_card_and_can_be_undone(chromium, server_url, has_touch):
    viewport = {"width": 390 if has_touch else 1280, "height": 800}
    with chromium.new_page(viewport=viewport, has_touch=has_touch, is_mobile=has_touch) as page:
        page.goto(server_url)
        star = page.locator("#list li").nth(5).get_by_label("4 of 5 stars")
        star.evaluate("star => scrollBy(0, star.getBoundingClientRect().bottom - innerHeight + 25)")
        titles = get_recommended_titles(page)
        box = star.bounding_box()
        press = page.touchscreen.tap if has_touch else page.mouse.click
        for expected_rating in 4, 3.5:
            press(box["x"] + 10, box["y"] + 10)
            expect(page.locator("#undo-message")).to_contain_text(f"{expected_rating}★")
            page.wait_for_timeout(200)  # A refresh would arrive within this time.
        assert get_stored_ratings(page) == [3.5]
        assert (get_recommended_titles(page), star.bounding_box()) == (titles, box)

        if has_touch:
            page.get_by_role("button", name="Update list").tap()
        else:
            page.mouse.move(5, 5)
        expect(page.locator("#list-note")).to_contain_text("From your 1 rating")
        assert titles[5] not in get_recommended_titles(page)
        page.get_by_role("button", name="Undo").click()
        expect(page.locator("#list .title")).to_have_text(titles)
        assert get_stored_ratings(page) == []


def test_ratings_tab_follows_edits_and_focus_is_kept(app_page):
    app_page.locator("#show-rated").click()
    title = get_recommended_titles(app_page)[2]
    app_page.locator("#list .title").nth(2).press("Enter")
    app_page.locator("#item-stars").get_by_label("5 of 5 stars").press("Enter")
    expect(app_page.locator("#rating-list .title")).to_have_text([title])
    expect(app_page.locator("#list-note")).to_contain_text("From your 1 rating")
    app_page.keyboard.press("Escape")
    expect(app_page.locator("#list .title").nth(2)).to_be_focused()

    app_page.get_by_role("button", name="Show more").press("Enter")
    expect(app_page.locator("#list .title").nth(10)).to_be_focused()
    assert len(set(get_recommended_titles(app_page))) == 20
    app_page.keyboard.press("Control+z")
    expect(app_page.locator("#rating-list li")).to_have_count(0)


def test_reasons_show_their_ratings_and_are_positive_in_explanation(app_page):
    rows = make_stored_rows(dict(enumerate([5, 1, 4.5, 1, 4, 2, 5, 1, 4, 1.5])))
    store_rows_and_reload(app_page, rows)
    expect(app_page.locator("#list-note")).to_contain_text("From your 10 ratings")
    cards = app_page.locator("#list li:has(cite)")
    assert cards.count() >= 3
    for card in cards.all()[:4]:
        names = card.locator("cite").all_inner_texts()
        ratings = [text.strip("()") for text in card.locator(".given-rating").all_inner_texts()]
        card.get_by_text("Why?").click()
        expected = [f"You gave {rating} to {name}" for name, rating in zip(names, ratings, strict=True)]
        expect(app_page.locator("#why .positive.reason td:first-child")).to_have_text(expected)
        app_page.go_back()


@pytest.mark.parametrize(
    ("old_scale", "old_rating", "expected_stars"), [("0.5 to 5", 4, 4), ("1 to 5", 2, 2), ("1 to 10", 10, 5)]
)
def test_ratings_stored_per_scale_survive_scale_change(app_page, old_scale, old_rating, expected_stars):
    store_rows_and_reload(app_page, make_stored_rows({0: old_rating}), f"palate ratings {old_scale}")
    cards = app_page.locator("#rating-list li")
    cards.nth(1).get_by_label("3 of 5 stars").click()
    app_page.reload()
    expect(app_page.locator("#list-note")).to_contain_text("From your 2 ratings")
    expect(cards.first.get_by_label(f"{expected_stars} of 5 stars")).to_have_attribute("aria-pressed", "true")
    assert get_stored_ratings(app_page) == [old_rating, 3]


def test_import_errors_give_advice_for_visitors(page, server_url):
    page.goto(server_url)
    expect(page.locator("#list li")).to_have_count(10)
    watchlist = "Date,Name,Year,Letterboxd URI\n2024-03-09,Senor Winter,2004,https://boxd.it/b\n"
    for upload, expected_advice in [
        ((b"\x89PNG\r\n\x1a\n" + bytes(range(256)), "poster.png", "image/png"), "not a table of ratings"),
        (("title,rating\nSenor Winter,9\n",), "Change the file's ratings to 0.5 to 5"),
        (("title,rating\nSeñor Winter,4\n".encode("cp1252"),), "CSV UTF-8"),
        (("title,rating\nSenor Winter,good\n",), "is not a number"),
        ((watchlist,), "It is a watchlist"),
    ]:
        upload_file(page, *upload)
        expect(page.locator("#import-status")).to_contain_text(expected_advice)
        assert not re.search(r'`|--|": |encoding', page.locator("#import-status").inner_text())


def test_import_reports_replaced_ratings_and_lists_newest_first(app_page):
    search_for_card(app_page, "winter", "Señor Winter").get_by_label("5 of 5 stars").click()
    upload_file(app_page, LETTERBOXD_EXPORT + "2023-01-01,Twin Peaks of Salt,1971,https://boxd.it/d,3\n")
    app_page.get_by_text("The file replaced 1 earlier rating").click()
    expect(app_page.get_by_text("Señor Winter (2004): 5 became 1")).to_be_visible()
    expected = ["Señor Winter (2004)", "The Harbour Lights (1996)", "Twin Peaks of Salt (1971)"]
    expect(app_page.locator("#rating-list .title")).to_have_text(expected)
    app_page.get_by_role("button", name="Undo").click()
    assert get_stored_ratings(app_page) == [5]


def test_failed_requests_show_error_and_can_be_retried(app_page):
    retry_button = app_page.get_by_role("button", name="Retry")
    fail_next_request(app_page, "match")
    store_rows_and_reload(app_page, make_stored_rows({0: 5}))
    expect(app_page.locator("#errors")).to_contain_text("Your ratings are safe")
    app_page.locator("#rating-list li").nth(1).get_by_label("4 of 5 stars").click()
    expect(app_page.locator("#list li")).to_have_count(0)
    retry_button.click()
    expect(app_page.locator("#list-note")).to_contain_text("From your 2 ratings")

    fail_next_request(app_page, "explain")
    app_page.locator("#list .title").first.click()
    expect(app_page.get_by_role("dialog")).to_contain_text("The explanation could not be loaded")
    retry_button.click()
    expect(app_page.locator("#why .total")).to_be_visible()
    expect(retry_button).to_have_count(0)


@pytest.fixture(scope="module")
def product_server_url(tmp_path_factory):
    """A server with a token, whose items have text ids, no titles and ratings of 1 to 10."""
    generator = np.random.default_rng(0)
    rows = [
        (user, f"SKU-{1000 + item}", int(generator.integers(1, 11)))
        for user in range(40)
        for item in generator.choice(30, 12, replace=False)
    ]
    ratings = pl.DataFrame(rows, schema=["user", "item", "rating"], orient="row")
    path = tmp_path_factory.mktemp("products") / "m.palate"
    palate.fit(ratings, "regularised").save(path)
    with start_server(path, env=os.environ | {"PALATE_TOKEN": TOKEN}) as server:
        yield server.url


def test_product_model_has_id_search_labeled_stars_and_no_film_wording(chromium, product_server_url):
    with chromium.new_page(http_credentials={"username": "any", "password": TOKEN}) as page:
        page.goto(product_server_url)
        expect(page.locator("#scale-note")).to_contain_text("1 to 10")
        for query, expected_count in ("sku-1007", 1), ("102", 10), ("1007", 1):
            page.get_by_role("searchbox").fill(query)
            expect(page.locator("#rating-list li")).to_have_count(expected_count)
        expect(page.locator("#rating-list .title")).to_have_text(["SKU-1007"])
        star = page.locator("#rating-list").get_by_label("8 of 10")
        expect(star).to_have_attribute("data-value", "8")
        star.dblclick()
        expect(star).to_have_attribute("data-value", "7")
        expect(page.locator("#list-note")).to_contain_text("From your 1 rating")
        assert not re.search("Letterboxd|IMDb|film", page.locator("body").inner_text())


def test_missing_token_shows_sign_in_page(chromium, product_server_url):
    with chromium.new_page(http_credentials={"username": "any", "password": "incorrect"}) as page:
        assert page.goto(product_server_url).status == 401
        expect(page.get_by_role("heading")).to_have_text("This page needs a token")
        expect(page.locator("body")).to_contain_text("the token as the password")
