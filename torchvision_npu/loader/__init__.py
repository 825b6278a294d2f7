"""A batch's whole way, from a DataLoader's `collate_fn` to the training loop.

    in a worker, or without one                       in the training process
    ---------------------------                       -----------------------
    samples --own collate_fn, `joining`--> any tensors --+
       |                                                 +--`sending`==> ordinary shared tensors
       +--collate--> RecordBatch --`host_batch`----------+
                          |
                          +--device/pack--> PackedBatches  ==>  LateBatch --moved--> device/run
                                                                    +------read----> device/unpack

`usage` learns which of the last two the script does, and each index sent to a worker carries that.
"""
