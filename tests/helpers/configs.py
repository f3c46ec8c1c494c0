"""Config files from training runs that people have reported."""

# A DeepSpeed config: ZeRO-2 with an offloaded optimizer, a large bucket and DeepSpeed's own scheduler.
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
