"""Fitted columns behind their one protocol, and the disguise of small pools, without training."""

import dataclasses
import json

import numpy as np
import pandas as pd
import pytest
from helpers import quick_table

from triflow.tables.privacy.people import find_people
from triflow.tables.privacy.persons import Persons
from triflow.tables.schema.guessing import infer_schema
from triflow.tables.schema.schema import Schema

RNG = np.random.default_rng(0)
SECONDS = RNG.integers(1_500_000_000, 1_600_000_000, 200)
CENTS = RNG.integers(100, 90_000, 200)
FLAGS = RNG.random(200) < 0.7
# For each kind: its cells, their places on a line, and their values in arithmetic, if any.
CASES = {
    "rounded": (CENTS / 100, CENTS / 100, CENTS / 100),
    "duration": (pd.to_timedelta(CENTS, unit="s"), CENTS * 1e6, CENTS),
    "time": (pd.to_datetime(SECONDS, unit="s"), SECONDS * 1e6, SECONDS),
    "flag": (np.where(FLAGS, "yes", "no"), 1 - FLAGS, FLAGS),  # The commoner one has the code 0.
    "long": (SECONDS**2, SECONDS.astype(float) ** 2, None),
}


def schema_of(frame):
    schema, _ = infer_schema(frame, {}, find_people(frame, groups=np.arange(len(frame))))
    return Schema.from_config(json.loads(json.dumps(schema.to_config())))


@pytest.mark.parametrize("case", CASES)
def test_each_kind_of_column_answers_the_same_questions(case):
    cells, positions, values = CASES[case]
    frame = pd.DataFrame({"amount": cells})
    column = schema_of(frame).columns["amount"]
    parts = column.encode(frame.amount)
    assert parts.shape == (column.size, len(frame))
    pd.testing.assert_series_equal(column.decode(parts), frame.amount, check_names=False)
    np.testing.assert_allclose(column.positions(frame.amount), positions, rtol=1e-15)
    assert column.holds_times == (case in ("duration", "time"))
    if values is None:
        assert column.measure is None
    else:
        _, factors, offset = column.measure
        terms = [float(factor) * parts[place] for place, factor in factors.items()]
        np.testing.assert_allclose(float(offset) + sum(terms), values, rtol=1e-14)
    with pytest.raises(dataclasses.FrozenInstanceError):
        column.name = "other"


def test_a_pool_is_disguised_only_while_fewer_than_five_persons_have_it():
    frame = pd.DataFrame({"word": [*"pqrstu", *"ab" * 47], "ill": np.arange(100) == 99})
    schema = schema_of(frame)
    parts = schema.encode(frame)

    seen = schema.decode(schema.disguised(parts, Persons()))
    assert seen.word.tolist() == ["(other)"] * 6 + [*"ab" * 47]
    assert not seen.ill.any()

    in_pairs = Persons((np.arange(100) // 2,))
    seen = schema.decode(schema.disguised(parts, in_pairs))
    assert {*seen.word[:6]} <= {"a", "b"}
    assert seen.word[6:].equals(frame.word[6:])


def test_growing_changes_neither_the_frame_nor_the_smaller_model():
    frame = pd.DataFrame({"price": CENTS / 100, "size": np.where(FLAGS, "S", "L")})
    frame["start"] = pd.to_datetime(SECONDS, unit="s")
    frame["end"] = frame.start + pd.to_timedelta(RNG.integers(60, 600, 200), unit="s")
    original = frame.copy()
    model = quick_table(frame[["price", "start"]])
    config, scores = json.dumps(model.codec.to_config()), model.log_prob(frame)
    grown = model.grow(frame, steps=1, progress=False)
    assert {*grown.sample(1)} == {*frame}
    assert json.dumps(model.codec.to_config()) == config
    assert model.log_prob(frame).equal(scores)
    pd.testing.assert_frame_equal(frame, original)


@pytest.mark.parametrize("dtype", [object, "string", "category"])
def test_editing_decoded_categories_leaves_later_ones_alone(dtype):
    frame = pd.DataFrame({"size": pd.Series(["S", "M"] * 10, dtype=dtype)})
    schema, _ = infer_schema(frame, {}, find_people(frame))
    parts = schema.encode(frame)
    edited = schema.columns["size"].decode(parts[:, :2])
    edited[:] = "M"
    pd.testing.assert_frame_equal(schema.decode(parts), frame)
