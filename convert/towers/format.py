"""What files can say about one kind of tower. gemma3n.py and gemma4.py describe the kinds."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from ...errors import BadCheckpoint
from ...model import Config
from ...model.towers import Tower
from ..architectures.name_map import NameMap
from ..checkpoint import Stored
from ..fields import Fields

JSON = dict[str, Any]


@dataclass(frozen=True)
class Shapes:
    origin: object
    tensors: Mapping[str, Stored]

    def size(self, name: str, axis: int = 0) -> int:
        shape = self.tensors[name].shape if name in self.tensors else ()
        if len(shape) <= max(axis, 0) or not all(shape):
            raise BadCheckpoint(f"{self.origin} lacks the tensor {name}")
        return shape[axis]

    def count(self, ending: str) -> int:
        return sum(name.endswith(ending) for name in self.tensors)


class TowerFormat:
    kind: ClassVar[str]  # "image" or "audio"
    type: ClassVar[str]  # llama.cpp's name
    config_class: ClassVar[Any]
    tower_class: ClassVar[Callable[..., Tower]]

    def sizes(self, shapes: Shapes) -> JSON:
        """The fields of its config that its tensors show."""
        raise NotImplementedError

    def repaired(self, origin: object, tensors: dict[str, Stored]) -> dict[str, Stored]:
        return tensors

    # In a folder

    wholes: ClassVar[dict[str, str]]  # the classes of the models that have it, by their model types
    outer_keys: ClassVar[dict[str, str]]  # fields of its config, by their keys in config.json
    section_keys: ClassVar[dict[str, str]]  # and by their keys in its section of that
    fixed: ClassVar[JSON]  # what that section must say, if it says anything
    more_markers: ClassVar[dict[str, str]] = {}  # that transformers' processor wants in tokenizer_config.json
    needs_both_towers: ClassVar[bool] = False  # whether transformers builds both, whatever the folder has

    def read_folder(self, section: Fields, processor: Fields) -> JSON:
        """More fields. processor: the settings of its image processor or feature extractor."""
        return {}

    def write_section(self, config: Any) -> JSON:
        """More keys."""
        return {}

    def write_processor(self, config: Any) -> tuple[JSON, JSON]:
        """Its keys in processor_config.json and in preprocessor_config.json."""
        raise NotImplementedError

    def transformers_assumes(self, towers: list[Any], text: Config) -> str | None:
        """What a folder with these configs lacks, if anything, for transformers to run the towers."""
        return None

    # In a projector

    spelling: ClassVar[NameMap]
    clip_keys: ClassVar[dict[str, str]] = {}  # fields, by llama.cpp's keys. The others get keys of our own

    def from_projector(self, tensors: dict[str, Stored]) -> dict[str, Stored]:
        """By our names, and in our form."""
        return {self.spelling.ours(name): tensor for name, tensor in tensors.items()}

    def for_projector(self, name: str, tensor: Stored) -> Stored:
        """name: ours."""
        return tensor

    def required_type(self, tensor: Stored, mix: str | None) -> str | None:
        """In a projector, if llama.cpp cannot run the tensor in the usual type."""
        return None

    def write_clip(self, config: Any) -> JSON:
        """More keys that llama.cpp insists on, though few of them mean anything here."""
        raise NotImplementedError
