"""Calls the C++ of sparse attention. Its attention shares the dense kernel's code and library."""

import ctypes
import functools
from ctypes import c_float, c_int64, c_void_p

import torch
from torch import Tensor

from . import address, declare
from . import library as dense_library
from .build import load_library

FEATURES = 32  # of a token


@functools.cache
def _cluster_library() -> ctypes.CDLL:
    return declare(load_library("cluster.cpp", ["-mavx2"]), ("cluster", None, [*[c_void_p] * 2, *[c_int64] * 4]))


@functools.cache
def library(dtype: torch.dtype) -> ctypes.CDLL:
    _cluster_library()
    arguments = [*[c_void_p] * 8, *[c_int64] * 5, c_float, c_void_p, c_int64]
    return declare(dense_library(dtype), ("block_attention", None, arguments))


def cluster(features: Tensor, group: int) -> Tensor:
    features, order = features.float().contiguous(), torch.empty(features.shape[:2], dtype=torch.int64)
    _cluster_library().cluster(address(features), address(order), *order.shape, group, torch.get_num_threads())
    return order


def block_attention(
    query: Tensor, key: Tensor, value: Tensor, kept: Tensor, keys: Tensor, values: Tensor, bias: Tensor, scale: float
) -> Tensor:
    """Attends to the kept blocks of keys and to the summaries, which are `keys` and `values`."""
    inputs = [x.contiguous() for x in (query, key, value, kept, keys, values, bias)]
    kernels, threads, out = library(query.dtype), torch.get_num_threads(), torch.empty_like(inputs[0])
    (heads, queries, head_size), length, summaries = query.shape, key.shape[1], keys.shape[1]
    scratch = torch.empty(kernels.attention_scratch(length + summaries, head_size, threads), dtype=torch.uint8)
    sizes = heads, queries, length, summaries, head_size
    kernels.block_attention(*map(address, (*inputs, out)), *sizes, scale, address(scratch), threads)
    return out
