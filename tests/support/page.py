"""A parser for HTML reports."""

from html.parser import HTMLParser
from pathlib import Path


class ReportParser(HTMLParser):
    """The tags, attribute names, text and polyline coordinates of the report at `path`."""

    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text, self.lines = set(), set(), "", []
        self.feed(Path(path).read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes |= {name for name, _ in attributes}
        if tag == "polyline":
            self.lines.append([tuple(map(float, point.split(","))) for point in dict(attributes)["points"].split()])

    def handle_data(self, data):
        self.text += data
