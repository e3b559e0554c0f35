"""The checkpoint that workers start from."""

from dataclasses import dataclass

from trainer.checkpoint.manifest import Manifest
from trainer.config import Config
from trainer.io.folder import Folder


@dataclass(frozen=True)
class RestorePoint:
    folder: Folder
    manifest: Manifest
    resumes: bool = True  # or else it is another run's, whose model this one takes to new data

    @property
    def step(self) -> int:
        return self.manifest.step if self.resumes else 0

    def seeded(self, config: Config) -> Config:
        """Return the config by whose seed the rows that the checkpoint leaves out are made."""
        run = config.run.model_copy(update={"seed": self.manifest.seed})
        return config.model_copy(update={"run": run})

    def keeps_state(self, config: Config, part: str) -> bool:
        """Return whether the `sparse` or `dense` optimizer is the one whose state was saved."""
        saved = self.manifest.config["optimizer"][part]["name"]
        return saved == getattr(config.optimizer, part).name

    def gains(self, config: Config) -> list[float]:
        """Return the level to get back to after a spike, if the same labels are trained on."""
        saved = Config.model_validate(self.manifest.config)
        if self.resumes and saved.data.loss_weights == config.data.loss_weights:
            return self.manifest.gains
        return []

    def updates(self, config: Config) -> int:
        return self.manifest.updates if self.keeps_state(config, "sparse") else 0
