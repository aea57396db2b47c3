"""The simplifier of index arithmetic, against Python's integers."""

import itertools
import operator
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ptxgym.compiler.graph.indices import ZERO, Variable, delinearize, dense_strides, linearize
from ptxgym.compiler.graph.terms import substitution
from ptxgym.grammar.kernels.writer import reciprocal

STEPS = (operator.floordiv, operator.mod, operator.mul)


def formula(rng, depth):
    if not depth:
        axis, shift = rng.randrange(2), rng.choice([0, 0, -3, 5])
        return lambda point: point[axis] + shift
    a, b = formula(rng, depth - 1), formula(rng, rng.randrange(depth))
    step, number, factor = rng.choice(STEPS), rng.choice([2, 3, 4, 6, 8]), rng.randint(-1, 4)
    return lambda point: step(a(point), number) + b(point) * factor


@pytest.mark.parametrize("seed", range(10))
def test_a_simplified_index_keeps_its_values_and_its_range(seed):
    rng = random.Random(seed)
    for _ in range(20):
        variables = [Variable(name, rng.choice([2, 4, 7, 12])) for name in "ab"]
        function = formula(rng, rng.randint(1, 4))
        index = function([x.index for x in variables])
        for point in itertools.product(*(range(x.size) for x in variables)):
            at = substitution({x: ZERO + y for x, y in zip(variables, point, strict=True)})
            assert at(index) is ZERO + function(point)
            assert index.low <= function(point) <= index.high


def test_splitting_a_number_and_joining_it_costs_nothing():
    number, shape = Variable("n", 210).index, (5, 6, 7)
    assert linearize(delinearize(number, shape), dense_strides(shape)) is number


@settings(derandomize=True)
@given(st.sampled_from([32, 64]), st.data())
def test_a_reciprocal_divides_exactly(bits, data):
    largest = (1 << bits - 1) - 1
    divisor = data.draw(st.integers(3, largest).filter(lambda x: x & x - 1))
    factor, shift = reciprocal(divisor, bits)
    assert factor < 1 << bits
    last = largest // divisor * divisor
    for number in (largest, last, last - 1, data.draw(st.integers(0, largest))):
        assert number * factor >> bits + shift == number // divisor
