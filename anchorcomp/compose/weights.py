"""The weights that one `draw` command names, found and checked without importing torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from anchorcomp.compose.resolution import find_adapter, find_base, find_refiner, normalize_base
from anchorcomp.model.checkpoint import check_local_base, compute_base_digest
from anchorcomp.model.loras import Lora
from anchorcomp.steering.serialization import AdapterConfig, read_adapter_config
from anchorcomp.utils.errors import require
from anchorcomp.utils.fingerprint import compute_file_sha
from anchorcomp.utils.io import compute_digest


@dataclass(frozen=True)
class WeightSources:
    adapter_file: Path
    config: AdapterConfig
    base: str  # an absolute path, or a hub name that may still have to be downloaded
    loras: Sequence[Lora]
    refiner: str | None

    @classmethod
    def from_arguments(
        cls,
        adapter: str | Path,
        base: str | None,
        loras: Sequence[Lora],
        refiner: Path | None,
        *,
        upscale: bool,
    ) -> Self:
        path = find_adapter(adapter)
        config = read_adapter_config(path)
        adapter_file = path if path.is_file() else path / "adapter.safetensors"
        require(adapter_file.is_file(), f"{path} has no adapter.safetensors. Copy the whole directory again.")
        base = normalize_base(base or find_base(path, config.base, config.base_digest))
        check_local_base(base)
        return cls(adapter_file, config, base, loras, str(find_refiner(refiner, path)) if upscale else None)

    def compute_digest(self) -> str:
        """Return a digest of the weights' content, which does not change when they move."""
        files = [
            self.adapter_file,
            *(sorted(Path(self.refiner).glob("*.safetensors")) if self.refiner else ()),
        ]
        loras = [(compute_file_sha(Path(path)), scale) for path, scale in self.loras]
        return compute_digest(compute_base_digest(self.base), [*map(compute_file_sha, files)], loras)
