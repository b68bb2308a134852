"""Faulty operators. A comment marks the line at which the failure of each is reported."""

import os

import torch
from torch import Tensor

library = torch.library.Library("located", "FRAGMENT")
library.define("strided(Tensor x) -> Tensor")
library.define("typo(Tensor x) -> Tensor")


def copy_storage(x):  # strided ops.layout
    return x.as_strided(x.shape, torch.empty(x.shape).stride()).clone()


def add_one(x):
    if x.dim() == 2:
        return x.ad(1)  # typo ops.survives
    return x + 1


library.impl("strided", copy_storage, "CPU")
library.impl("typo", lambda x: add_one(x).clone(), "CPU")


@torch.library.custom_op(
    "located::double",
    mutates_args=(),
)
def double(x: Tensor) -> Tensor:
    return x * 2


@double.register_fake
def _(x):  # double ops.fake
    return x.new_empty(7)


def differentiate_double(context, gradient):  # double ops.gradient
    return gradient * 3


double.register_autograd(differentiate_double)


@torch.library.custom_op("located::aborts", mutates_args=())
def aborts(x: Tensor) -> Tensor:
    if x.dim() == 2:
        os.abort()  # aborts ops.survives
    return x.clone()
