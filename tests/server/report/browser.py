"""Open a page in headless Chromium."""

import os
import shutil
import subprocess
import tempfile
from html.parser import HTMLParser

import pytest

CHROMIUM_FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--enable-logging=stderr",
    "--dump-dom",
]


class ParsedHtml(HTMLParser):
    def __init__(self, markup):
        super().__init__()
        self.tags, self.urls, self._text_nodes = [], [], []
        self.feed(markup)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.urls += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, text):
        self._text_nodes.append(text)

    @property
    def text(self):
        return " ".join(" ".join(self._text_nodes).split())


def open_in_browser(path):
    """Return the DOM that Chromium built from `path`, and its console messages."""
    chromium = shutil.which("chromium") or pytest.skip("chromium is not on the PATH")
    root_flags = ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile_directory:
        command = [
            chromium,
            *CHROMIUM_FLAGS,
            *root_flags,
            f"--user-data-dir={profile_directory}",
            path.as_uri(),
        ]
        process = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True)
    return ParsedHtml(process.stdout), [
        line for line in process.stderr.splitlines() if ":CONSOLE" in line
    ]
