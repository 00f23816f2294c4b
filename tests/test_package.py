"""What an installed copy holds."""

import inspect
import zipfile
from pathlib import Path

from hatchling.builders.wheel import WheelBuilder

import palate

ROOT = Path(__file__).parent.parent


def test_wheel_contains_types_templates_and_assets(tmp_path):
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    source = [
        path for path in (ROOT / "src").rglob("*") if path.is_file() and "__pycache__" not in path.parts
    ]
    expected = {path.relative_to(ROOT / "src").as_posix() for path in source}
    assert {"palate/py.typed", "palate/report/templates/page.html"} <= expected
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if name.startswith("palate/")} == expected
    assert Path(wheel).name.startswith(f"palate-{palate.__version__}-")


def test_every_public_name_exists():
    assert all(callable(getattr(palate, name)) for name in palate.__all__)


def test_every_public_call_shows_its_signature():
    public = [getattr(palate, name) for name in palate.__all__ if not name.endswith(("Error", "Warning"))]
    methods = [
        member
        for owner in filter(inspect.isclass, public)
        for name, member in inspect.getmembers(owner, inspect.isfunction)
        if not name.startswith("_")
    ]
    for call in filter(callable, public + methods):
        assert str(inspect.signature(call)).startswith("(")
