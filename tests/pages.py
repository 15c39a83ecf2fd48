"""Reads a report as a browser would, with the standard library's parser."""

import base64
import io
from collections import defaultdict
from html.parser import HTMLParser

import numpy as np
import pandas as pd
from PIL import Image


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.paths, self.pictures, self._words = [], [], [], [], []
        self.tables = defaultdict(list)
        self.feed(path.read_text(encoding="utf-8"))
        self.text = " ".join(self._words)

    def handle_starttag(self, tag, attributes):
        attributes = dict(attributes)
        self.tags.append(tag)
        if tag == "path":
            self.paths.append((attributes["class"], attributes["d"]))
        if link := attributes.get("src") or attributes.get("href"):
            self.links.append(link)
            content = io.BytesIO(base64.b64decode(link.partition(",")[2]))
            if "download" in attributes:
                self.tables[attributes["download"][:-4]].append(pd.read_csv(content))
            elif link.startswith(("data:image/png", "data:image/jpeg")):
                self.pictures.append(np.asarray(Image.open(content)))

    def handle_data(self, data):
        self._words += data.split()
