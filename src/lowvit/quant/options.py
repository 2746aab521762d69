"""What the user chooses about quantizers."""

import re
from dataclasses import dataclass, fields
from typing import Literal, NamedTuple, get_args, get_type_hints

from lowvit.errors import LowvitError, check_range, flag
from lowvit.quant.quantizer import MAX_BITS, MIN_LEARNED_BITS
from lowvit.quant.targets import Target, onnx_widths


class Override(NamedTuple):
    pattern: str
    bits: dict[str, int | None]  # under "w" and "a"; None is float

    @classmethod
    def parse(cls, text: str) -> "Override":
        match = re.fullmatch(r"(.+?)\s*=\s*(?=.)(?:[wW]([1-8]|32))?(?:[aA]([1-8]|32))?", text.strip())
        if not match:
            raise LowvitError(
                f"--override {text!r} is not PATTERN=WIDTHS. Write it like 'blocks.0.*=w8a8', '*.fc2=a6' or "
                "'*.fc2=a32', with widths from 1 to 8, or 32 for float."
            )
        widths = zip("wa", match.groups()[1:], strict=True)
        return cls(match[1], {side: None if bits == "32" else int(bits) for side, bits in widths if bits})


@dataclass(frozen=True)
class QuantOptions:
    wbits: int | None = None
    """Bits for weights, 1 to 8. Float if not given."""
    abits: int | None = None
    """Bits for activations, 1 to 8. Float if not given."""
    bits: float | None = None
    """In place of --wbits: the mean bits stored for each of the blocks' weights, 1 to 8, such as 3.5. They go where
    they matter most. Activations then have 8 bits by default."""
    weight_steps: Literal["row", "head", "tensor"] = "row"
    """Share a weight step over a row, an attention head's rows, or a tensor (q, k and v count as three)."""
    attention_steps: Literal["head", "tensor"] = "head"
    """Give q, k, v and the softmax a step for each head, or one for the tensor."""
    input_steps: Literal["auto", "token", "all", "tensor"] = "auto"
    """Give the inputs of each attention projection and of each layer after an activation function one step, or one
    for each token that follows its range at run time. all does that for every linear layer, and at 8 bits for 1x1
    convolutions. auto is token with mixers or outlier tokens, and all at 8 bits where no rotation is possible."""
    offsets: Literal["auto", "gelu", "inputs", "all"] = "auto"
    """Learn offsets after the activation function, on all linear inputs, or on q, k and v too.
    auto is gelu at 4 bits or more, and all below."""
    softmax: Literal["peak", "plain"] = "peak"
    """Quantize each row of attention weights relative to its largest entry, or as it is."""
    act_unsigned: bool = False
    """Use unsigned codes for activations in blocks. Without an offset, negative values become 0."""
    learn_widths: Literal["none", "layer", "head"] = "none"
    """Learn a width from 2 to 8 for each quantizer in the blocks, or for each head where there are heads."""
    override: tuple[str, ...] = ()
    """Other widths for matching layers, such as 'blocks.0.*=w8a8' or '*.softmax=a8'. Later ones win."""
    exclude: tuple[str, ...] = ()
    """Leave matching layers in float, such as 'head' or 'blocks.11.*'."""
    target: Target | None = None
    """Use only quantizers that this export format can hold. With qonnx the softmax is plain, and with qdq the
    weights, k, v and the softmax have at most 7 bits. With onnx, --bits gives each layer a whole width."""

    def __post_init__(self) -> None:
        for field in "wbits", "abits":
            bits = getattr(self, field)
            if bits is not None and bits not in range(1, MAX_BITS + 1):
                raise LowvitError(f"{flag(field)} must be from 1 to {MAX_BITS}, not {bits}. Leave it out for float.")
        if self.bits is not None:
            self._check_bits()
            object.__setattr__(self, "abits", self.abits or MAX_BITS)
        for field, hint in get_type_hints(type(self)).items():
            choices = [choice for choice in get_args(hint) if isinstance(choice, str)]
            if choices and getattr(self, field) not in choices:
                raise LowvitError(f"{flag(field)} must be one of {', '.join(choices)}, not {getattr(self, field)!r}.")
        if self.learn_widths != "none" and 1 in (self.wbits, self.abits):
            raise LowvitError("Learned widths range from 2 to 8 bits. Start them at 2 or more.")
        if self.learn_widths == "head" and "tensor" in (self.weight_steps, self.attention_steps):
            raise LowvitError("A width for each head needs a step for each head. Use --learn-widths layer.")
        self._check_target()
        if not self.active and any(getattr(self, field.name) != field.default for field in fields(self)):
            raise LowvitError("Quantizer options need a width. Add --bits, --wbits or --abits.")
        self.overrides()

    def _check_bits(self) -> None:
        check_range(self, 1, MAX_BITS, fields="bits")
        if self.wbits or self.learn_widths != "none":
            other = "--wbits" if self.wbits else "--learn-widths"
            raise LowvitError(f"--bits and {other} are two ways to choose the weights' widths. Give one of them.")

    def _check_target(self) -> None:
        if self.target not in (None, *get_args(Target)):
            raise LowvitError(f"--target must be one of {', '.join(get_args(Target))}, not {self.target!r}.")
        if self.target == "onnx" and not self.bits:
            raise LowvitError("--target onnx does nothing without --bits: an ONNX file holds any other model.")
        unfit: dict[str, tuple] = {"input_steps": ("token", "all"), "offsets": ("all",), "abits": (1,)}
        unfit["learn_widths"] = ("head",) if self.target == "qonnx" else ("layer", "head")
        for field, values in unfit.items():
            if self.is_static and (value := getattr(self, field)) in values:
                raise LowvitError(f"--target {self.target} cannot hold {flag(field)} {value}. Give only one of them.")

    @property
    def active(self) -> bool:
        return self.wbits is not None or self.abits is not None

    @property
    def is_static(self) -> bool:
        """Whether the target needs each step to be known before the model runs."""
        return self.target in ("qdq", "qonnx")

    @property
    def is_coded(self) -> bool:
        """Whether ``bits`` codes the weights. Otherwise it gives each layer a whole width."""
        return self.target not in ("onnx", "qonnx") and self.weight_steps == "row"

    def whole_widths(self, count: int) -> tuple[int, ...]:
        """For a weight of ``count`` codes."""
        if self.target == "onnx":  # two 8-bit operands could saturate, and the kernel that does not is far slower
            return tuple(sorted({min(bits, MAX_BITS - (self.abits == MAX_BITS)) for bits in onnx_widths(count)}))
        return tuple(range(MIN_LEARNED_BITS, MAX_BITS + (self.target != "qdq")))

    def width(self, side: str) -> int | None:
        """Of the blocks' weights (w) or activations (a). Codes that ``bits`` places are bytes."""
        return self.abits if side == "a" else MAX_BITS if self.bits else self.wbits

    def overrides(self) -> list[Override]:
        """Overrides and then exclusions, in the order in which they apply."""
        excluded = [Override(pattern, {"w": None, "a": None}) for pattern in self.exclude]
        return [*map(Override.parse, self.override), *excluded]
