from tests.trainer.pipeline.conftest import cases, tiered_case

__all__ = ["cases", "tiered_case"]
