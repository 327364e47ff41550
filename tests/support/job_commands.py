"""A script that connects to a live job."""

from html.parser import HTMLParser

CONNECT = "import sys, curator_cluster; print(curator_cluster.connect(*sys.argv[1:]).submit(abs, -2).result())"


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href") or name.startswith("on")]

    def handle_data(self, data):
        self.text += data
