"""The documentation's examples run, its links resolve, and it covers every option and exception."""

import re
import shlex
import socket
from pathlib import Path

import pytest
import typer.main

import palate
from palate.cli.app import app

PROJECT_ROOT = Path(__file__).parent.parent
PAGES = [PROJECT_ROOT / "README.md", *sorted((PROJECT_ROOT / "docs").glob("*.md"))]
CODE_BLOCK_PATTERN = re.compile(
    r"^(?:<!-- (?P<directive>.*) -->\n+)?```(?P<language>\w*)\n(?P<code>(?s:.*?))^```", re.MULTILINE
)
COMMANDS = typer.main.get_command(app).commands

parametrize_pages = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def read_page(page):
    return page.read_text(encoding="utf-8")


def parse_commands(block):
    """Return the arguments after `palate` on each line of a shell block, up to any pipe or redirection."""
    if block["language"] != "sh":
        return []
    lines = block["code"].replace("\\\n", "").splitlines()
    matches = (re.match(r"(?:\w+=\S+ )*(?:\S*/)?palate ([^|>&]*)", line) for line in lines)
    return [shlex.split(match[1], comments=True) for match in matches if match]


def get_flags(parameter):
    return [name for name in (*parameter.opts, *parameter.secondary_opts) if name.startswith("-")]


def get_heading_anchors(page):
    """Return the anchors that GitHub generates for the headings of `page`."""
    headings = re.findall(r"(?m)^#+ (.+)$", CODE_BLOCK_PATTERN.sub("", read_page(page)))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.fixture
def block_network(monkeypatch):
    def fail_lookup(host, *_, **__):
        pytest.fail(f"An example connects to {host}. Mark it <!-- not run -->.")

    monkeypatch.setattr(socket, "getaddrinfo", fail_lookup)


@parametrize_pages
def test_examples_run_without_errors(page, cli, block_network):
    """Blocks run in order in an empty directory: see "Examples in the docs" in docs/contributing.md."""
    text = read_page(page)
    namespace = {}
    runs_commands = "<!-- commands are run -->" in text
    for block in CODE_BLOCK_PATTERN.finditer(text):
        directive = block["directive"] or ""
        if directive.startswith("file: "):
            Path(directive.removeprefix("file: ")).write_text(block["code"], encoding="utf-8")
        elif block["language"] == "python":
            # The padding makes tracebacks show the page's line numbers.
            padding = "\n" * text.count("\n", 0, block.start("code"))
            code = compile(padding + block["code"], page, "exec")
            if directive != "not run":
                exec(code, namespace)
        elif runs_commands and directive != "not run":
            for arguments in parse_commands(block):
                run_command, _, stderr = cli(*arguments)
                assert run_command == 0, (arguments, stderr)


@parametrize_pages
def test_example_commands_use_only_existing_options(page):
    for block in CODE_BLOCK_PATTERN.finditer(read_page(page)):
        for command_name, *arguments in parse_commands(block):
            if command_name.startswith("-"):
                continue
            known_flags = {
                flag for parameter in COMMANDS[command_name].params for flag in get_flags(parameter)
            }
            used_flags = {
                argument.partition("=")[0] for argument in arguments if re.match("--?[a-z]", argument)
            }
            assert used_flags <= known_flags | {"--help"}


@parametrize_pages
def test_relative_links_resolve_to_files_and_headings(page):
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)", read_page(page)):
        relative_path, _, anchor = link.partition("#")
        target = page.parent / relative_path if relative_path else page
        assert target.exists(), link
        if anchor:
            assert anchor in get_heading_anchors(target), link


@pytest.mark.parametrize("command_name", COMMANDS)
def test_every_command_and_option_is_documented(command_name):
    reference = read_page(PROJECT_ROOT / "docs/commands.md")
    assert f"palate {command_name} " in reference
    for parameter in COMMANDS[command_name].params:
        if flags := get_flags(parameter):
            assert any(re.search(rf"{flag}\b", reference) for flag in flags), flags


@pytest.mark.parametrize("class_name", [name for name in palate.__all__ if name.endswith("Error")])
def test_every_exception_is_documented_with_its_base_class(class_name):
    base_name = getattr(palate, class_name).__base__.__name__
    assert f"| `{class_name}` | `{base_name}` |" in read_page(PROJECT_ROOT / "docs/python.md")
