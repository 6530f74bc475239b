"""The families of Ascend chips. Records name them, so they lie beneath the compiler."""

import enum


class Family(enum.StrEnum):
    """Ascend chips that run the same operators."""

    A2 = "Atlas A2"
    A3 = "Atlas A3"
    ASCEND_950 = "Ascend 950"
    INFERENCE = "Atlas inference series"
    EDGE = "Atlas 200I/500 A2"
    FIRST_GENERATION = "Atlas training series"
