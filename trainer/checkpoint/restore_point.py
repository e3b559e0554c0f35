"""The checkpoint that a run starts from, and what the run carries over from it."""

from dataclasses import dataclass

from trainer.checkpoint.manifest import Manifest
from trainer.config import Config
from trainer.data.config import ValidFrom
from trainer.io.folder import Folder


@dataclass(frozen=True)
class RestorePoint:
    """A resume from this run's own checkpoint, or a warm start (`run.init_from`) from another's."""

    folder: Folder  # of all that run's checkpoints
    manifest: Manifest
    resumes: bool = True  # false for a warm start

    @property
    def step(self) -> int:
        """The step that training starts from."""
        return self.manifest.step if self.resumes else 0

    @property
    def earlier_steps(self) -> int:
        """The steps that the model was trained for before this run's step 0."""
        return self.manifest.earlier_steps + self.manifest.step - self.step

    @property
    def config(self) -> Config:
        """The config of the run that saved the checkpoint."""
        return self.manifest.run_config

    @property
    def valid_from(self) -> ValidFrom | None:
        """How a resumed run has held out rows for validation, if it has."""
        data = self.manifest.config["data"]
        if not (self.resumes and data.get("valid_share")):
            return None
        return self.manifest.valid_from or data.get("valid_from", "end")

    def seeded(self, config: Config) -> Config:
        """Return the config with the checkpoint's seed, which initialises the unsaved rows."""
        run = config.run.model_copy(update={"seed": self.manifest.seed})
        return config.model_copy(update={"run": run})

    def keeps_state(self, config: Config, part: str) -> bool:
        """Return whether the `sparse` or `dense` optimizer is the one whose state was saved."""
        saved, own = (getattr(x.optimizer, part).name for x in (self.config, config))
        return bool(saved == own)

    def tables_with_state(self, config: Config) -> set[str]:
        """Return the tables whose optimizer state was saved, and is of use under this config."""
        if not self.keeps_state(config, "sparse"):
            return set()
        trained = {name for name, table in self.config.tables.items() if not table.frozen}
        return {name for name, table in config.tables.items() if not table.frozen} & trained

    def gains(self, config: Config) -> list[float]:
        """Return the saved `Progress.gains`, if this is a resume with the same loss weights."""
        if self.resumes and self.config.data.loss_weights == config.data.loss_weights:
            return self.manifest.gains
        return []

    def updates(self, config: Config) -> int:
        """Return the step count that the sparse optimizer continues from."""
        return self.manifest.updates if self.keeps_state(config, "sparse") else 0
