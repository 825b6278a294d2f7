"""The wrappers through which torch_npu's profiler times a DataLoader. They are in place with no profiler on.

As in torch_npu, they call the methods that were there at the import, and carry no `__wrapped__`. So each
`iter(loader)` drops whatever was put on the iterator class's `__next__` since.
"""

from torch.utils.data import dataloader


def _timed(fetch):
    def wrapper(*arguments, **keywords):
        return fetch(*arguments, **keywords)

    return wrapper


def install() -> None:
    start = dataloader.DataLoader.__iter__
    alone, with_workers = dataloader._SingleProcessDataLoaderIter, dataloader._MultiProcessingDataLoaderIter
    fetch_at_import = {kind: kind.__next__ for kind in (alone, with_workers)}

    def start_and_rewrap(loader):
        iterator = start(loader)
        kind = with_workers if loader.num_workers else alone
        kind.__next__ = _timed(fetch_at_import[kind])
        return iterator

    dataloader.DataLoader.__iter__ = start_and_rewrap  # type: ignore[method-assign]
