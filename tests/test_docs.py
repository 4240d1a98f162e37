"""The reference pages list what the code declares."""

import re
from pathlib import Path

import pytest

from lgmf_client.enforcement.policy import Policy
from lgmf_core.protocol import messages
from lgmf_core.study import Study
from lgmf_core.support.settings import Settings

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *ROOT.glob("docs/*.md")]


def iter_setting_keys(settings, prefix=""):
    for name, value in settings:
        if isinstance(value, Settings):
            yield from iter_setting_keys(value, f"{prefix}{name}.")
        else:
            yield prefix + name


@pytest.mark.parametrize(("page", "settings"), [("study.md", Study()), ("privacy.md", Policy())])
def test_every_setting_is_documented(page, settings):
    text = (ROOT / "docs" / page).read_text()
    assert [key for key in iter_setting_keys(settings) if f"`{key}`" not in text] == []


def test_every_message_is_documented_with_its_sensitivity():
    lines = (
        (ROOT / "docs" / "protocol.md").read_text().partition("## Every message")[2].splitlines()
    )
    for name, query in messages.QUERY_TYPES.items():
        [row] = [line for line in lines if re.match(rf"\|[^|]*`{name}`", line)]
        documented_sensitivity = {"1": 1, "2": 2, "√2": 2**0.5}.get(row.split("|")[-2].strip())
        assert documented_sensitivity == pytest.approx(getattr(query, "sensitivity", None)), name


def list_anchors(page):
    headings = re.findall(r"(?m)^#+ (.+)", page.read_text())
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_link_targets_and_anchors_exist():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", page.read_text()):
            path = page.parent / target if target else page
            assert path.exists(), (page.name, target)
            assert not anchor or anchor in list_anchors(path), (page.name, target, anchor)
