"""What the job's compiled code would make of a hook that comes late. This is torch.compile's private state."""

from __future__ import annotations

import sys


def forbids_recompiling() -> bool:
    config, frames = sys.modules.get("torch._dynamo.config"), sys.modules.get("torch._dynamo.eval_frame")
    stance = getattr(getattr(frames, "_stance", None), "stance", None)  # from torch 2.6 on
    return stance == "fail_on_recompile" or bool(getattr(config, "error_on_recompile", False))


def depends_on_step_hooks() -> bool:
    """Whether a new hook on optimizer steps would have a graph compiled again. Up to torch 2.5 that is not known."""
    frames = sys.modules.get("torch._dynamo.eval_frame")
    if frames is None or not hasattr(frames, "_stance"):
        return False
    try:
        codes = filter(None, [code() for code in sys.modules["torch._dynamo.convert_frame"].input_codes.seen])
        graphs = [graph for code in codes for graph in frames._debug_get_cache_entry_list(code)]
        return any("_global_optimizer_post_hooks" in str(graph.guard_manager) for graph in graphs)
    except (AttributeError, KeyError):  # a later torch keeps them elsewhere
        return True
