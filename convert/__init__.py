"""Checkpoints in and out. Other folders import only what is listed here."""

from .adapters.adapter import Adapter, FilePath, adapter_destination, is_gguf_name, read_adapter, template_under
from .adapters.control_vector import ControlVector, read_control_vector
from .adapters.llama_cpp import gguf_names
from .adapters.lora import adaptable, check_fit
from .adapters.merge import merged
from .build import Placement, build_model
from .caveats import warn
from .checkpoint import PER_LAYER_TABLE, Checkpoint, Factors, model_name
from .conversion import Conversion, export, write
from .destination import Destination
from .from_model import snapshot, to_transformers
from .gguf.imatrix import Collector
from .gguf.side_files import make_folder
from .options import WriteOptions
from .slicing import Slice
from .source import open_checkpoint

__all__ = [
    "PER_LAYER_TABLE",
    "Adapter",
    "Checkpoint",
    "Collector",
    "ControlVector",
    "Conversion",
    "Destination",
    "Factors",
    "FilePath",
    "Placement",
    "Slice",
    "WriteOptions",
    "adaptable",
    "adapter_destination",
    "build_model",
    "check_fit",
    "export",
    "gguf_names",
    "is_gguf_name",
    "make_folder",
    "merged",
    "model_name",
    "open_checkpoint",
    "read_adapter",
    "read_control_vector",
    "snapshot",
    "template_under",
    "to_transformers",
    "warn",
    "write",
]
