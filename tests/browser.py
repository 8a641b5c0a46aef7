"""Chromium, for the tests of the server's page and of the report."""

import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser"))), None)
needs_chromium = pytest.mark.skipif(CHROMIUM is None, reason="needs Chromium on the PATH")

PHONE, DESKTOP = {"width": 390, "height": 740}, {"width": 1200, "height": 800}
at_both_widths = pytest.mark.parametrize("screen", [PHONE, DESKTOP], ids=["phone", "desktop"])


@contextmanager
def chromium():
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


def overflowing(page):
    """Return the elements that reach past a side of the screen, or are scrolled sideways."""
    return page.locator("html, body, body *").evaluate_all(
        """elements => elements.filter(x => {
            const {left, right} = x.getBoundingClientRect();
            const scrolls = x instanceof HTMLElement && x.scrollWidth > x.clientWidth + 1;
            return x.checkVisibility() && (left < 0 || right > innerWidth || scrolls);
        }).map(x => x.outerHTML.slice(0, 80))"""
    )


def is_in_sight(locator):
    """Return whether an element's first line is on the screen, with nothing over it."""
    return locator.evaluate(
        """x => {
            const {left, top, width, height} = x.getClientRects()[0];
            return x.contains(document.elementFromPoint(left + width / 2, top + height / 2));
        }"""
    )
