"""Configs from reported runs."""

RUN_5 = """{
  "zero_optimization": {
    "stage": 2,
    "overlap_comm": true,
    "reduce_bucket_size": 1e9,
    "offload_optimizer": {"device": "cpu"}
  },
  "scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": "auto"}}
}
"""
