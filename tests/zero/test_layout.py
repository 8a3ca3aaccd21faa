"""Offsets, ownership and buckets, against tables that list every element."""

import itertools

import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from deepspeed._sharding.layout import Layout, cuts, runs
from deepspeed._sharding.packing import group_by_module

SIZES = st.lists(st.integers(0, 70), min_size=1, max_size=6)
RANKS = st.integers(1, 9)
ALIGNMENTS = st.sampled_from([1, 4, 8])


def elements(layout):
    """For each place in the buffer: (parameter, element), or None for padding."""
    table = [None] * layout.length
    for index, (offset, size) in enumerate(zip(layout.offsets, layout.sizes, strict=True)):
        assert table[offset : offset + size] == [None] * size
        table[offset : offset + size] = [(index, element) for element in range(size)]
    return table


@given(SIZES, RANKS, ALIGNMENTS)
def test_parameters_are_aligned_apart_and_little_is_padding(sizes, ranks, alignment):
    layout = Layout.of(sizes, ranks, alignment)
    assert sum(place is not None for place in elements(layout)) == sum(sizes)
    assert all(edge % alignment == 0 for edge in (*layout.offsets, layout.width))
    assert layout.length - sum(sizes) < (len(sizes) + ranks) * alignment


@given(SIZES, RANKS, ALIGNMENTS)
def test_each_rank_owns_exactly_what_lies_in_its_chunk(sizes, ranks, alignment):
    layout = Layout.of(sizes, ranks, alignment)
    table = elements(layout)
    for rank, index in itertools.product(range(ranks), range(len(sizes))):
        chunk = table[rank * layout.width : (rank + 1) * layout.width]
        start, stop, position = layout.owned(index, rank)
        expected = [(index, element) for element in range(start, stop)]
        assert 0 <= start <= stop <= sizes[index]
        assert [place for place in chunk if place and place[0] == index] == expected
        assert chunk[position : position + stop - start] == expected


@given(SIZES, RANKS, ALIGNMENTS, st.integers(0, 9), st.integers(0, 9))
def test_cuts_put_each_element_in_its_owners_row_of_the_bucket(sizes, ranks, alignment, before, after):
    layout = Layout.of(sizes, ranks, alignment)
    table, row_length = elements(layout), before + layout.width + after
    expected = {
        table[rank * layout.width + column]: rank * row_length + before + column
        for rank, column in itertools.product(range(ranks), range(layout.width))
    }
    expected.pop(None, None)
    found = []
    for index in range(len(sizes)):
        pieces = cuts(layout, index, before, row_length)
        assert len(pieces) <= 3
        for cut in pieces:
            for row, column in itertools.product(range(cut.rows), range(cut.columns)):
                found.append(((index, cut.start + row * cut.columns + column), cut.offset + row * row_length + column))
    assert sorted(found) == sorted(expected.items())


@given(st.lists(st.integers(0, 30), max_size=12), st.integers(0, 40))
def test_runs_keep_the_order_and_are_as_full_as_the_limit_allows(sizes, limit):
    found = list(runs(enumerate(sizes), limit))
    assert [item for run in found for item in run] == list(range(len(sizes)))
    totals = [sum(sizes[item] for item in run) for run in found]
    assert all(run and (total <= limit or len(run) == 1) for run, total in zip(found, totals, strict=True))
    assert all(total + sizes[following[0]] > limit for total, following in zip(totals, found[1:], strict=False))


def tree(shape):
    if isinstance(shape, int):
        return nn.ParameterList([torch.empty(shape)])
    return nn.Sequential(*map(tree, shape))


@given(st.recursive(st.integers(1, 20), lambda inner: st.lists(inner, max_size=4), max_leaves=12), st.integers(0, 60))
def test_groups_cover_a_model_once_and_never_split_a_subtree_that_fits(shape, limit):
    root = tree(shape)
    sizes = {param: param.numel() for param in root.parameters()}
    groups = group_by_module(root, sizes, limit, lambda _: False)
    assert [id(param) for group in groups for param in group] == list(map(id, sizes))
    assert all(len(group) == 1 or sum(map(sizes.get, group)) <= limit for group in groups)
    group_of = {param: index for index, group in enumerate(groups) for param in group}
    for module in root.modules():
        if sum(map(sizes.get, module.parameters())) <= limit:
            assert len(set(map(group_of.get, module.parameters()))) <= 1
