"""Compares a shard folder with a whole model."""

import os
from collections.abc import Mapping

from opfuse.core import io
from opfuse.core.graph.facts import Array
from opfuse.core.inference import infer, interface
from opfuse.errors import CheckFailedError
from opfuse.report.report import Verdict
from opfuse.sharding.reading import load_whole
from opfuse.sharding.session import ShardedSession
from opfuse.verification.comparison import Tolerance
from opfuse.verification.pair import Pair
from opfuse.verification.verifier import require_same_interface, unexplained
from opfuse.verification.whole_model import compare_models


def verify_shards(
    original: io.ModelSource,
    folder: str | os.PathLike[str],
    inputs: Mapping[str, Array] | None = None,
    dims: Mapping[str, int] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
) -> Verdict:
    """Raises CheckFailedError if they differ. The original has to fit in memory."""
    whole, session = load_whole(folder), ShardedSession(folder, keep_loaded=False)
    interface.fix_dimensions(whole, dims or {})
    infer(whole)
    pair = Pair(original, whole, Tolerance(rtol, atol))
    require_same_interface(pair.original, whole)
    given = None if inputs is None else interface.conform(whole, inputs)
    comparison = compare_models(pair, given, session.run_by_name)
    if comparison.mismatches:
        if mismatch := unexplained(pair, comparison, {}):
            raise CheckFailedError(mismatch.message)
        first = comparison.mismatches[0]
        return Verdict("not possible", f"{first.message}, but rounding alone moves the original as far")
    if comparison.gap:
        return Verdict("not possible", comparison.gap)
    return Verdict("passed", f"the shards' outputs agree on {comparison.inputs}", comparison.errors, "model")
