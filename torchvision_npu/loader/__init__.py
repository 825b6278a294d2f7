"""A batch's whole way, from a DataLoader's `collate_fn` to the training loop.

    in a worker, or without one                             in the training process
    ---------------------------                             -----------------------
    samples --collate--> RecordBatch --host_batch--> Uint8Batch  ==>  unpickling expands it --> tensor
                              |
                              +--place, device_pack--> PackedBatches  ==>  iterator, device_run --> tensor

Without workers nothing is sent, and `collate` finishes the batch itself.
"""
