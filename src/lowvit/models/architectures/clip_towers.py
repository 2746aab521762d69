"""The visual tower of an open_clip model. Its text tower is never built, since that may need the network."""

from pathlib import Path
from typing import Any

from torch import Tensor, nn

from lowvit import files
from lowvit.errors import LowvitError, optional
from lowvit.models.card import Card, Preprocessing
from lowvit.models.folders.processors import pair

ARCHITECTURE, CONFIG = "open_clip", "open_clip_config.json"
WEIGHTS = "open_clip_model.safetensors", "open_clip_pytorch_model.bin"
_NO_TEXT = {"context_length": 1, "vocab_size": 1, "width": 8, "heads": 1, "layers": 1}


def construct(embed_dim: int, vision_cfg: dict[str, Any], quick_gelu: bool = False) -> nn.Module:
    own = vision_cfg.get("timm_model_kwargs") or {}
    if ":" in str(vision_cfg.get("timm_model_name")) or any("pretrained" in key or "checkpoint" in key for key in own):
        raise LowvitError("The model's visual tower names weights to fetch. Check its configuration.")
    local = vision_cfg | {"timm_model_pretrained": False, "output_tokens": False}
    return optional("open_clip", "This model", "open-clip").CLIP(embed_dim, local, _NO_TEXT, quick_gelu).visual


def read(folder: Path) -> tuple[Card, dict[str, Tensor]]:
    """The tower's card and weights."""
    library, config = (
        optional("open_clip", f"{folder} holds a model that", "open-clip"),
        files.read_json(folder / CONFIG),
    )
    if not (path := next((folder / name for name in WEIGHTS if (folder / name).is_file()), None)):
        raise LowvitError(f"{folder} has no {WEIGHTS[0]}. Restore or download the file.")
    args = {
        key: value for key, value in config["model_cfg"].items() if key in ("embed_dim", "vision_cfg", "quick_gelu")
    }
    how = library.transform.merge_preprocess_dict(library.transform.PreprocessCfg(), config.get("preprocess_cfg", {}))
    if how["resize_mode"] not in (modes := {"shortest": "center", "squash": "squash"}):
        raise LowvitError(f"lowvit cannot resize as {how['resize_mode']}, which {folder} asks. Use lowvit.quantize.")
    size = pair(args["vision_cfg"].get("image_size", 224))
    view = Preprocessing(
        size, tuple(how["mean"]), tuple(how["std"]), how["interpolation"], 1.0, modes[how["resize_mode"]]
    )
    stored = library.factory.load_state_dict(str(path))
    weights = {key.removeprefix("visual."): tensor for key, tensor in stored.items() if key.startswith("visual.")}
    return Card(ARCHITECTURE, view, (), args=args, task="features"), weights
