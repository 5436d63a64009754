import ast
import copy
from functools import partial
from itertools import permutations
from pathlib import Path

import pytest
import torch
from torch import nn

import treadle
from treadle.model.replacing import Change, change_forward, changed_forwards, computes_as_its_class, undo_changes


def named(name):
    return lambda x: [name]


def wrapper(name):
    return lambda forward, x: [name, *forward(x)]


@pytest.mark.parametrize("order", list(permutations(range(4)))[::5])
def test_the_order_in_which_changes_are_made_does_not_matter(order):
    changes = [
        (Change.FUSED, named("fused")),
        (Change.SPLIT, named("split")),
        (Change.ROUTING, wrapper("routing")),
        (Change.CHECKPOINTING, wrapper("checkpointing")),
    ]
    module = nn.Identity()
    for index in order:
        change_forward(module, *changes[index])
    assert module(None) == ["checkpointing", "routing", "split"]


def test_a_change_for_one_block_is_undone_even_after_an_error():
    module = nn.Identity()
    with pytest.raises(KeyError), changed_forwards(Change.DECODING, {module: named("decoding")}):
        assert module(None) == ["decoding"]
        raise KeyError
    assert vars(module) == vars(nn.Identity())


def test_another_librarys_forward_outranks_a_fused_one_and_is_kept():
    module = nn.Identity()
    module.forward = named("theirs")
    change_forward(module, Change.FUSED, named("fused"))
    change_forward(module, Change.CHECKPOINTING, wrapper("checkpointing"))
    assert module(None) == ["checkpointing", "theirs"]
    undo_changes(module)
    assert module(None) == ["theirs"]
    assert not computes_as_its_class(module)


def doubled(layer, x):
    return 2 * x @ layer.weight.T


def test_a_deep_copy_runs_its_changes_on_its_own_weights():
    layer = nn.Linear(1, 1, bias=False)
    change_forward(layer, Change.FUSED, partial(doubled, layer))
    clone = copy.deepcopy(layer)
    nn.init.constant_(clone.weight, 3.0)
    change_forward(clone, Change.CHECKPOINTING, lambda forward, x: forward(x) + 1)
    assert clone(torch.ones(1)).item() == 7


def test_no_other_module_replaces_a_forward():
    source = Path(treadle.__file__).parent
    found = set()
    for file in source.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            as_attribute = isinstance(node, ast.Attribute) and node.attr == "forward"
            as_key = isinstance(node, ast.Subscript) and getattr(node.slice, "value", None) == "forward"
            if (as_attribute or as_key) and not isinstance(node.ctx, ast.Load):
                found.add(file.relative_to(source).as_posix())
    assert found == {"model/replacing.py"}
