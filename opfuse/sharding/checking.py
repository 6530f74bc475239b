"""Compares a shard folder with a whole model."""

import os
from collections.abc import Mapping

from opfuse.core import interface, io
from opfuse.core.facts import Array
from opfuse.core.inference import infer
from opfuse.core.report import Verdict
from opfuse.sharding.reading import load_whole
from opfuse.sharding.session import ShardedSession
from opfuse.verification.verifier import require_same_interface
from opfuse.verification.whole_model import compare_models


def verify_shards(
    original: io.ModelSource,
    folder: str | os.PathLike[str],
    inputs: Mapping[str, Array] | None = None,
    dims: Mapping[str, int] | None = None,
) -> Verdict:
    """Raises CheckFailedError if they differ. The original has to fit in memory."""
    session, whole = ShardedSession(folder, keep_loaded=False), load_whole(folder)
    require_same_interface(io.load(original), whole)
    interface.fix_dimensions(whole, dims or {})
    infer(whole)
    given = None if inputs is None else interface.conform(whole, inputs)
    agreement = compare_models(original, whole, given, ["native"], session.run_by_name)
    if not agreement.is_complete:
        return Verdict("not possible", "an output held no finite number; pass other inputs")
    return Verdict(
        "passed", f"the shards' outputs agree on {agreement.inputs(given)}", agreement.errors, "model"
    )
