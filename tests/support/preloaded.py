"""The ranks' fork server imports this last. It does once what would otherwise cost each new rank some seconds."""

import gc

import deepspeed
import deepspeed.runtime.zero.muon.muon_optimizer

deepspeed.ops.__compatible_ops__  # noqa: B018 (DeepSpeed probes its compilers on first access.)
gc.collect()
gc.freeze()
