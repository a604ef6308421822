"""Imitates a release of an engine that has renamed something, by rewriting the engine's source as it is imported.

Run as `python -m tests.support.renaming PACKAGE:NAME,... ENGINE...`. It trains on one rank of each engine in turn,
and prints a line of JSON for each: the steps that ran, and Ballast's refusal if there was one.
"""

import json
import os
import re
import sys
import tempfile
from importlib.machinery import SourceFileLoader
from pathlib import Path


def rename(renames):
    """The engine stays whole, since it uses the new names throughout."""
    compiled = SourceFileLoader.get_code

    def get_code(loader, module):
        names = [name for package, name in renames if module.startswith(package)]
        if names and not module.startswith("lightning_ballast"):
            source = loader.get_source(module)
            if found := "|".join(name for name in names if name in source):
                return compile(re.sub(rf"\b({found})\b", r"\1_renamed", source), loader.path, "exec")
        return compiled(loader, module)

    SourceFileLoader.get_code = get_code


def train(engine, folder):
    import lightning_ballast as lb
    from tests.support.models import Net
    from tests.support.running import fit

    model, refusal = Net(2), None
    try:
        fit(engine, model, [lb.EMA(), lb.NonFiniteGuard()], default_root_dir=folder)
    except lb.UnsupportedError as error:
        refusal = str(error)
    steps = model._trainer.global_step if model._trainer else 0
    print(json.dumps({"engine": engine, "steps": steps, "refusal": refusal}), flush=True)


def main(renames, *engines):
    rename([each.split(":") for each in renames.split(",")])
    import torch.distributed as dist

    with tempfile.TemporaryDirectory() as folder:
        rank = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
        os.environ.update(rank, GLOO_SOCKET_IFNAME="lo", BALLAST_TEST_FOLDER=folder)
        dist.init_process_group("gloo", Path(folder, "store").as_uri(), world_size=1, rank=0)
        for engine in engines:
            train(engine, folder)
    os._exit(0)  # gloo sometimes aborts in the interpreter's orderly exit.


if __name__ == "__main__":
    main(*sys.argv[1:])
