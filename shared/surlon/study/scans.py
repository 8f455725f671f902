"""The `[scans]` table of a study."""

from math import prod
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from surlon.core.settings import Section

MNI152 = "mni152"
NO_TEMPLATE = "none"
NORMALISED_RANGE = (0.0, 1.5)
MAX_PREPARED_VOXELS = 256**3
_FLAT_SIZE, _VOLUME_SIZE, _MORPHOMETRY_SIZE = (64, 64), (48, 56, 48), (32, 40, 32)

Method = Literal["morphometry", "brain", "pictures", "intensity"]
MORPHOMETRY_CHANNELS = ("grey matter", "fluid", "volume change")
CHANGE = MORPHOMETRY_CHANNELS.index("volume change")
COLOUR_CHANNELS = ("lightness", "red to green", "yellow to blue")
_DECIDE_THE_METHOD = {"volume", "size", "plane", "slices", "template", "align", "normalise"}


class ScanSettings(Section):
    """How the scans that `[data] image` names are prepared for the model."""

    switches = ("volume",)

    method: Literal["auto", Method] = Field(
        "auto",
        description="What the model is given of each scan: tissue density and change in volume (`morphometry`), the "
        "intensities inside the `brain`, the colour and texture of `pictures`, or the plain `intensity` of every "
        "pixel. `auto` chooses by the files.",
    )
    found: Method | None = Field(
        None, description="The method that `auto` has chosen. It is filled in when the scans are read."
    )
    volume: bool = Field(False, description="Use the whole volume, with 3D patches, in place of slices.")
    size: tuple[PositiveInt, ...] = Field(
        _FLAT_SIZE,
        min_length=2,
        max_length=3,
        description="Every scan is resampled to this size: rows and columns, or with `volume` (by default 48 × 56 × "
        "48) left to right, back to front and bottom to top. Without `volume`, morphometry uses 32 × 40 × 32.",
    )
    plane: Literal["axial", "coronal", "sagittal"] = Field(
        "axial", description="The plane in which a volume is sliced."
    )
    slices: tuple[float, ...] = Field(
        (0.5,),
        min_length=1,
        max_length=256,
        description="Where to cut a volume, from 0 (bottom, back or left) to 1. The model gets each slice as a "
        "channel.",
    )
    template: str = Field(
        MNI152,
        min_length=1,
        description="The template that volumes are registered to: `mni152`, the path of your own template, or `none` "
        "for each patient's first scan.",
    )
    template_image: str | None = Field(
        None,
        max_length=2**21,
        repr=False,
        description="A compressed copy of your own template, by which it reaches every site and the model's files. It "
        "is filled in when the study is loaded.",
    )
    align: bool = Field(
        True,
        description="Register a patient's first volume to the template, and later ones to the first. With `false`, the "
        "positions in the files' headers are trusted.",
    )
    registration: Literal["multistart", "single"] = Field(
        "multistart",
        description="`multistart` searches the whole scan for the brain. `single` starts from one guess at its centre "
        "and misses some heads: it is for models that were trained with it.",
    )
    min_fit: float = Field(
        0.55, ge=0, le=1, description="A scan has failed if the fit of its registration, from 0 to 1, is below this."
    )
    max_failed: float = Field(
        0.1,
        ge=0,
        le=1,
        description="Scans that fail quality control are left out. If more than this share of them fail, the study "
        "stops.",
    )
    encoder: str | None = Field(
        None,
        min_length=1,
        description="A pretrained image model that turns each scan into features, and is not trained further. Give its "
        "name on the Hugging Face Hub, or a folder.",
    )
    encoder_sha256: str | None = Field(
        None,
        pattern="^[0-9a-f]{64}$",
        description="The hash of the encoder, which sites approve. Unless you give it, it is filled in when the study "
        "is loaded.",
    )
    encoder_width: int | None = Field(
        None,
        ge=1,
        le=16_384,
        description="How many features the encoder gives. It is filled in when the study is loaded.",
    )
    harmonise: bool | None = Field(
        None,
        description="Remove each site's or scanner's effect on the scans. By default on, except with `intensity`, and "
        "never with `epsilon`. With many sites, the default may take their differences for case mix and keep them, and "
        "`true` removes those too.",
    )
    scanner: str | None = Field(None, description="A column that names each scan's scanner, if a site has several.")
    normalise: Literal["volumes", "all", "none"] = Field(
        "volumes",
        description="Which scans have their brightness and contrast normalised, each by itself. By default volumes "
        "with a header do, and pictures and plain arrays keep their values.",
    )

    @model_validator(mode="before")
    @classmethod
    def _size_follows_volume(cls, given: Any) -> Any:
        if isinstance(given, dict) and isinstance(given.get("size"), list | tuple):
            return {"volume": True} | given if len(given["size"]) == 3 else given
        return {"size": _VOLUME_SIZE} | given if isinstance(given, dict) and given.get("volume") else given

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.volume != (len(self.size) == 3):
            raise ValueError("size has three numbers with volume = true, and two without.")
        if not all(0 <= position <= 1 for position in self.slices):
            raise ValueError("slices are positions from 0 to 1, not slice numbers: 0.5 is the middle.")
        if self.volume and self.slices != (0.5,):
            raise ValueError("volume and slices both say what to take from a scan. Keep one.")
        if prod(self.size) * len(self.slices) > MAX_PREPARED_VOXELS:
            raise ValueError(f"size is past the limit of {MAX_PREPARED_VOXELS:,} voxels a scan. Lower it.")
        if self.method in ("morphometry", "brain") and self.template != MNI152:
            raise ValueError(f'method = "{self.method}" finds the brain by the MNI152 template. Remove template.')
        if self.method == "morphometry" and self.asks_for_slices:
            raise ValueError('morphometry takes the whole brain. For slices of it, set method = "brain".')
        if not self.encoder and (self.encoder_sha256 or self.encoder_width):
            raise ValueError("encoder_sha256 and encoder_width describe an encoder. Set encoder, or remove them.")
        if self.method == "pictures" and (self.volume or len(self.slices) > 1):
            raise ValueError('pictures are flat. Remove volume and slices, or set method = "intensity".')
        return self

    def keys_after(self, changes: dict[str, Any]) -> dict[str, Any]:
        """Another template or encoder never keeps the earlier one's copy or hash. `load_study` fills them in."""
        if "encoder" in changes:
            encoder = changes["encoder"] and str(changes["encoder"])
            changes = {"encoder_sha256": None, "encoder_width": None} | changes | {"encoder": encoder}
        if isinstance(template := changes.get("template"), str | Path) and not changes.get("template_image"):
            changes = changes | {"template": str(template), "template_image": None}
        if not _DECIDE_THE_METHOD.isdisjoint(changes):
            changes = {"found": None} | changes
        return super().keys_after(changes)

    @property
    def asks_for_slices(self) -> bool:
        return not self.volume and (self.size, self.plane, self.slices) != (_FLAT_SIZE, "axial", (0.5,))

    @property
    def asks_for_values(self) -> bool:
        """Whether a key shows that a head's own intensities are wanted, and not morphometry."""
        return self.asks_for_slices or self.normalise == "none" or not self.align

    @property
    def prepared_as(self) -> Method:
        """The method. Until `auto` has seen the files, it stands for plain intensity."""
        return self.found or "intensity" if self.method == "auto" else self.method

    @property
    def brain_only(self) -> bool:
        """Whether the face and the skull are masked out."""
        return self.prepared_as in ("morphometry", "brain")

    @property
    def is_undecided(self) -> bool:
        return self.method == "auto" and self.found is None

    @property
    def shape(self) -> tuple[int, ...]:
        """Of one channel of a prepared scan."""
        return _MORPHOMETRY_SIZE if self.prepared_as == "morphometry" and not self.volume else self.size

    @property
    def is_volume(self) -> bool:
        """Whether a prepared scan has three axes."""
        return len(self.shape) == 3

    def channels(self, contrast: int) -> int:
        """How many a prepared scan has of this contrast, counted from 0. Morphometry measures the first."""
        if self.prepared_as == "morphometry":
            return 1 if contrast else len(MORPHOMETRY_CHANNELS)
        return len(COLOUR_CHANNELS) if self.prepared_as == "pictures" else len(self.slices)

    @property
    def normalised_range(self) -> tuple[float, float] | None:
        """The range of every prepared scan, if each is sure to be normalised by itself whatever its format."""
        return NORMALISED_RANGE if self.normalise == "all" or self.prepared_as == "morphometry" else None
