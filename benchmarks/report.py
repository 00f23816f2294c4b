"""Time `palate explore` as a whole command, and the rendering of its page in Chromium.

python benchmarks/report.py ml-10m
python benchmarks/report.py ml-10m palate-out/report.html     also a page that `run` wrote
"""

import shutil
import statistics
import tempfile
from pathlib import Path

from harness import TableRow, create_parser, describe_machine, format_markdown_table, measure_command_seconds
from playwright.sync_api import Browser, sync_playwright

REPEAT_COUNT = 3
CHROMIUM_FLAGS = ["--disable-gpu", "--disable-background-networking", "--disable-component-update"]


def measure_rendering(browser: Browser, path: Path) -> TableRow:
    """The page records the milliseconds from the start of loading until its last chart was rendered."""
    durations_ms = []
    for _ in range(REPEAT_COUNT):
        with browser.new_page(viewport={"width": 1280, "height": 900}) as page:
            page.goto(path.resolve().as_uri())
            durations_ms.append(int(page.wait_for_selector("body[data-drawn]").get_attribute("data-drawn")))
            chart_count = page.locator(".chart svg").count()
    megabytes = path.stat().st_size / 1e6
    seconds = statistics.median(durations_ms) / 1000
    return {"MB": f"{megabytes:.1f}", "Charts": chart_count, "Render time": f"{seconds:.2f} s"}


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("data", metavar="DATA", help="a data set's name, or a ratings file, directory or ZIP")
    parser.add_argument("pages", metavar="PAGE", nargs="*", type=Path, help="other reports to render")
    parser.add_argument("--chromium", default=shutil.which("chromium"), help="the browser's path")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory, sync_playwright() as playwright:
        seconds = measure_command_seconds(
            "explore", arguments.data, "--out", directory, max_repeats=REPEAT_COUNT
        )
        browser = playwright.chromium.launch(executable_path=arguments.chromium, args=CHROMIUM_FLAGS)
        pages = {"explore": Path(directory, "report.html")} | {str(path): path for path in arguments.pages}
        rows = [{"Page": name} | measure_rendering(browser, path) for name, path in pages.items()]
    print(f"{describe_machine()}. `palate explore` takes {seconds:.2f} s.\n\n{format_markdown_table(rows)}")


if __name__ == "__main__":
    main()
