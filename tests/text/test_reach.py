"""Walks all that a template can get at, where test_chat.py tries the known ways out."""

import types

from jinja2 import Environment, Template, Undefined
from jinja2.runtime import Context

from quantkit.text import renderer

INTERNALS = (types.ModuleType, types.FrameType, types.CodeType, Environment, Template, Context)
EVERY_KIND_OF_VALUE = """
{% macro m() %}{{ keep(caller, varargs, kwargs) }}{% endmacro %}{% call m() %}{% endcall %}
{% block b %}{% for one in messages recursive %}{{ keep(loop, one, one.items()) }}{% endfor %}{% endblock %}
{{ keep(m, self, self.b, messages, namespace(), cycler(1), joiner(), range(1), absent, 1, 1.0, (), 'a',
        'a' | e, 'a'.encode(), messages | map('string'), messages | groupby('role') | first) }}
"""


def test_no_chain_of_attributes_leads_to_pythons_internals():
    template, kept = renderer._compile(EVERY_KIND_OF_VALUE), []
    template.render(messages=[{"role": "user"}], keep=lambda *values: kept.extend(values))
    environment = template.environment
    assert len(kept) == 23
    level = {repr(value): value for value in [*kept, *environment.globals.values()]}
    for _ in range(4):
        assert not [path for path, value in level.items() if isinstance(value, INTERNALS)]
        assert not [
            path for path, value in level.items() if isinstance(value, dict) and "__builtins__" in value
        ]
        level = {
            f"{path}.{name}": found
            for path, value in level.items()
            for name in dir(value)
            if not isinstance(found := environment.getattr(value, name), Undefined)
        }
