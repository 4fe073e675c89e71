"""A fixture that replaces the HTML report with a stub."""

import pytest

from l1sel.reporting import html_report


@pytest.fixture(autouse=True)
def plain_page(monkeypatch):
    """Skip the plots, which take most of a save's time and have their own tests."""
    monkeypatch.setattr(
        html_report, html_report.render_html.__name__, lambda _: '<meta content="l1sel">'
    )
