"""Trained weights for the scripts that write this folder's fixtures."""

import os
from pathlib import Path

import torch
from safetensors import safe_open


def real_matrix(rows: int, cols: int) -> torch.Tensor:
    """A corner of a layer of the model in the folder that NIBBLE_TEST_MODEL names."""
    with safe_open(Path(os.environ["NIBBLE_TEST_MODEL"]) / "model.safetensors", "pt") as file:
        return torch.as_tensor(file.get_tensor("model.layers.5.mlp.down_proj.weight"))[
            :rows, :cols
        ].float()


def assign_groups(cols: int, group_size: int, act_order: bool) -> torch.Tensor:
    """Each input's group."""
    return (torch.randperm(cols) if act_order else torch.arange(cols)).int() // group_size


def group_members(weight: torch.Tensor, groups: torch.Tensor) -> torch.Tensor:
    """[outputs, groups, members]"""
    return weight[:, groups.argsort()].reshape(len(weight), int(groups.max()) + 1, -1)
