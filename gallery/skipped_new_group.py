"""One rank never reaches new_group.

Rank 3 has no validation data, so it skips the block that makes the validation group. The group is made of
all ranks, and the others wait for rank 3 to join it.

Fix: call `new_group` on every rank, in the same order, outside any branch, and pass it the ranks you want.
"""

has_validation_data = rank != 3
if has_validation_data:
    validation = dist.new_group(group_desc="validation")
    dist.barrier(validation)
