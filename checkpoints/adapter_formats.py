"""LoRA adapters as PEFT, Megatron-Bridge and NeMo 2 save them, read into one form and left on disk."""

import math
import re
from collections.abc import Container, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import regex

from megaroll.base import checks
from megaroll.base.errors import CheckpointError, UnsupportedError
from megaroll.checkpoints.files import parsing, read_json
from megaroll.checkpoints.huggingface.families import FAMILIES
from megaroll.checkpoints.lazy import LazyTensor
from megaroll.checkpoints.megatron import names as megatron_names
from megaroll.checkpoints.megatron import runs, torch_dist, yaml_configs
from megaroll.checkpoints.pickles import load_archive
from megaroll.checkpoints.safetensors_files import open_safetensors
from megaroll.checkpoints.versions import unchanged
from megaroll.models.lora.slots import EMBEDDING, HEAD
from megaroll.models.lora.trained import TARGETS

QKV, FC1 = "self_attention.linear_qkv", "mlp.linear_fc1"
PROJ, FC2 = "self_attention.linear_proj", "mlp.linear_fc2"
_MODULES = [f"{block}.{target}" for target, block in TARGETS.items()]
_TARGETS = "train adapters on the attention, a recurrent block, the dense MLP, the embeddings or the output layer"

# PEFT's module and Megatron's: which of its parts. None is all the parts of a family that fuses them itself.
_PEFT_LAYER: dict[tuple[str, str], int | None] = {
    (name, module): None if module in (QKV, FC1) and len(names) == 1 else part
    for family in FAMILIES.values()
    for module, names in family.layer_modules.items()
    if module in _MODULES
    for part, name in enumerate(names)
}
_PEFT_TABLES = {family.end_modules[EMBEDDING]: EMBEDDING for family in FAMILIES.values()} | {"lm_head": HEAD}
_PEFT_MODULE = re.compile(
    r"(?:(?:model|backbone|transformer|language_model|text_model)\.)*(?:(?:layers|h)\.(\d+)\.)?(.*)"
)
_PEFT_FACTOR = re.compile(r"(.*)\.lora_(?:embedding_)?([AB])(?:\.default)?(?:\.weight)?")
_PEFT_WEIGHT = re.compile(r"(.*?)(?:\.base_layer|\.modules_to_save(?:\.default)?|\.original_module)?\.weight")
_PEFT_KINDS = {
    "use_dora": "DoRA",
    "lora_bias": "a bias on the second factor",
    "alora_invocation_tokens": "activated LoRA",
    "use_qalora": "QA-LoRA",
    "use_bdlora": "block-diagonal LoRA",
    "arrow_config": "Arrow routing",
    "kasa_config": "KaSA",
    "layer_replication": "replicated layers",
    "target_parameters": "LoRA on bare parameters, such as experts",
    "trainable_token_indices": "retrained tokens",
}
_REBASING_INITS = ("pissa", "olora", "corda", "loftq", "lora_ga", "astra")  # these rewrite the base weights
_PATTERN_SECONDS = 1  # for a match that backtracks
_MEGATRON_FACTOR = re.compile(r"(?:language_model\.)?(.*)\.adapter\.linear_(in|out)\.weight")


class Pair(NamedTuple):
    """`scale * b @ a` joins one part of a Megatron module, or with no `part` all of it."""

    label: str  # the module, as the adapter names it
    module: str
    part: int | None
    a: LazyTensor
    b: LazyTensor
    scale: float
    interleaved: bool = True  # whether the rows of a whole `b` are in Megatron's order, or part after part


@dataclass
class SavedAdapter:
    pairs: list[Pair] = field(default_factory=list)
    tables: dict[str, LazyTensor] = field(default_factory=dict)  # whole embeddings, which PEFT saves if they grew
    added_rows: dict[str, LazyTensor] = field(default_factory=dict)  # or only their new rows
    covers_all_layers: bool = False


def open_adapter(folder: Path, tensors: Container[str] = ()) -> SavedAdapter:
    """The names of the model's `tensors` decide where PEFT has one name for layers of several blocks."""
    if not folder.is_dir():
        raise CheckpointError(f"{folder} is not a folder; give the folder that the adapter was saved to.")
    if not (folder / "adapter_config.json").exists() and runs.iteration_folders(folder):
        _, folder = runs.choose(folder, None)
    if (folder / "adapter_config.json").exists():
        with unchanged(folder, ["adapter_config.json"]):
            return _open_peft(folder, tensors)
    if (folder / "run_config.yaml").exists():
        with parsing(folder / "run_config.yaml"), unchanged(folder, ["run_config.yaml", ".metadata"]):
            return _open_megatron(folder, yaml_configs.load(folder / "run_config.yaml").get("peft"))
    if (folder / "context").is_dir():
        with unchanged(folder, ["context/model.yaml", "context/io.json", "weights/.metadata"]):
            return _open_megatron(folder / "weights", _nemo_settings(folder / "context"))
    raise CheckpointError(
        f"{folder} has no adapter_config.json (PEFT), run_config.yaml (Megatron-Bridge) or context folder (NeMo); "
        "give the folder that the adapter was saved to."
    )


def _open_peft(folder: Path, tensors: Container[str]) -> SavedAdapter:
    path = folder / "adapter_config.json"
    config = read_json(path)
    _refuse_peft_kinds(config)
    saved, factors = SavedAdapter(), dict[str, dict[str, LazyTensor]]()
    for name, tensor in _peft_tensors(folder).items():
        name = name.removeprefix("base_model.model.")
        if found := _PEFT_FACTOR.fullmatch(name):
            factors.setdefault(found[1], {})[found[2]] = tensor
        elif (found := _PEFT_WEIGHT.fullmatch(name)) and (table := _PEFT_TABLES.get(_split(found[1])[1])):
            if ".original_module." not in name or table not in saved.tables:
                saved.tables[table] = tensor
        else:
            raise UnsupportedError(f"{name} is no LoRA factor; train without bias and modules_to_save, or merge it.")
    if (extra := folder / "new_embeddings.safetensors").exists():
        rows = open_safetensors(extra)
        with parsing(extra):
            saved.added_rows = {EMBEDDING: rows["input_embeddings"], HEAD: rows["output_embeddings"]}
    with parsing(path):
        for label, pair in factors.items():
            rank = checks.integer("r", _by_pattern(config.get("rank_pattern"), label, config.get("r", 8)), 1)
            alpha = _by_pattern(config.get("alpha_pattern"), label, config.get("lora_alpha", 8))
            scale = checks.number("lora_alpha", alpha) / (math.sqrt(rank) if config.get("use_rslora") else rank)
            target = _peft_target(label, tensors)
            saved.pairs.append(Pair(label, *target, *_both(label, pair, "AB", rank), scale, False))
        targets = config.get("target_modules")
        by_name = isinstance(targets, list) and not any(re.search(r"\d\.", target) for target in targets)
        some_layers = config.get("layers_to_transform") is not None or config.get("exclude_modules")
        saved.covers_all_layers = by_name and not some_layers
    return saved


def _refuse_peft_kinds(config: Mapping[str, Any]) -> None:
    remedy = "merge it into its base model, and load that"
    if str(kind := config.get("peft_type", "LORA")).upper() != "LORA":
        raise UnsupportedError(f"peft_type {kind!s:.40} is not supported, only LORA; {remedy}.")
    for setting, name in _PEFT_KINDS.items():
        if config.get(setting):
            raise UnsupportedError(f"{setting} ({name}) is not supported; {remedy}.")
    if str(init := config.get("init_lora_weights")).lower().startswith(_REBASING_INITS):
        raise UnsupportedError(
            f"init_lora_weights={init!s:.40} changed the base weights; have PEFT convert it to a plain LoRA on saving."
        )


def _peft_tensors(folder: Path) -> dict[str, LazyTensor]:
    archive = folder / "adapter_model.bin"
    if (path := folder / "adapter_model.safetensors").exists() or not archive.exists():
        return open_safetensors(path)
    with parsing(archive):
        tensors = dict(load_archive(archive))
        if not all(isinstance(name, str) and isinstance(each, LazyTensor) for name, each in tensors.items()):
            raise ValueError("it holds more than named tensors")
        return tensors


def _split(label: str) -> tuple[str | None, str]:
    found = _PEFT_MODULE.fullmatch(label)
    return (found[1], found[2]) if found else (None, label)


def _peft_target(label: str, tensors: Container[str]) -> tuple[str, int | None]:
    layer, name = _split(label)
    if layer is None and name in _PEFT_TABLES:
        return _PEFT_TABLES[name], 0
    found = [(f"decoder.layers.{layer}.{ours}", part) for (theirs, ours), part in _PEFT_LAYER.items() if theirs == name]
    if layer is None or not found:
        raise UnsupportedError(f"Unknown LoRA target {label}; {_TARGETS}.")
    return next((each for each in found if f"{each[0]}.weight" in tensors), found[0])


def _by_pattern(patterns: Mapping[str, Any] | None, label: str, default: Any) -> Any:
    """As in PEFT, the first pattern that matches the end of a module's name wins."""
    for key, value in (patterns or {}).items():
        if regex.match(rf"(.*\.)?({key})$", label, timeout=_PATTERN_SECONDS):
            return value
    return default


def _both(label: str, pair: Mapping[str, LazyTensor], keys: Any, rank: int) -> tuple[LazyTensor, LazyTensor]:
    if len(pair) < 2:
        raise CheckpointError(f"{label} has only one of its two factors; save the adapter again.")
    a, b = (pair[key] for key in keys)
    if (len(a.shape), len(b.shape)) != (2, 2) or (a.shape[0], b.shape[1]) != (rank, rank):
        raise CheckpointError(
            f"{label} has factors of {list(a.shape)} and {list(b.shape)}, but its settings say rank {rank}; "
            "save the adapter again."
        )
    return a, b


def _open_megatron(folder: Path, settings: Mapping[str, Any] | None) -> SavedAdapter:
    if not settings:
        raise CheckpointError(f"{folder} holds a model and no adapter; pass it to `megaroll.load`.")
    if (kind := str(settings.get("_target_", "LoRA")).rpartition(".")[2]) not in ("LoRA", "VLMLoRA"):
        raise UnsupportedError(
            f"{kind} is not supported, only LoRA on the fused layers; merge it or export it to PEFT."
        )
    factors: dict[str, dict[str, LazyTensor]] = {}
    for name, tensor in megatron_names.normalize(torch_dist.open_torch_dist(folder)[0]).items():
        if not (found := _MEGATRON_FACTOR.fullmatch(name)):
            raise UnsupportedError(f"{name} is no LoRA factor; merge the adapter into its base model, and load that.")
        factors.setdefault(found[1], {})[found[2]] = tensor
    rank = checks.integer("dim", settings.get("dim", 32), 1)  # both libraries' defaults
    scale = checks.number("alpha", settings.get("alpha", 32)) / rank
    saved = SavedAdapter(covers_all_layers=not any("*" in str(name) for name in settings.get("target_modules") or ()))
    for label, pair in factors.items():
        if label != HEAD and re.sub(r"^decoder\.layers\.\d+\.", "", label) not in _MODULES:
            raise UnsupportedError(f"Unknown LoRA target {label}; {_TARGETS}.")
        saved.pairs.append(Pair(label, label, None, *_both(label, pair, ("in", "out"), rank), scale))
    return saved


def _nemo_settings(context: Path) -> Mapping[str, Any] | None:
    """The model's `model_transform`: from the YAML if that has it, or else from Fiddle's graph of objects."""
    if (path := context / "model.yaml").exists():
        with parsing(path):
            if settings := yaml_configs.load(path).get("model_transform"):
                return dict(settings)
    with parsing(context / "io.json"):
        objects = read_json(context / "io.json")["objects"]

        def plain(node: Any) -> Any:
            if not isinstance(node, dict):
                return node
            if node["type"] == "ref":
                return plain(objects[node["key"]])
            if node["type"] in ("leaf", "pyref"):
                return node.get("value", node.get("name"))
            return [plain(item) for _, item in node["items"]]

        for node in objects.values():
            kind = node.get("metadata")
            if isinstance(kind, dict) and kind["type"] == "ref" and re.search(r"[LD]oRA$", str(plain(kind)[0])):
                fields = {key.removeprefix("Attr(name='").removesuffix("')"): item for key, item in node["items"]}
                wanted = fields.keys() & {"dim", "alpha", "target_modules"}
                return {"_target_": plain(kind)[0]} | {name: plain(fields[name]) for name in wanted}
    return None
