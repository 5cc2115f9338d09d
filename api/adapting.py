"""The methods of `LM` that apply and train adapters."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType

from ..errors import InvalidArgument
from ..lab import Adapter, Training
from ..lab.lora import RANK, TARGETS, Patterns
from ..lab.tuning.data import Data
from ..lab.tuning.finetune import Finetuning
from ..lab.tuning.training import Callback, Schedule
from ..lab.weighting import weighted
from .loaded import Loaded, Source

Adapters = Adapter | Sequence[Adapter] | Mapping[Adapter, float] | None


class Adapting(Loaded):
    @property
    def lora(self) -> Mapping[Adapter, float]:
        """The adapters in use, with their scales."""
        return MappingProxyType(self._adapters.scales)

    def load_lora(self, path: Source, scale: float = 1.0) -> Adapter:
        """Reads a PEFT or MLX folder or a GGUF adapter, and applies it as `set_lora` does."""
        adapter = self._adapters.read(self.model, path, text_only=self._towers.given is False)
        self.set_lora(adapter, scale)
        return adapter

    def new_lora(
        self,
        rank: int = RANK,
        *,
        alpha: float | None = None,
        targets: Patterns = TARGETS,
        train: Patterns = (),
        seed: int = 0,
    ) -> Adapter:
        """Applies an adapter that changes nothing yet, for a training loop of your own. Alpha is twice the rank."""
        self.set_lora(adapter := self._adapters.new(self.model, rank, alpha, targets, seed, train))
        return adapter

    def set_lora(self, adapter: Adapters, scale: float = 1.0) -> None:
        """Uses one adapter, {adapter: scale} or None, in place of any earlier one."""
        self._adapters.use(self.model, weighted(adapter, scale, "scale"))

    def finetune(
        self,
        data: Data,
        output: Source | None = None,
        *,
        eval_data: Data | None = None,
        special: bool | None = None,
        rank: int | None = None,
        alpha: float | None = None,
        targets: Patterns | None = None,
        train: Patterns | None = None,
        start: Adapter | Source | None = None,
        epochs: int | None = None,
        steps: int | None = None,
        batch_size: int = 4,
        learning_rate: float = 2e-4,
        max_length: int | None = None,
        seed: int = 0,
        eval_every: int | None = None,
        gradient_checkpointing: bool = True,
        checkpoint_seconds: float = 60,
        progress: bool = True,
        force: bool = False,
        callback: Callback | None = None,
        distributed: bool = True,
    ) -> Training:
        """Trains an adapter on files, a table or a list of records, and leaves it in use.

        With `output`, it saves the adapter there, and the same call resumes a run that was cut off.
        """
        schedule = Schedule(
            epochs=epochs,
            steps=steps,
            batch_size=batch_size,
            learning_rate=learning_rate,
            seed=seed,
            eval_every=eval_every,
            checkpoint_seconds=checkpoint_seconds,
            gradient_checkpointing=gradient_checkpointing,
        )
        if eval_every and eval_data is None:
            raise InvalidArgument("eval_every needs eval_data")
        tuning = Finetuning(self.model, self._adapters, distributed)
        adapter = tuning.first_adapter(start, rank, alpha, targets, train, seed)
        examples = tuning.examples(data, max_length, special, adapter)
        held_out = [] if eval_data is None else tuning.examples(eval_data, max_length, special, adapter)
        return tuning.run(adapter, start is None, examples, held_out, schedule, output, force, progress, callback)
