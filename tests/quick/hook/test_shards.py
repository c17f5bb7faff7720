"""Counting a stream's shards. tests/frameworks/test_real_shards.py does so for the libraries' streams."""

from pathlib import Path

import pytest
import torch
from torch.utils.data import ChainDataset, IterableDataset, TensorDataset

from dltop.hook.loaders.shards import count


class Stream(IterableDataset):
    def __init__(self, **fields):
        vars(self).update(fields)

    def __iter__(self):
        raise NotImplementedError


def files(count):
    return [f"part-{number}.tar" for number in range(count)]


def in_a_circle():
    stream = Stream(parts=files(2))
    stream.source = Stream(parent=stream)
    return stream


@pytest.mark.parametrize(
    ("dataset", "shards"),
    [
        (Stream(anything=files(3), classes=["cat", "dog"]), 3),
        (Stream(source=Stream(urls=("s3://bucket/a", Path("b")))), 2),
        (ChainDataset([Stream(parts=files(4)), Stream(parts=files(3)), Stream()]), 3),
        (in_a_circle(), 2),
        (Stream(shards=["a", "b"], num_shards=8, urls="train-{0..9}.tar"), None),
        (Stream(shards=[]), None),
        (TensorDataset(torch.ones(2)), None),
    ],
)
def test_shards_are_counted_rightly_or_not_at_all(dataset, shards):
    assert count(dataset) == shards


def test_none_of_the_jobs_code_is_run():
    called = []

    def trap(*args):
        called.append(args)
        return 1

    lazy_list = type("LazyList", (list,), dict.fromkeys(("__len__", "__iter__", "__getitem__", "__bool__"), trap))
    proxy = type("Proxy", (), dict.fromkeys(("__getattribute__", "__eq__", "__bool__"), trap))
    fields = {"shards": lazy_list("ab"), "client": proxy(), "clients": [proxy()]}
    traps = {"__getattribute__": trap, "__len__": trap, "shard_urls": property(trap), "__dict__": property(trap)}
    plain, guarded = Stream(**fields), object.__new__(type("Guarded", (Stream,), traps))
    own_dict = object.__new__(type("OwnDict", (Stream,), {"__dict__": property(trap)}))
    assert [count(plain), count(guarded), count(own_dict)] == [None] * 3
    assert not called
