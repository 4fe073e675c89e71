"""What `help` and an editor show."""

import inspect
import pydoc
from dataclasses import fields

import pytest
import torch

import l1sel
from l1sel.options import Options


def shown_by_help(function):
    return " ".join(pydoc.render_doc(function, renderer=pydoc.plaintext).split())


def test_select_shows_every_option_with_its_type_default_and_meaning():
    parameters, text = inspect.signature(l1sel.select).parameters, shown_by_help(l1sel.select)
    assert list(parameters) == ["candidates", "data", *(each.name for each in fields(Options))]
    for each in fields(Options):
        assert parameters[each.name].kind is inspect.Parameter.KEYWORD_ONLY
        assert f"{each.name}: {each.type} = {each.default!r}" in text
        assert f"{each.name}: {each.metadata['meaning']}" in text


def test_select_features_shows_the_options_that_it_takes_and_refuses_the_rest():
    shown = inspect.signature(l1sel.select_features).parameters
    x, y, net = torch.randn(40, 3), torch.randn(40), torch.nn.Linear(3, 1)
    defaults = {name: p.default for name, p in shown.items() if p.kind is p.KEYWORD_ONLY}
    assert l1sel.select_features([x], y, **defaults).winner == 0
    assert "penalty: The L1 penalty" in shown_by_help(l1sel.select_features)
    values = {"head": "fc", "teacher": net, "dense": net, "refit": False}
    for name in (each.name for each in fields(Options) if each.name not in shown):
        with pytest.raises(ValueError, match=name):
            l1sel.select_features([x], y, **{name: values.get(name, 1)})


@pytest.mark.parametrize("name", sorted({*l1sel.__all__} - {"baselines", "theory"}))
def test_every_public_name_has_a_docstring_and_no_hidden_options(name):
    value = getattr(l1sel, name)
    assert inspect.getdoc(value)
    for parameter in inspect.signature(value).parameters.values():
        assert parameter.kind is not parameter.VAR_KEYWORD
        assert parameter.annotation is not parameter.empty
