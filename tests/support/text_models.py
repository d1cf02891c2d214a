"""Miniatures of models that read whole texts, saved as sentence-transformers and transformers save them."""

import json

import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

TEXTS = [
    "The quick brown fox.",
    "",
    "Ünïcödé, 日本語",
    "A text that goes on, and on, for far longer than the model's limit. " * 4,
    "no",
    "It has <pad> and </s>.",
    "Lighthouses stand on rocks by the sea.",
]
QUERY = "Where is it?"
LIMIT = 72

_SPECIAL = ["<s>", "<pad>", "</s>", "<turn>"]
_SIZES = {"vocab_size": 288, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
_SIZES |= {"max_position_embeddings": 200, "pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2}
FAMILIES = {
    "bert": {"intermediate_size": 128},
    "distilbert": {"hidden_dim": 128},
    "roberta": {"intermediate_size": 128, "type_vocab_size": 1},
    "xlm-roberta": {"intermediate_size": 128, "type_vocab_size": 1, "hidden_act": "gelu_new"},
    "mpnet": {"intermediate_size": 128},
    "modernbert": {"intermediate_size": 96, "local_attention": 16, "cls_token_id": 0, "sep_token_id": 2},
    "qwen3": {"intermediate_size": 96, "num_key_value_heads": 2, "head_dim": 32, "tie_word_embeddings": True},
}
_PAIR_TEMPLATE = (
    "{% for role in ('system', 'query', 'document') %}{% for each in messages if each.role == role %}"
    "<turn>{{ role[0] }}: {{ each.content }}{% endfor %}{% endfor %}</s><turn>ok?"
)


def write_model(folder, family, auto_class="AutoModel", **settings):
    """Save seeded weights, large enough for attention to depend on the tokens, and a tokenizer of bytes."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **_SIZES | FAMILIES[family] | settings)
    model = getattr(transformers, auto_class).from_config(config)
    for name, parameter in model.named_parameters():
        is_gain = parameter.ndim == 1 and name.endswith("weight")
        torch.nn.init.normal_(parameter, float(is_gain), 1.0 if "relative" in name else 0.15)
    model.save_pretrained(folder)
    _write_tokenizer(folder, family, has_template=family == "qwen3" and auto_class != "AutoModel")
    return folder


def _write_tokenizer(folder, family, has_template):
    merges = [("y", "e"), ("ye", "s"), ("n", "o")]
    names = [*_SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    tokenizer = Tokenizer(models.BPE({name: index for index, name in enumerate(names)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(_SPECIAL)
    tokenizer.post_processor = processors.TemplateProcessing(
        single="$A </s>" if family == "qwen3" else "<s> $A </s>",
        pair="<s> $A </s> $B:1 </s>:1" if family == "bert" else "<s> $A </s> </s> $B </s>",
        special_tokens=[("<s>", 0), ("</s>", 2)],
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    inputs = ["input_ids", *["token_type_ids"] * (family == "bert"), "attention_mask"]
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": "<pad>", "eos_token": "</s>"}
    settings |= {"model_max_length": LIMIT, "model_input_names": inputs}
    write_json(
        folder / "tokenizer_config.json",
        settings | {"chat_template": _PAIR_TEMPLATE} if has_template else settings,
    )


def write_modules(folder, *modules, transformer=None, model=None):
    """Add sentence-transformers' files. Each module is its class's name and its config."""
    listed = [{"idx": 0, "name": "0", "path": "", "type": "sentence_transformers.models.Transformer"}]
    for index, (kind, config) in enumerate(modules, 1):
        own = folder / f"{index}_{kind}"
        package = "cross_encoder.modules" if kind == "LogitScore" else "models"
        listed.append({"idx": index, "name": str(index), "path": own.name})
        listed[-1]["type"] = f"sentence_transformers.{package}.{kind}"
        if config:
            own.mkdir()
            write_json(own / "config.json", config)
        if kind == "Dense":
            save_file(_dense_weights(config), own / "model.safetensors")
    write_json(folder / "modules.json", listed)
    write_json(folder / "sentence_bert_config.json", transformer or {})
    write_json(folder / "config_sentence_transformers.json", {"__version__": {}, **(model or {})})
    return folder


def _dense_weights(config):
    shape = config["out_features"], config["in_features"]
    shapes = {"linear.weight": shape} | ({"linear.bias": shape[:1]} if config.get("bias", True) else {})
    if config.get("use_residual") and shape[0] != shape[1]:
        shapes["residual.weight"] = shape
    return {name: torch.randn(shape) / 16 for name, shape in shapes.items()}


def pooling(mode, **settings):
    return "Pooling", {"embedding_dimension": _SIZES["hidden_size"], "pooling_mode": mode, **settings}


def dense(inputs, outputs, **settings):
    return "Dense", {"in_features": inputs, "out_features": outputs, **settings}


NORMALIZE = "Normalize", None


def write_json(path, document):
    path.write_text(json.dumps(document))


_OLDER_POOLING = {
    "word_embedding_dimension": 64,
    "pooling_mode_cls_token": True,
    "pooling_mode_max_tokens": True,
}
_IDENTITY = "torch.nn.modules.linear.Identity"
_ALL_MODES = ["weightedmean", "lasttoken", "mean_sqrt_len_tokens", "cls", "max", "mean"]
_PROMPTS = {"prompts": {"query": "Find: ", "passage": "Text: "}}
_CAUSAL_SCORES = {
    "transformer_task": "text-generation",
    "modality_config": {
        name: {"method": "forward", "method_output_name": "logits"} for name in ("text", "message")
    },
    "module_output_name": "causal_logits",
}


def _embedder(family, *modules, **files):
    return lambda folder: write_modules(write_model(folder, family), *modules, **files)


def _classifier(family, labels, **settings):
    return lambda folder: write_model(
        folder, family, "AutoModelForSequenceClassification", num_labels=labels, **settings
    )


MINIATURES = {
    "embed/bert": _embedder("bert", pooling("mean"), NORMALIZE, model=_PROMPTS),
    "embed/distilbert": _embedder(
        "distilbert",
        ("Pooling", _OLDER_POOLING),
        dense(128, 64),
        dense(64, 32, bias=False, activation_function=_IDENTITY, use_residual=True),
        transformer={"max_seq_length": 40, "do_lower_case": True},
    ),
    "embed/roberta": _embedder(
        "roberta",
        pooling(_ALL_MODES, include_prompt=False),
        model=_PROMPTS | {"default_prompt_name": "query"},
    ),
    "embed/xlm-roberta": _embedder("xlm-roberta", pooling("cls"), NORMALIZE, model={"truncate_dim": 48}),
    "embed/mpnet": _embedder("mpnet", pooling("mean"), NORMALIZE, transformer={"max_seq_length": 150}),
    "embed/modernbert": _embedder("modernbert", pooling("mean")),
    "embed/qwen3": _embedder("qwen3", pooling("lasttoken"), NORMALIZE, model=_PROMPTS),
    "rerank/bert": _classifier("bert", 1),
    "rerank/xlm-roberta": _classifier("xlm-roberta", 1, sentence_transformers={"activation_fn": _IDENTITY}),
    "rerank/qwen3": lambda folder: write_modules(
        write_model(folder, "qwen3", "AutoModelForCausalLM"),
        ("LogitScore", {"true_token_id": 261, "false_token_id": 262}),
        transformer=_CAUSAL_SCORES,
        model={"model_type": "CrossEncoder", "prompts": {"query": "Judge."}, "default_prompt_name": "query"},
    ),
    "classify/distilbert": _classifier("distilbert", 3, id2label={0: "bad", 1: "so-so", 2: "good"}),
    "classify/modernbert": _classifier(
        "modernbert", 4, classifier_pooling="mean", problem_type="multi_label_classification"
    ),
    "classify/mpnet": _classifier("mpnet", 2),
    "classify/qwen3": _classifier("qwen3", 2),
}
"""Each is named by its use and its family, and is a function that writes it into a folder."""
