"""Sums all ranks' numbers with torch.distributed, for per-gpu and per-node mode. It needs PyTorch."""

import os

import torch
import torch.distributed as dist

on_gpu = torch.cuda.is_available()
dist.init_process_group("nccl" if on_gpu else "gloo")
total = torch.tensor([dist.get_rank()], device=f"cuda:{os.environ['LOCAL_RANK']}" if on_gpu else "cpu")
dist.all_reduce(total)
print(f"rank {dist.get_rank()} of {dist.get_world_size()}: the sum is {total.item()}")
dist.destroy_process_group()
