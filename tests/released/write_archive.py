"""Writes format<N>.tar.xz, given N. Run it with a checkout of that format's commit on PYTHONPATH.

Format 1 is commit 90d41ee, and format 2 is 2dcf48c. An archive has a tiny checkpoint in a Hub cache, and what
the release made of it: a cache, a remote, a lock file, a pack for each target, and the tokens that each
program generated. Format 2 also has the cache `judged`, with a program that failed and one past its budget.
"""

import json
import os
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

COMMIT = "a" * 40
BUILD = ["model=Owner/Tiny", "ctx_len=64", "prefill_seq_len=16", "cache.dir=cache"]


def write_checkpoint(folder):
    import tokenizers
    import torch
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(vocab_size=32, initializer_range=0.5, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    vocabulary = {letter: number for number, letter in enumerate("?^$ .,abcdefghijklmnopqrstuvwxyz")}
    letters = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], unk_token="?"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=letters).save_pretrained(folder)


def anonymous(member):
    return member.replace(mtime=0, uid=0, gid=0, uname="", gname="", deep=False)


def write_judged(main, folder):
    from safetensors.torch import load_file, save_file

    judged = [*BUILD, "cache.dir=judged"]
    assert main([*judged, "precision=int4", "validate.max_kl=1e-9"], sys.stdout, sys.stderr) == 1
    tensors = load_file(shutil.copytree(folder, Path("broken")) / "model.safetensors")
    tensors["model.norm.weight"][3] = float("nan")
    save_file(tensors, "broken/model.safetensors")
    assert main([*judged, "model=./broken"], sys.stdout, sys.stderr) == 1
    shutil.rmtree("broken")
    shutil.rmtree("judged/_state")
    for record in Path("judged/_records/recipes").glob("*/*.json"):
        record.unlink()  # Those of a local folder hold its path.


def write(archive, format):
    os.chdir(tempfile.mkdtemp())
    os.environ |= {"HF_HUB_CACHE": "hub", "HF_HUB_OFFLINE": "1"}
    repository = Path("hub/models--Owner--Tiny")
    write_checkpoint(repository / "snapshots" / COMMIT)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(COMMIT)

    import pipeline
    from pipeline.cli.main import main

    for command in (
        ["lock", "cache.remote=remote"],
        ["pack", "--out", "pack-cpu"],
        ["pack", "hw=ai100", "mode=disaggregated", "--out", "pack-ai100"],
    ):
        assert main([*command, *BUILD], sys.stdout, sys.stderr) == 0
    if format > 1:
        write_judged(main, repository / "snapshots" / COMMIT)
    tokens = {}
    for path in (*Path().glob("pack-*"), *Path().glob("cache/*/*/qpc-*")):
        with pipeline.load_program(path) as program:
            (output,) = program.generate("once upon a time", max_new_tokens=12, ignore_stop=True).outputs
            tokens[str(path)] = output.token_ids
    Path("tokens.json").write_text(json.dumps(tokens))
    for machines_own in ("index", "locks"):
        shutil.rmtree(Path("cache/_state", machines_own))
    with tarfile.open(archive, "w:xz") as tar:
        for path in sorted(Path().iterdir()):
            tar.add(path, filter=anonymous)


if __name__ == "__main__":
    write(Path(__file__).absolute().with_name(f"format{sys.argv[1]}.tar.xz"), int(sys.argv[1]))
