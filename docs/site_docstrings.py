"""A Griffe extension that prepares purestep's docstrings and signatures for the site."""

import re
from typing import Any

import griffe

# A doctest runs from its first prompt to the next blank line.
DOCTEST = re.compile(r"^>>> .*(?:\n.+)*", re.MULTILINE)


class ForTheSite(griffe.Extension):
    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        if obj.docstring is not None:
            # Without a fence, Markdown would take the prompts for nested quotations.
            obj.docstring.value = DOCTEST.sub(r"```pycon\n\g<0>\n```", obj.docstring.value)

    def on_function_instance(self, *, func: griffe.Function, **_: Any) -> None:
        # Annotations name private classes, which a reader cannot look up.
        func.returns = None
        for parameter in list(func.parameters):
            parameter.annotation = None
            if parameter.name.startswith("_"):
                del func.parameters[parameter.name]

    def on_attribute_instance(self, *, attr: griffe.Attribute, **_: Any) -> None:
        if "property" in attr.labels:
            attr.annotation = None
