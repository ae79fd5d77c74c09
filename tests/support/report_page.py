"""Parses the report's HTML."""

import re
from html.parser import HTMLParser


class Page(HTMLParser):
    """Collects the text of each section by its id, and every tag with its attributes."""

    def __init__(self, html):
        super().__init__()
        self.tags, self.text, self._section = [], {None: ""}, None
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))
        self._section = dict(attributes)["id"] if tag == "section" else self._section
        self.handle_data(" ")

    def handle_data(self, data):
        self.text[self._section] = re.sub(r"\s+", " ", self.text.get(self._section, "") + data)
