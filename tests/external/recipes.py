"""The code blocks of the manual's recipes."""

import re

from tests.external.programs import CHECKOUT

PAGE = (CHECKOUT / "docs/recipes.md").read_text()


def code_under(heading, page=PAGE):
    (section,) = re.findall(rf"^### {heading}\n(.*?)(?=^##+ |\Z)", page, re.M | re.S)
    (code,) = re.findall(r"^```\w+\n(.*?)^```", section, re.M | re.S)
    return code
