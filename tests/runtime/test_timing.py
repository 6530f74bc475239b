"""The statistics of `opfuse bench`, on a simulated machine."""

import math
import random

import pytest

from opfuse.cli.bench import describe_speed
from opfuse.runtime.ratios import Ratio
from opfuse.runtime.timing import compare_speed


class Machine:
    """Each session has its own luck, every other one is 10% slower, and the load drifts and spikes."""

    def __init__(self, seed, noise):
        self.random, self.noise = random.Random(seed), noise
        self.now = self.load = self.opened = self.runs = 0

    def clock(self):
        self.now += 1e-6
        return self.now

    def opener(self, seconds):
        def open_session():
            self.opened += 1
            own = seconds * self.random.lognormvariate(0, self.noise) * (1.1 if self.opened % 2 else 1)
            cold = [3, 10]

            def run():
                self.runs += 1
                self.load = 0.9 * self.load + self.random.gauss(0, self.noise)
                spike = 3 if self.random.random() < self.noise else 1
                self.now += own * math.exp(self.load) * spike * (cold.pop() if cold else 1)

            return run

        return open_session

    def compare(self, before, after, seconds):
        return compare_speed(self.opener(before), self.opener(after), seconds, self.clock)


@pytest.mark.parametrize(
    ("run", "noise", "speed"), [(0.02, 0.05, 1), (0.02, 0.008, 1), (3, 0.05, 1), (0.02, 0.05, 1.5)]
)
def test_the_interval_holds_the_truth_19_times_in_20(run, noise, speed):
    found = [Machine(seed, noise).compare(run * speed, run, 20).speed for seed in range(100)]
    assert sum(each.low <= speed <= each.high for each in found) >= 95
    assert sum(each.is_measurable == (speed != 1) for each in found) >= 95


def test_it_stops_when_the_interval_is_narrow_or_time_is_up():
    quiet, busy = Machine(0, 0.001), Machine(0, 0.1)
    early, late = quiet.compare(0.0103, 0.01, 60), busy.compare(0.01, 0.01, 10)
    assert (early.rounds, early.is_narrow, early.speed.is_measurable) == (12, True, True)
    assert (late.is_narrow, 10 <= busy.now < 12) == (False, True)


def test_a_run_of_microseconds_is_not_charged_for_the_clock():
    timing = Machine(0, 0).compare(4e-6, 2e-6, 0)
    assert timing.speed.value == pytest.approx(2, rel=0.01)
    assert timing.before / timing.after == pytest.approx(timing.speed.value)


def test_a_slow_model_gets_the_fewest_rounds():
    machine = Machine(0, 0.005)
    assert (machine.compare(10, 5, 10).speed.is_measurable, machine.opened) == (True, 8)


@pytest.mark.parametrize(("size", "tabled"), [(2, 9.925), (3, 4.604), (16, 2.750)])
def test_the_margin_is_students(size, tabled):
    ratio = Ratio.between([math.e] + [1] * (size - 1), [1] * size)
    assert math.log(ratio.high / ratio.value) == pytest.approx(tabled / size, rel=2e-4)


def test_the_verdict_follows_the_interval_that_is_shown():
    assert describe_speed(Ratio(1.005, 1.002, 1.008)) == "no measurable difference (1.00x to 1.01x the speed)"
    assert describe_speed(Ratio(0.9, 0.856, 0.943)) == "0.90x the speed (0.85x to 0.95x)"
