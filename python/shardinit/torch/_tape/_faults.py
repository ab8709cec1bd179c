"""Why a tensor that depends on some step is refused. Each text follows the tensor's name."""

import enum
from typing import NamedTuple


class Fault(enum.Enum):
    """Why the tape cannot give some values. Each text follows a tensor's name."""

    NOT_RECORDED = (
        "depends on a meta tensor whose values were never recorded: make that tensor inside a "
        "function that deferred calls, or give this one a rule or an init_fn"
    )
    REPLACED = (
        "has replaced the tensor that was recorded in its place, so the recording may not describe "
        "it: build the model again with deferred, or give it a rule or an init_fn"
    )
    VALUES_RELEASED = (
        "was computed from a large real tensor, which is not kept for drawing again: build the "
        "model again with deferred, or give it a rule or an init_fn"
    )
    LEFT_BEHIND = (
        "was computed from an alias that stayed on meta when its tensor was materialized, and that "
        "has not followed the tensor since: read the materialized tensor itself"
    )
    OTHER_THREAD = (
        "was written where the recording could not follow, as by another thread: initialize the "
        "model on the thread that calls deferred or materialize"
    )
    AUTOCAST = (
        "was computed under torch.autocast, which does not reach recorded tensors: do that step "
        "outside autocast, and cast its operands yourself"
    )
    COLLECTIVE = (
        "was edited after sharding by a step that needs other ranks' values, such as a norm or a "
        "slice: do that before sharding, or in init_fn, which sees the whole tensor"
    )
    SHARD_EDITED = (
        "was edited after sharding by a step with no equivalent on the whole tensor, such as a "
        "draw into a slice or a transposed view, or orthogonal_: do that before sharding, or in "
        "init_fn"
    )
    SPLIT_LOST = (
        "takes the place of a shard, but does not say which part it is, so every rank would get "
        "the same values: edit the shard in place, or mark this one with mark_shard"
    )
    SHARD_ALONE = (
        "was recorded as a shard alone, so init_fn must overwrite all of it or leave it: move that "
        "step inside the function that deferred calls"
    )
    SHARD_THROUGH_ALIAS = (
        "reaches the memory of a shard through another tensor: use the parameter itself"
    )


class Doubt(NamedTuple):
    """The tape has a step's values, but they may not be the ones that the user means."""

    text: str
    is_unkeyed: bool = False  # The only objection is that they do not follow the key.
