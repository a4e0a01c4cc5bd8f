"""Gives the API reference the signatures of attrs classes, which exist only at run time."""

import inspect

import attrs
import griffe


class AttrsSignatures(griffe.Extension):
    def on_class(self, *, cls, **kwargs):
        actual = griffe.dynamic_import(cls.path)
        if not attrs.has(actual) or "__init__" in cls.members:
            return
        parameters = [
            griffe.Parameter(
                p.name,
                kind=griffe.ParameterKind[p.kind.name.lower()],
                default=None if p.default is p.empty else _shown(p.default),
            )
            for p in inspect.signature(actual.__init__).parameters.values()
        ]
        init = griffe.Function("__init__", parameters=griffe.Parameters(*parameters))
        cls.set_member("__init__", init)


def _shown(default):
    return "..." if default is attrs.NOTHING else repr(default)
