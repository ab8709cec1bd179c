"""The arithmetic of strided views, against listing every position."""

import itertools

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as some

from shardinit.torch._sharding import _layouts
from shardinit.torch._sharding._layouts import Layout
from shardinit.torch._sharding._spans import Spans, are_apart


def positions(layout):
    indices = itertools.product(*map(range, layout.shape))
    return [layout.offset + int(np.dot(index, layout.strides)) for index in indices]


@some.composite
def layouts(draw):
    shape = tuple(draw(some.lists(some.integers(1, 7), max_size=3)))
    return Layout(
        shape, tuple(draw(some.integers(0, 40)) for _ in shape), draw(some.integers(0, 50))
    )


@settings(derandomize=True, max_examples=600, deadline=None)
@given(layouts(), layouts().filter(_layouts.is_nested))
def test_dividing_a_walk_finds_each_element_once_and_at_its_place(layout, frame):
    walk = layout, _layouts.row_major(layout.shape)
    inside, outside = _layouts.divide(walk, frame, [_layouts.row_major(frame.shape)])
    found = [each for part in inside for each in zip(*map(positions, part), strict=True)]
    found += [(*each, None) for part in outside for each in zip(*map(positions, part), strict=True)]
    places = {position: place for place, position in enumerate(positions(frame))}
    expected = [(position, i, places.get(position)) for i, position in enumerate(positions(layout))]
    assert sorted(found, key=lambda each: each[1]) == expected


def test_a_column_shard_meets_a_slice_of_heads_in_one_part_whatever_its_size():
    shard = _layouts.block((2**20, 2**20), [range(2**20), range(2**10, 2**11)])
    heads = Layout((2**10, 2**9, 2**20), (2**30, 2**20, 1))
    inside, outside = _layouts.divide((shard,), heads)
    assert [part[0].count for part in inside + outside] == [2**29, 2**29]


@settings(derandomize=True, deadline=None)
@given(some.lists(layouts()), layouts())
def test_spans_give_each_item_that_overlaps_and_none_beyond_its_ends(items, query):
    spans = Spans()
    for number, item in enumerate(items):
        spans.add(item, number)
    near = {i for i, e in enumerate(items) if e.offset <= query.last and query.offset <= e.last}
    meeting = {i for i, item in enumerate(items) if {*positions(item)} & {*positions(query)}}
    found = spans.near(query, remove=True)
    assert meeting <= set(found) <= near and len(found) == len(set(found))
    assert not spans.near(query) and bool(spans) == (len(found) < len(items))
    assert not any(are_apart(query, items[number]) for number in meeting)


def test_spans_tell_the_columns_of_a_matrix_apart():
    spans = Spans()
    for column in range(100):
        spans.add(Layout((50,), (100,), column), column)
    assert spans.near(Layout((50, 2), (100, 1), 7)) == [7, 8]
    assert len(spans.near(Layout((100,), (1,), 300))) == 100
